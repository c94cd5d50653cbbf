import numpy as np
import pytest

from tests.support.judges import Parsed, outputs_of, worst_sqnr
from tests.support.net import Net
from tests.support.planning import NO_DELEGATE, quantize_fast
from tests.support.programs import branch

LOWEST = float(np.finfo(np.float32).min)
CAUSAL = np.tri(8, dtype=bool)


def keep_mask(net):
    return net.input(1, 1, 8, name="keep")


def hidden(net):
    return net.op("SUB", 1.0, keep_mask(net))


def ones_like(net, x):
    size = net.op("SHAPE", x, dtype="int32", outType=2)
    return net.op("BROADCAST_TO", 1.0, size, shape=x.shape)


STYLES = {
    "scaled": lambda net, s, huge: net.op("ADD", s, net.op("MUL", hidden(net), huge)),
    "negated": lambda net, s, huge: net.op(
        "ADD", net.op("MUL", -huge, net.op("SUB", keep_mask(net), 1.0)), s
    ),
    "subtracted": lambda net, s, huge: net.op("SUB", s, net.op("MUL", hidden(net), -huge)),
    "reshaped": lambda net, s, huge: net.op(
        "ADD", s, net.op("RESHAPE", net.op("MUL", hidden(net), huge), [8])
    ),
    "passed_in": lambda net, s, huge: net.op("ADD", s, net.input(1, 1, 8, name="additive")),
    "constant": lambda net, s, huge: net.op("ADD", s, np.where(CAUSAL, 0, huge)),
    "selected": lambda net, s, huge: net.op("SELECT_V2", CAUSAL, s, huge),
    "selected_bias": lambda net, s, huge: net.op(
        "ADD", s, net.op("SELECT_V2", net.input(8, dtype="bool", name="flags"), 0.0, huge)
    ),
    "then_scaled": lambda net, s, huge: net.op("MUL", net.op("SELECT_V2", CAUSAL, s, huge), 0.5),
    "by_a_matrix": lambda net, s, huge: net.op("ADD", s, net.op("MUL", hidden(net), np.full((8, 8), huge))),
    "minimum": lambda net, s, huge: net.op(
        "ADD", s, net.op("MINIMUM", net.op("MUL", hidden(net), huge), np.where(CAUSAL, 0, huge))
    ),
    "filled": lambda net, s, huge: net.op("SELECT_V2", CAUSAL, s, net.op("MUL", ones_like(net, s), huge)),
    "summed": lambda net, s, huge: net.op(
        "ADD", s, net.op("MUL", net.op("ADD", hidden(net), 1.0 - CAUSAL), huge)
    ),
    "twice": lambda net, s, huge: STYLES["scaled"](net, STYLES["constant"](net, s, huge), huge),
}


def samples_for(net, huge, masks=True):
    samples = net.samples()
    for index, sample in enumerate(samples):
        keep = np.arange(8) <= (index % 8 if masks else 8)
        for position, ref in enumerate(net.inputs):
            values = {"keep": keep, "flags": keep, "additive": np.where(keep, 0, huge)}.get(ref.name)
            if values is not None:
                sample[position] = values.astype(ref.dtype).reshape(ref.shape)
    return samples


def check(model, calibration, samples):
    result = quantize_fast(model, calibration, target=NO_DELEGATE)
    assert Parsed(result.to_bytes()).reading("float32") == []
    assert any("mask" in repair for repair in result.report.repairs)
    assert worst_sqnr(model, result.to_bytes(), samples) > 24


@pytest.mark.parametrize("huge", [-1e4, -1e9, LOWEST])
@pytest.mark.parametrize("style", STYLES)
def test_a_huge_mask_before_a_softmax_still_masks_in_int8(style, huge):
    net = Net()
    model = net.build(net.softmax(STYLES[style](net, net.input(1, 8, 8), huge)))
    check(model, samples_for(net, huge), samples_for(net, huge))


@pytest.mark.parametrize("style", ["constant", "selected", "selected_bias"])
def test_so_does_an_infinite_one(style):
    net = Net()
    model = net.build(net.softmax(STYLES[style](net, net.input(1, 8, 8), -np.inf)))
    check(model, samples_for(net, -np.inf), samples_for(net, -np.inf))


@pytest.mark.parametrize("style", ["scaled", "negated", "subtracted", "selected_bias"])
def test_a_mask_that_hid_nothing_in_calibration_works_later(style):
    net = Net()
    model = net.build(net.softmax(STYLES[style](net, net.input(1, 8, 8), -1e9)))
    check(model, samples_for(net, -1e9, masks=False), samples_for(net, -1e9))


def test_one_mask_serves_layers_of_different_ranges():
    net = Net()
    scores, mask = net.input(1, 8, 8), net.op("MUL", hidden(net), -1e9)
    model = net.build(*(net.softmax(net.op("ADD", net.op("MUL", scores, gain), mask)) for gain in (1.0, 2.0)))
    check(model, samples_for(net, -1e9), samples_for(net, -1e9))


@pytest.mark.parametrize("style", ["scaled", "selected", "constant"])
def test_a_mask_before_a_maximum(style):
    net = Net()
    model = net.build(net.op("REDUCE_MAX", STYLES[style](net, net.input(1, 8, 8), -1e9), [2], keepDims=False))
    check(model, samples_for(net, -1e9), samples_for(net, -1e9))


@pytest.mark.parametrize("fill", [-65504.0, -1e30])
def test_a_huge_pad_value_before_a_pool(fill):
    net = Net()
    padded = net.op("PADV2", net.input(1, 4, 4, 2), [[0, 0], [1, 1], [1, 1], [0, 0]], fill)
    model = net.build(net.pool("MAX_POOL_2D", padded, 3))
    check(model, net.samples(), net.samples())


def test_a_huge_constant_whose_value_matters_is_left_alone():
    net = Net()
    masked = STYLES["constant"](net, net.input(1, 8, 8), -1e4)
    model = net.build(masked, net.softmax(masked))
    result = quantize_fast(model, net.samples())
    assert result.report.repairs == []
    assert result.report.outputs[0].sqnr_db > 40


def test_a_mask_that_is_made_in_integers_or_scaled_by_a_variable():
    net = Net()
    huge = net.op(
        "CAST", net.op("MUL", net.input(8, 8, dtype="int32"), np.where(np.eye(8), 0, -10000)), dtype="float32"
    )
    factor = net.op("ADD", net.op("LOGISTIC", net.input(1)), 0.5)
    model = net.build(net.softmax(net.op("MUL", net.op("ADD", net.input(8, 8), huge), factor)))
    assert worst_sqnr(model, quantize_fast(model, net.samples()).to_bytes(), net.samples()) > 22


def test_a_mask_that_is_made_outside_the_body_that_uses_it():
    net = Net()
    mask = net.op("MUL", hidden(net), -1e9)
    attend = lambda body, x: body.softmax(body.op("ADD", body.random(8, 8), x))  # noqa: E731
    model = net.build(branch(net, net.input(1, dtype="bool"), mask, attend, attend))
    check(model, samples_for(net, -1e9), samples_for(net, -1e9))


def test_a_large_offset_that_cancels_is_no_mask():
    net = Net()
    model = net.build(
        net.op("REDUCE_MAX", net.op("ADD", net.input(8, 2), [-1013.0, -990.0]), [0], keepDims=False)
    )
    samples = [[1000 + 100 * x] for (x,) in net.samples()]
    result = quantize_fast(model, samples)
    assert (result.report.repairs, worst_sqnr(model, result.to_bytes(), samples) > 25) == ([], True)


def test_nor_is_a_steep_factor_and_the_softmax_is_named():
    net = Net()
    model = net.build(
        net.softmax(net.op("MUL", net.op("RELU_0_TO_1", net.input(4, 8)), -1000.0), name="sharp")
    )
    report = quantize_fast(model, net.samples()).report
    assert report.repairs == []
    assert "SOFTMAX 'sharp' spans 1e+03" in report.warnings[0]


def test_a_mask_still_masks_scores_that_are_huge_themselves():
    net = Net()
    scores, is_kept = net.input(4, 8), net.input(4, 8, dtype="bool")
    mask = net.op("SELECT_V2", is_kept, 0.0, -np.inf)
    model = net.build(net.softmax(net.op("ADD", net.op("MUL", scores, 300.0), mask)))
    kept = np.broadcast_to(np.arange(8) < 4, (4, 8)).copy()
    samples = [[x, kept] for x, _ in net.samples()]
    (probabilities,) = outputs_of(quantize_fast(model, samples).to_bytes(), samples)
    assert np.reshape(probabilities, (-1, 8))[:, 4:].max() < 0.01
