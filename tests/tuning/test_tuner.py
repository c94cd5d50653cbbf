import numpy as np
import pytest

import quantizer
from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.catalog import ALGORITHMS
from quantizer._pipeline import tuning
from tests.support.judges import Parsed, worst_sqnr
from tests.support.net import Net
from tests.support.tuning import transformer, uneven_block


def sqnr_of(net, model, samples, **options):
    result = quantizer.quantize(model, samples, **options)
    return worst_sqnr(model, result.to_bytes(), net.samples(100, seed=7)), result


@pytest.mark.parametrize("build", [uneven_block, transformer])
def test_the_default_is_far_better_than_fast_and_the_summary_says_why(build):
    net, model = build()
    (fast, _), (default, result) = (
        sqnr_of(net, model, net.samples(100), effort=e) for e in ("fast", "default")
    )
    assert default > fast + 8
    kept = [method for method in result.report.methods if method.is_kept]
    assert sum(method.gain_db for method in kept) == pytest.approx(default - fast, abs=3)
    assert all(method.name in str(result.report) for method in kept)


@pytest.mark.parametrize("seed", range(6))
def test_ten_samples_never_make_it_worse(seed):
    net, model = uneven_block(lambda net, x: net.op("HARD_SWISH", x), seed)
    fast, default = (sqnr_of(net, model, net.samples(10), effort=e)[0] for e in ("fast", "default"))
    assert default >= fast


def test_the_order_of_the_samples_does_not_matter():
    net, model = uneven_block()
    samples = net.samples(30)
    assert (
        quantizer.quantize(model, samples).to_bytes() == quantizer.quantize(model, samples[::-1]).to_bytes()
    )


def test_a_method_that_only_suits_the_samples_it_saw_is_left_out(monkeypatch):
    def tight(candidate, context):
        candidate = candidate.copy()
        (source,) = candidate.model.graphs[0].inputs
        seen = candidate.plan.observed[source]
        fitted = np.array([sample.arrays[0] for sample in context.samples])
        candidate.plan.observed[source] = seen.spanning(type(seen.chosen)(fitted.min() / 2, fitted.max() / 2))
        return Applied(candidate)

    monkeypatch.setattr(tuning, "ALGORITHMS", [*ALGORITHMS, Algorithm("tight", tight)])
    net, model = uneven_block()
    reached, result = sqnr_of(net, model, net.samples(60))
    (trial,) = (method for method in result.report.methods if method.name == "tight")
    assert trial.gain_db < 0 and not trial.is_kept and reached > 30


def test_where_nothing_helps_the_file_is_that_of_fast():
    net = Net()
    model = net.build(net.op("RESHAPE", net.input(1, 4), [2, 2]))
    samples = [[np.float32([[0, 255, k, 7]])] for k in range(20)]
    assert (
        quantizer.quantize(model, samples).to_bytes()
        == quantizer.quantize(model, samples, effort="fast").to_bytes()
    )


def test_too_few_samples_are_said_to_be_so():
    net, model = uneven_block()
    report = quantizer.quantize(model, net.samples(3)).report
    assert report.methods == [] and any("need 5 different samples" in each for each in report.warnings)


def test_the_greatest_effort_tries_more():
    net, model = uneven_block()
    (default, _), (most, result) = (
        sqnr_of(net, model, net.samples(200), effort=e) for e in ("default", "max")
    )
    assert most > default - 0.5
    assert {"least-squares reconstruction", "GPTQ", "other strengths"} <= {
        m.name for m in result.report.methods
    }


def test_a_range_method_that_was_asked_for_stands():
    net, model = uneven_block()
    report = quantizer.quantize(model, net.samples(), ranges="percentile").report
    assert report.methods and "MSE clipping" not in [method.name for method in report.methods]


def test_without_a_fallback_no_method_adds_a_float_operator():
    net, model = transformer()
    content = quantizer.quantize(model, net.samples(), fallback="none").to_bytes()
    assert not Parsed(content).reading("float32") and not Parsed(content).reading("int16")


@pytest.mark.parametrize("scheme", ["uint8", "int16x8", "dynamic", "w8", "w4", "fp16"])
def test_every_scheme_takes_the_methods(scheme):
    net, model = uneven_block()
    fast, default = (
        sqnr_of(net, model, net.samples(60), scheme=scheme, effort=e)[0] for e in ("fast", "default")
    )
    assert default > fast + {"uint8": 6, "int16x8": 3}.get(scheme, -0.01)
