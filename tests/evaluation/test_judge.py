"""The judge, through `compare`, on pairs of float models whose difference is known."""

import numpy as np
import pytest

import quantizer
from quantizer._cli import main
from tests.support.judges import SHARED, needs_shared, outputs_of
from tests.support.net import Net

WEIGHTS = np.random.default_rng(0).normal(size=(10, 16))
NOISE = np.random.default_rng(1).normal(size=(10, 16))


def judged(head, weights=WEIGHTS, changed=WEIGHTS, bias=0.0):
    """Also gives the outputs of both models in LiteRT."""
    models = []
    for matrix in (weights, changed):
        net = Net()
        scores = net.op(
            "FULLY_CONNECTED", net.input(1, 16), matrix, bias + np.zeros(len(matrix)), name="scores"
        )
        models.append(net.build(*np.atleast_1d(head(net, scores))))
    samples = net.samples(60)
    (figures,) = quantizer.compare(*models, samples, device="litert", layers=False).models
    return figures.outputs, [outputs_of(model, samples)[0].reshape(60, -1) for model in models]


def as_it_is(net, x):
    return x


HEADS = {
    "probabilities": lambda net, x: net.op("RESHAPE", net.softmax(x), [10]),
    "logits": as_it_is,
    "confidences": lambda net, x: net.op("LOGISTIC", x),
    "values": lambda net, x: net.op("ABS", x),
}


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize(("noise", "is_ruined"), [(0.02, False), (1.0, True)])
def test_each_kind_is_told_and_ruined_only_by_much_noise(kind, noise, is_ruined):
    (output,), _ = judged(HEADS[kind], changed=WEIGHTS + noise * NOISE)
    assert (output.kind, bool(output.ruin)) == (kind, is_ruined)


def test_agreement_and_kl_are_those_of_the_outputs():
    (output,), (p, q) = judged(Net.softmax, WEIGHTS / 4, (WEIGHTS + 0.3 * NOISE) / 4)
    assert output.agreement == pytest.approx(100 * np.mean(p.argmax(1) == q.argmax(1)), abs=0.01)
    assert output.kl == pytest.approx(np.mean(np.sum(p * np.log(p / q), 1)), rel=0.05)
    assert output.worst_sample == f"item {np.square(p - q).sum(1).argmax()}"


def test_a_column_in_small_units_is_judged_alone():
    units = np.where(np.arange(10) == 7, 1e-3, 100)[:, None]
    (output,), _ = judged(as_it_is, WEIGHTS * units, WEIGHTS * units * (units > 1))
    assert output.sqnr_db > 90 and output.least_sqnr_db == pytest.approx(0, abs=0.01)
    assert "slice 7:8 on axis 1" in output.ruin


def test_a_constant_does_not_pass_for_a_reading_with_a_large_offset():
    (output,), _ = judged(as_it_is, WEIGHTS, 0 * WEIGHTS, bias=300.0)
    assert output.sqnr_db > 35 and output.ruin


def test_dead_channels_of_an_embedding_are_no_ruin():
    weights = np.random.default_rng(2).normal(size=(256, 16))
    is_dead = np.random.default_rng(3).random((256, 1)) < 0.3
    (output,), _ = judged(HEADS["values"], np.where(is_dead, 1e-4, 1) * weights, ~is_dead * weights)
    assert output.ruin is None and output.weak_slices == []


def test_a_choice_is_judged_by_the_scores_in_front_of_it():
    def choice(net, x):
        return net.op("ARG_MAX", x, np.int32(1), dtype="int32", outputType=2)

    (output,), (first, second) = judged(choice, changed=WEIGHTS + 0.1 * NOISE)
    assert (output.name, output.in_front_of, output.ruin) == ("scores", "ARG_MAX", None)
    assert 100 > output.agreement == pytest.approx(100 * np.mean(first == second), abs=0.01)


def test_what_follows_a_choice_counts_where_the_choice_is_the_same():
    factors = iter([1.0, 0.1])

    def coordinate(net, x):
        index = net.op("ARG_MAX", x, np.int32(1), dtype="int32", outputType=2)
        return net.op("MUL", net.op("CAST", index, dtype="float32"), next(factors), name="x")

    (scores, x), _ = judged(coordinate, changed=WEIGHTS + 0.1 * NOISE)
    assert scores.ruin is None and x.ruin and x.sqnr_db == pytest.approx(-20 * np.log10(0.9), abs=0.01)


@pytest.mark.parametrize("device", ["cpu", "litert"])
def test_a_fused_layer_starts_each_sample_from_zero(device):
    net = Net()
    state = net.tensor((1, 4), isVariable=True)
    operands = net.input(1, 3, 5), net.random(4, 5), net.const(np.eye(4)), np.zeros(4), state
    model = net.build(net.op("UNIDIRECTIONAL_SEQUENCE_RNN", *operands, shape=(1, 3, 4), timeMajor=False))
    seen = []
    samples = net.samples(1) * 3
    quantizer.compare(
        model,
        model,
        samples,
        device=device,
        layers=False,
        metric=lambda outputs, _: seen.extend(outputs) or 0,
    )
    (wanted,) = outputs_of(model, samples[:1])
    for outputs in seen:
        np.testing.assert_allclose(next(iter(outputs.values())).ravel(), wanted.ravel(), atol=1e-5)
    assert len(seen) == 6


@needs_shared
def test_a_detector_is_judged_in_front_of_its_post_process():
    tasks = SHARED / "tasks"
    model, images = tasks / "models" / "ssd_mobilenet_v2.tflite", tasks / "coco" / "calib"
    report = quantizer.quantize(model, images, mean=127.5, std=127.5, samples=24, effort="fast").report
    assert [(each.in_front_of, each.kind) for each in report.outputs] == [
        ("TFLite_Detection_PostProcess", kind) for kind in ("values", "confidences")
    ]


@pytest.mark.parametrize("head", [lambda net, x: net.op("LOGISTIC", x), Net.softmax])
def test_a_classifier_that_is_never_sure_is_ruined_by_a_constant(head):
    (output,), _ = judged(head, WEIGHTS[:2] / 10, 0 * WEIGHTS[:2])
    assert output.kl < 0.1 and output.ruin


def test_interleaved_columns_in_small_units_are_found_in_a_wide_output():
    weights = np.random.default_rng(2).normal(size=(51, 16)) * np.resize([300, 300, 0.2], 51)[:, None]
    (output,), _ = judged(as_it_is, weights, weights * (np.arange(51) % 3 < 2)[:, None])
    assert "slice 2:3 on axis 1" in output.ruin


def test_no_offset_is_large_enough_to_hide_a_constant():
    (output,), _ = judged(as_it_is, WEIGHTS / 4, 0 * WEIGHTS, bias=5000.0)
    assert output.sqnr_db > 70 and output.ruin


def test_a_faint_unit_of_a_normalized_embedding_is_no_ruin():
    is_faint = (np.arange(10) == 3)[:, None]
    (output,), _ = judged(
        lambda net, x: net.op("L2_NORMALIZATION", x),
        np.where(is_faint, 1e-3, 1) * WEIGHTS,
        ~is_faint * WEIGHTS,
    )
    assert output.ruin is None


def test_one_column_among_many_may_be_zero_by_design():
    weights, is_root = np.random.default_rng(2).normal(0, 50, (63, 16)), (np.arange(63) == 2)[:, None]
    (output,), _ = judged(as_it_is, np.where(is_root, 1e-4, 1) * weights, ~is_root * weights)
    assert output.ruin is None and output.weak_slices == []


def test_an_output_that_is_all_nan_in_the_float_model_gets_no_figure():
    net = Net()
    x = net.dense(net.input(1, 64), 32)
    model = net.build(net.op("ADD", x, np.full((2, 32), np.nan)), net.op("TANH", x, name="sound"))
    report = quantizer.quantize(model, net.samples(), scheme="dynamic").report
    assert [output.name for output in report.outputs] == ["sound"]


def test_a_limit_is_missed_where_nothing_can_be_measured(tmp_path):
    net = Net()
    (model := tmp_path / "model.tflite").write_bytes(net.build(net.op("ADD", net.input(1, 4), np.nan)))
    np.save(data := tmp_path / "data.npy", net.rng.normal(size=(8, 4)).astype(np.float32))
    with pytest.raises(SystemExit, match="3"):
        main(["compare", str(model), str(model), "--data", str(data), "--min-sqnr", "20"])
