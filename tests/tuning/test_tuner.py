from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import quantizer
from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.bias_correction import BIAS_CORRECTION
from quantizer._algorithms.candidate import build
from quantizer._algorithms.context import Caution
from quantizer._algorithms.gptq import GPTQ
from quantizer._algorithms.least_squares import LEAST_SQUARES
from quantizer._numerics import DType, QParams
from quantizer._pipeline import tuning
from quantizer._tuning.scorer import Score
from quantizer._tuning.tuner import tune
from tests.support.judges import Parsed, worst_sqnr
from tests.support.net import SAME, Net
from tests.support.programs import loop
from tests.support.tuning import candidate_of, correlated, single, transformer, uneven_block


def sqnr_of(net, model, samples, **options):
    result = quantizer.quantize(model, samples, **options)
    return worst_sqnr(model, result.to_bytes(), net.samples(100, seed=7)), result


@pytest.mark.parametrize("make", [uneven_block, transformer])
def test_the_default_is_far_better_than_fast_and_the_summary_says_why(make):
    net, model = make()
    (fast, _), (default, result) = (
        sqnr_of(net, model, net.samples(100), effort=e) for e in ("fast", "default")
    )
    assert default > fast + 8
    kept = [method for method in result.report.methods if method.is_kept]
    assert sum(method.gain_db for method in kept) == pytest.approx(default - fast, abs=3)
    assert all(method.name in str(result.report) for method in kept)


@pytest.mark.parametrize("seed", range(6))
def test_ten_samples_are_enough_to_gain(seed):
    net, model = uneven_block(lambda net, x: net.op("HARD_SWISH", x), seed)
    fast, default = (sqnr_of(net, model, net.samples(10), effort=e)[0] for e in ("fast", "default"))
    assert default > fast + 6


def test_the_order_of_the_samples_does_not_matter():
    net, model = uneven_block()
    samples = net.samples(30)
    assert (
        quantizer.quantize(model, samples).to_bytes() == quantizer.quantize(model, samples[::-1]).to_bytes()
    )


def test_a_method_that_only_suits_the_samples_it_saw_is_left_out(monkeypatch):
    """With more features than samples and no damping, a reconstruction learns its samples by heart."""
    net, model = single(lambda net, x: net.dense(net.op("TANH", net.dense(x, 64)), 8), 1, 64)
    samples, made = net.samples(60), []

    def by_heart(candidate, context):
        fit = BIAS_CORRECTION.apply + LEAST_SQUARES.apply + GPTQ.apply
        applied = fit(candidate, replace(context, caution=Caution(damping=0)))
        made.append((candidate, applied.candidate, [sample.arrays for sample in context.samples]))
        return applied

    monkeypatch.setattr(tuning, "ALGORITHMS", [Algorithm("by heart", by_heart)])
    result = quantizer.quantize(model, samples, scheme="w4")
    ((plain, fitted, seen),) = made
    before, after = (bytes(build(each).content) for each in (plain, fitted))
    assert worst_sqnr(model, after, seen) > worst_sqnr(model, before, seen) + 3
    assert [method.is_kept for method in result.report.methods] == [False]
    assert result.to_bytes() == before


@pytest.mark.parametrize(("factors", "is_kept"), [([0.5, 1.6], True), ([1.04, 1.06], False)])
def test_a_loss_counts_against_a_free_method_only_if_the_samples_agree_on_it(factors, is_kept):
    net, model = uneven_block()
    noises = iter([np.full(20, 100.0), np.ones(20), np.tile(factors, 10)])
    scorer = SimpleNamespace(
        samples=range(20), score=lambda _: Score(next(noises)[:, None], np.zeros(20, bool))
    )
    methods = [
        Algorithm(name, lambda candidate, _: Applied(candidate.copy())) for name in ("good", "doubtful")
    ]
    _, doubtful = tune(*candidate_of(model, net.samples()), scorer, methods, is_thorough=False).trials
    assert doubtful.gain_db == pytest.approx(-10 * np.log10(1.05))
    assert doubtful.is_kept == is_kept


@pytest.mark.parametrize("error", [ValueError, KeyError, quantizer.ModelError])
def test_an_exception_in_a_method_ends_the_run_and_names_it(error, monkeypatch):
    def broken(candidate, context):
        raise error("a bug")

    monkeypatch.setattr(tuning, "ALGORITHMS", [Algorithm("my method", broken)])
    net, model = uneven_block()
    with pytest.raises(error, match="my method"):
        quantizer.quantize(model, net.samples())


def test_a_trial_is_verified_even_if_it_would_lose(monkeypatch):
    def invalid(candidate, context):
        candidate = candidate.copy()
        layer = next(iter(candidate.model.nodes()))
        candidate.plan.weight_params[layer] = QParams.of(DType.INT8, np.ones(12), 5)  # Not symmetric.
        return Applied(candidate)

    monkeypatch.setattr(tuning, "ALGORITHMS", [Algorithm("my method", invalid)])
    net, model = uneven_block()
    with pytest.raises(quantizer.ModelError, match="my method failed: the quantized model would be invalid"):
        quantizer.quantize(model, net.samples())


def test_a_rewrite_reports_the_layers_that_it_cannot_reach():
    net = Net()
    x = net.pool("AVERAGE_POOL_2D", net.input(1, 8, 8, 4), 3, 1, padding=SAME)
    model = net.build(loop(net, x, lambda body, state: body.conv(state, 4), turns=2))
    methods = quantizer.quantize(model, net.samples()).report.methods
    assert {each.name: [layer.operator for layer in each.skipped] for each in methods if each.skipped} == {
        "pool scales": ["AVERAGE_POOL_2D"],
        "cross-layer equalization": ["CONV_2D"],
        "MSE clipping": ["CONV_2D"],
    }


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
    with pytest.raises(quantizer.AccuracyError, match="3 different samples") as refusal:
        quantizer.quantize(model, net.samples(3))
    report = refusal.value.result.report
    assert report.methods == [] and any("need 5 different samples" in each for each in report.warnings)


def test_the_greatest_effort_finds_a_better_strength():
    """So few rows get a heavy damping, which inputs this strongly correlated do not need."""
    net, model = single(correlated, 8, 4)
    (default, _), (most, result) = (
        sqnr_of(net, model, net.samples(60), scheme="w8", effort=e) for e in ("default", "max")
    )
    assert most > default + 1
    assert {"GPTQ", "other strengths"} <= {method.name for method in result.report.methods if method.is_kept}


def test_a_range_method_that_was_asked_for_stands():
    net, model = uneven_block()
    report = quantizer.quantize(model, net.samples(), ranges="percentile").report
    assert report.methods and "MSE clipping" not in [method.name for method in report.methods]


def test_without_a_fallback_no_method_adds_a_float_operator():
    net, model = transformer()
    content = quantizer.quantize(model, net.samples(), fallback="none").to_bytes()
    assert not Parsed(content).reading("float32") and not Parsed(content).reading("int16")


@pytest.mark.parametrize(
    ("scheme", "gain"), [("uint8", 6), ("int16x8", 6), ("fp16", 1.5), ("dynamic", 3), ("w8", 6), ("w4", 6)]
)
def test_every_scheme_takes_the_methods(scheme, gain):
    net, model = single(correlated, 64, 4) if scheme in ("dynamic", "w8", "w4") else uneven_block()
    fast, default = (
        sqnr_of(net, model, net.samples(60), scheme=scheme, effort=e)[0] for e in ("fast", "default")
    )
    assert default > fast + gain
