import tracemalloc

import numpy as np
import pytest

import quantizer
from quantizer._evaluation.accuracy import paired_interval
from tests.support.judges import REFERENCE, XNNPACK, outputs_of, sqnr
from tests.support.net import Net, pack, unpack
from tests.support.planning import best_result
from tests.support.programs import variable


@pytest.fixture(scope="module")
def classifier():
    """Calibrated on too little, so that the two models disagree now and then."""
    net = Net()
    model, samples = net.build(net.dense(net.input(1, 12), 8)), net.samples(200)
    expected = outputs_of(model, samples)[0].reshape(-1, 8)
    labels = (expected + np.random.default_rng(0).normal(0, 0.3, expected.shape)).argmax(1)
    content = best_result(model, samples[:2], io_type="int8", effort="fast").to_bytes()
    return model, content, samples, labels


@pytest.mark.parametrize(("device", "resolver"), [("litert", XNNPACK), ("cpu", REFERENCE)])
def test_the_figures_are_those_that_litert_gives(classifier, device, resolver):
    model, content, samples, labels = classifier
    result = quantizer.compare(model, content, {"x": np.array(samples)[:, 0], "y": labels}, device=device)
    wanted, got = (outputs_of(each, samples, resolver)[0].reshape(-1, 8) for each in (model, content))
    figures, (output,) = result.models[0], result.models[0].outputs

    cosines = (wanted * got).sum(1) / np.linalg.norm(wanted, axis=1) / np.linalg.norm(got, axis=1)
    expected = sqnr(wanted, got), cosines.mean(), np.abs(wanted - got).mean(), np.abs(wanted - got).max()
    assert (output.sqnr_db, output.cosine, output.mean_error, output.max_error) == pytest.approx(
        expected, rel=1e-3
    )
    right = [100 * np.mean(scores.argmax(1) == labels) for scores in (wanted, got)]
    assert (result.float_model.top1, figures.top1, figures.drop) == pytest.approx(
        (*right, right[0] - right[1])
    )
    assert figures.agreement == pytest.approx(100 * np.mean(wanted.argmax(1) == got.argmax(1)))
    in_five = (wanted > wanted[np.arange(200), labels, None]).sum(1) < 5
    assert result.float_model.top5 == pytest.approx(100 * in_five.mean())
    assert figures.drop_interval[0] < figures.drop < figures.drop_interval[1]
    assert (figures.bytes, result.samples, figures.latency_ms > 0) == (len(content), 200, True)
    assert (
        figures.worst_samples[0].label
        == f"sample {np.argmin([sqnr(*pair) for pair in zip(wanted, got, strict=True)])} of the data"
    )


def test_the_interval_covers_the_true_drop_and_tells_noise_from_a_result():
    draws = np.random.default_rng(0).multinomial(500, [0.03, 0.01, 0.96], 2000)
    covered = [low <= 2 <= high for low, high in (paired_interval(lost, won, 500) for lost, won, _ in draws)]
    assert 0.93 < np.mean(covered) < 0.98
    assert paired_interval(12, 8, 1000)[0] < 0 < paired_interval(30, 8, 1000)[0]


def test_a_destroyed_slice_is_found_inside_a_good_output():
    net = Net()
    x = net.input(1, 10, 8)
    model = net.build(net.concat(net.op("MUL", net.dense(x, 4), 300.0), net.op("LOGISTIC", net.dense(x, 2))))
    content = best_result(model, net.samples(), output_type="int8", effort="fast").to_bytes()
    figures = quantizer.compare(model, content, net.samples(), layers=False).models[0]
    (part,) = figures.outputs[0].weak_slices
    assert (part.axis, part.start, part.stop) == (2, 4, 6)
    assert part.sqnr_db < 5 < 30 < figures.outputs[0].sqnr_db
    assert "--output-type float32" in figures.advice[0]


def test_a_metric_gets_real_outputs_and_labels_of_any_kind(classifier):
    model, content, samples, _ = classifier
    data = [(x, f"word {index}") for index, (x,) in enumerate(samples[:3])]
    seen = []

    def metric(outputs, labels):
        seen.append(labels)
        return sum(float(value.sum()) for each in outputs for value in each.values())

    result = quantizer.compare(model, [content, model], iter(data), metric=metric, device="litert")
    totals = [outputs_of(each, samples[:3], XNNPACK)[0].sum() for each in (model, content, model)]
    assert [each.metric for each in (result.float_model, *result.models)] == pytest.approx(totals, abs=1e-4)
    assert (seen, result.models[0].top1) == ([["word 0", "word 1", "word 2"]] * 3, None)


def test_outputs_are_paired_by_name_and_other_models_are_refused():
    net = Net()
    x = net.input(1, 4)
    model = net.build(net.dense(x, 3, name="a"), net.dense(x, 3, name="b"))
    swapped = unpack(model)
    swapped.subgraphs[0].outputs = swapped.subgraphs[0].outputs[::-1].copy()
    assert [
        each.sqnr_db for each in quantizer.compare(model, pack(swapped), net.samples(2)).models[0].outputs
    ] == [200] * 2
    for size, count in ((4, 1), (5, 2)):
        other = Net()
        with pytest.raises(quantizer.ModelError, match="the models differ"):
            quantizer.compare(
                model, other.build(*[other.dense(other.input(1, size), 3)] * count), net.samples(2)
            )


def test_state_is_carried_in_order_and_layers_are_left_out_with_a_note():
    net = Net()
    model, samples = net.build(variable(net)), net.samples()
    content = best_result(model, samples, effort="fast").to_bytes()
    result = quantizer.compare(model, content, samples)
    expected = sqnr(outputs_of(model, samples)[0], outputs_of(content, samples, REFERENCE)[0])
    assert result.models[0].outputs[0].sqnr_db == pytest.approx(expected, abs=0.01)
    assert "keeps state" in result.warnings[0]


def test_memory_does_not_grow_with_the_samples():
    net = Net()
    model = net.build(net.op("TANH", net.input(1, 5000)))

    def peak(count):
        rng = np.random.default_rng(0)
        tracemalloc.start()
        quantizer.compare(
            model, model, (rng.random((1, 5000)) for _ in range(count)), device="litert", layers=False
        )
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    peak(1)
    assert peak(800) < 1.2 * peak(100)
