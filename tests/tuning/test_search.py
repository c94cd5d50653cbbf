import json

import numpy as np
import pytest

import quantizer
from quantizer._cli import main
from tests.support.judges import XNNPACK, Parsed, outputs_of, worst_sqnr
from tests.support.net import Net


@pytest.fixture(scope="module")
def weak():
    """Eight layers. One tensor has a huge channel that no method can scale, as a curve reads it."""
    net = Net()
    x = net.input(1, 12)
    for _ in range(3):
        x = net.dense(x, 12)
    spike = np.where(np.arange(12) == 0, 150.0, 0)
    x = net.op(
        "ABS",
        net.op("FULLY_CONNECTED", x, np.linalg.qr(net.rng.normal(size=(12, 12)))[0], spike, name="spiky"),
    )
    x = net.op(
        "FULLY_CONNECTED",
        net.op("MUL", x, x, name="squared"),
        net.rng.normal(size=(12, 12)) * (spike == 0),
        np.zeros(12),
    )
    return net, net.build(net.dense(net.dense(x, 12), 6, name="scores"))


def labelled(net, model, count=300):
    x = np.concatenate([each for (each,) in net.samples(count, seed=3)])
    return x, outputs_of(model, [[row[None]] for row in x])[0].reshape(count, -1).argmax(1)


def raised(content):
    parsed = Parsed(content)
    return [
        each
        for each in parsed.operators
        if each.name not in ("QUANTIZE", "DEQUANTIZE") and each.inputs[0].type != "int8"
    ]


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_only_the_layers_that_matter_are_raised(weak, effort):
    net, model = weak
    unraised = quantizer.quantize(model, net.samples(100), min_sqnr=-50, effort=effort)
    assert worst_sqnr(model, unraised.to_bytes(), net.samples(seed=4)) < 8
    result = quantizer.quantize(model, net.samples(100), min_sqnr=15, effort=effort)
    assert result.report.goal.is_met
    assert worst_sqnr(model, result.to_bytes(), net.samples(100, seed=4)) > 11
    names = [each.name for each in raised(result.to_bytes())]
    assert "MUL" in names and len(names) <= 5
    assert {each.reason for each in result.report.fallbacks} == {"the goal needs it"}


def test_a_goal_that_is_already_met_raises_nothing(weak):
    net, model = weak
    sought = quantizer.quantize(model, net.samples(), min_sqnr=-50)
    assert not raised(sought.to_bytes()) and sought.report.goal.is_met


def test_a_goal_beyond_int16_takes_float(weak):
    net, model = weak
    result = quantizer.quantize(model, net.samples(100), min_sqnr=90)
    assert result.report.goal.is_met and worst_sqnr(model, result.to_bytes(), net.samples()) > 85


def test_the_fallback_limits_the_search(weak):
    net, model = weak
    result = quantizer.quantize(model, net.samples(100), min_sqnr=90, fallback="int16")
    assert not result.report.goal.is_met and result.report.goal.reached > 15
    assert {each.inputs[0].type for each in raised(result.to_bytes())} == {"int16"}


def test_a_drop_is_measured_on_the_evaluation_data(weak):
    net, model = weak
    x, labels = labelled(net, model)
    one_shot = ((row, label) for row, label in zip(x, labels, strict=True))
    result = quantizer.quantize(model, net.samples(100), max_drop=8, eval=one_shot)
    answers = (
        outputs_of(result.to_bytes(), [[row[None]] for row in x], XNNPACK)[0].reshape(len(x), -1).argmax(1)
    )
    assert raised(result.to_bytes())
    assert 100 * np.mean(answers != labels) == pytest.approx(result.report.goal.reached, abs=0.01)
    assert result.report.goal.reached <= 8


def test_a_metric_of_the_callers_own(weak):
    net, model = weak
    x, labels = labelled(net, model, 60)

    def winning_score(outputs, labels):
        return -np.mean(
            [
                each["scores"].max() - each["scores"][0, label]
                for each, label in zip(outputs, labels, strict=True)
            ]
        )

    result = quantizer.quantize(
        model, net.samples(100), max_drop=0.02, eval={"x": x, "labels": labels}, metric=winning_score
    )
    scores = outputs_of(result.to_bytes(), [[row[None]] for row in x])[0].reshape(len(x), -1)
    assert result.report.goal.is_met and np.mean(scores.max(1) - scores[range(len(x)), labels]) < 0.05


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_saved_recipe_gives_the_same_file(weak, tmp_path, effort):
    net, model = weak
    found = quantizer.quantize(
        model, net.samples(60), min_sqnr=15, effort=effort, save_recipe=tmp_path / "r.toml"
    )
    again = quantizer.quantize(model, net.samples(60), effort=effort, recipe=tmp_path / "r.toml")
    assert raised(found.to_bytes()) and again.to_bytes() == found.to_bytes()


def test_a_missed_goal_writes_the_best_file_and_exits_with_3(weak, tmp_path, capsys):
    net, model = weak
    (tmp_path / "m.tflite").write_bytes(model)
    np.save(tmp_path / "x.npy", np.concatenate([x for (x,) in net.samples(40)]))
    with pytest.raises(SystemExit) as stop:
        main(
            [
                str(tmp_path / "m.tflite"),
                "--calib",
                str(tmp_path / "x.npy"),
                "--min-sqnr",
                "60",
                "--fallback",
                "none",
                "--json",
            ]
        )
    out, err = capsys.readouterr()
    assert stop.value.code == 3 and json.loads(out)["goal"]["is_met"] is False
    assert "the goal was not reached" in err and "fallback" in err
    assert not raised((tmp_path / "m.int8.tflite").read_bytes())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_sqnr": 20, "max_drop": 1}, "one goal"),
        ({"min_sqnr": float("nan")}, "finite"),
        ({"max_drop": 1}, "--eval"),
        ({"eval": np.ones((3, 12))}, "serves a goal"),
        ({"metric": len}, "max_drop"),
        ({"max_drop": 1, "eval": np.ones((3, 12))}, "needs labels"),
        ({"max_drop": 1, "eval": {"x": np.ones((2, 12)), "labels": np.array([1, 6])}}, "--label-offset"),
    ],
)
def test_a_goal_that_cannot_be_measured_is_refused(weak, options, cause):
    net, model = weak
    with pytest.raises(quantizer.QuantizerError, match=cause):
        quantizer.quantize(model, net.samples(), **options)


def test_labels_that_the_float_model_misses_are_refused(weak):
    net, model = weak
    x, labels = labelled(net, model, 60)
    with pytest.raises(quantizer.DataError, match="gets only 0%"):
        quantizer.quantize(model, net.samples(), max_drop=1, eval={"x": x, "labels": (labels + 1) % 6})


def test_a_weight_scheme_spends_its_bits_on_the_layer_that_matters():
    net = Net()
    x = net.input(1, 64)
    model = net.build(net.op("ADD", net.dense(x, 64, scale=1), net.dense(x, 64, scale=0.01)))
    result = quantizer.quantize(model, net.samples(60), scheme="w4", min_sqnr=35)
    assert result.report.compressed_weights == {"int4": 1, "int8": 1}
    assert worst_sqnr(model, result.to_bytes(), net.samples(seed=4), (XNNPACK,)) > 33
