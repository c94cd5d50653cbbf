"""What stays above int8, in the main graph and in bodies, and where the conversions go."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb

import quantizer
from tests.support.judges import LiteRT, Parsed, outputs_of, subgraphs, worst_sqnr
from tests.support.net import FUSED_TANH, Net
from tests.support.planning import quantize_fast
from tests.support.programs import branch, loop, norm_in_loop_in_branch, variable


def assert_no_needless_conversions(parsed):
    conversions = [operator for operator in parsed.operators if "QUANTIZE" in operator.name]
    assert not [c.name for c in conversions if parsed.producer(c.inputs[0]) in conversions]
    assert len({(c.inputs[0], c.output.type, c.output.params) for c in conversions}) == len(conversions)


def test_an_operator_without_a_kernel_stays_float_between_conversions_and_is_listed():
    net = Net()
    model = net.build(net.dense(net.op("COS", net.op("SIN", net.dense(net.input(1, 8), 8), name="wave")), 4))
    result = quantize_fast(model, net.samples())
    middle = ["FULLY_CONNECTED", "DEQUANTIZE", "SIN", "COS", "QUANTIZE", "FULLY_CONNECTED"]
    assert Parsed(result.to_bytes()).names == ["QUANTIZE", *middle, "DEQUANTIZE"]
    first = result.report.fallbacks[0]
    assert (first.operator, first.output, first.type, first.reason) == (
        "SIN",
        "wave",
        "float",
        "it has no int8 kernel",
    )
    assert (result.report.int8_operators, result.report.float_operators) == (2, 2)
    assert worst_sqnr(model, result.to_bytes(), net.samples()) > 30


@pytest.mark.parametrize("fallback", ["none", "int16"])
def test_without_a_float_fallback_it_is_refused_by_name(fallback):
    net = Net()
    with pytest.raises(quantizer.ModelError, match=r"SIN 'wave'.*no int8 kernel"):
        quantize_fast(net.build(net.op("SIN", net.input(4), name="wave")), net.samples(), fallback=fallback)


def test_a_fused_activation_that_integer_kernels_ignore_stays_float():
    net = Net()
    model = net.build(net.conv(net.input(1, 4, 4, 2), 2, fusedActivationFunction=FUSED_TANH))
    (fallback,) = quantize_fast(model, net.samples()).report.fallbacks
    assert "activation" in fallback.reason


def uneven_rows(net):
    """Rows whose variances lie 400 times apart, which an int8 variance cannot hold."""
    return [[sample[0] * np.float32([[0.15], [0.5], [1], [3]])] for sample in net.samples()]


def test_a_normalization_gets_what_the_fallback_allows():
    net = Net()
    model, samples = net.build(net.dense(net.layer_norm(net.input(4, 32)), 8)), uneven_rows(net)
    results = {name: quantize_fast(model, samples, fallback=name) for name in ("float", "int16", "none")}
    files = {name: Parsed(result.to_bytes()) for name, result in results.items()}

    assert files["float"].reading("float32") == ["SQUARED_DIFFERENCE", "MEAN", "ADD", "RSQRT", "MUL"]
    assert files["int16"].reading("int16") == ["MUL", "MEAN", "ADD", "RSQRT", "MUL"]
    assert (
        files["int16"].reading("float32")
        == files["none"].reading("float32")
        == files["none"].reading("int16")
        == []
    )
    assert files["float"].one("ADD").inputs[1].type == "float32"
    assert files["int16"].one("ADD").inputs[1].type == "int16"
    assert any("precision-sensitive" in warning for warning in results["none"].report.warnings)
    for parsed in files.values():
        assert_no_needless_conversions(parsed)
    scores = {name: worst_sqnr(model, result.to_bytes(), samples) for name, result in results.items()}
    assert min(scores["float"], scores["int16"]) > scores["none"] + 4


@pytest.mark.parametrize(("fallback", "dtype"), [("float", "float32"), ("int16", "int16")])
def test_a_normalization_inside_a_while_inside_an_if(fallback, dtype):
    net = Net()
    model, samples = net.build(norm_in_loop_in_branch(net)), net.samples()
    result = quantize_fast(model, samples, fallback=fallback)
    graphs = subgraphs(result.to_bytes())

    (body,) = [graph for graph in graphs if "RSQRT" in graph.names]
    assert body.one("RSQRT").inputs[0].type == dtype
    assert body.one("FULLY_CONNECTED").inputs[0].type == "int8"
    # The region ends at the body's output, with one conversion to the type that the loop carries.
    last = body.producer(body.outputs[1])
    assert (last.name, last.inputs[0].type, last.output.type) == ("QUANTIZE", dtype, "int8")
    assert body.producer(last.inputs[0]).name == "MUL"
    for graph in graphs:
        assert_no_needless_conversions(graph)
        assert "FULLY_CONNECTED" not in graph.reading("float32")
    assert worst_sqnr(model, result.to_bytes(), samples) > 24


@pytest.mark.parametrize("ending", ["TANH", "RELU"])
def test_loop_carried_tensors_agree_and_cover_every_iteration(ending):
    net = Net()
    grow = lambda body, h: body.op(ending, body.op("ADD", body.op("MUL", h, 1.5), body.dense(h, 8, 0.1)))  # noqa: E731
    model = net.build(net.dense(loop(net, net.op("TANH", net.input(1, 8)), grow, turns=5), 4))
    content = quantize_fast(model, net.samples()).to_bytes()
    main, condition, body = subgraphs(content)
    call = main.one("WHILE")
    ends = [call.inputs[1], call.outputs[1], condition.inputs[1], body.inputs[1], body.outputs[1]]
    assert len({(tensor.type, tensor.params) for tensor in ends}) == 1
    assert (ends[0].type, body.requantizations, body.reading("float32")) == ("int8", [], [])
    assert worst_sqnr(model, content, net.samples()) > 22


def test_a_float_counter_keeps_its_loop_finite():
    net = Net()
    step = lambda body, h: body.op("TANH", body.dense(h, 8))  # noqa: E731
    model = net.build(loop(net, net.input(1, 8), step, turns=600.0))
    result = quantize_fast(model, net.samples(2))
    assert {fallback.operator for fallback in result.report.fallbacks} == {"WHILE", "LESS", "ADD"}
    assert subgraphs(result.to_bytes())[2].reading("float32") == ["ADD"]
    with pytest.raises(quantizer.ModelError, match="loop ends"):
        quantize_fast(model, net.samples(2), fallback="none")


def two_branches(net):
    return branch(
        net,
        net.input(1, dtype="bool"),
        net.input(1, 8),
        lambda b, x: b.dense(x, 8),
        lambda b, x: b.dense(x, 8, 5),
    )


def test_each_branch_is_calibrated_on_the_samples_that_take_it():
    net = Net()
    model = net.build(two_branches(net))
    samples = [[flag, x * np.float32(10 if flag else 1)] for flag, x in net.samples()]
    result = quantize_fast(model, samples)
    assert (result.report.float_operators, result.report.warnings) == (0, [])
    assert worst_sqnr(model, result.to_bytes(), samples) > 25


def test_a_branch_that_is_never_reached_stays_float_and_is_reported():
    net = Net()
    model = net.build(two_branches(net))
    result = quantize_fast(model, [[np.array([True]), x] for _, x in net.samples()])
    _, taken, missed = subgraphs(result.to_bytes())
    assert (taken.reading("float32"), missed.names, missed.reading("float32")) == (
        [],
        *[["FULLY_CONNECTED"]] * 2,
    )
    assert any("no sample reached subgraph 2" in warning for warning in result.report.warnings)
    assert worst_sqnr(model, result.to_bytes(), [[np.array([False]), x] for _, x in net.samples()]) > 100


def test_a_body_that_is_called_twice_gets_ranges_for_each_call():
    net = Net()
    body = net.body()
    body.returns(body.dense(body.layer_norm(body.input(2, 16)), 16))
    options = {
        "name": "odml.block",
        "decompositionSubgraphIndex": body.index,
        "compositeAttributes": [0, 0, 1, 0, 0, 36, 1],
    }
    sources = net.input(2, 16), net.op("MUL", net.input(2, 16), 100.0)
    model = net.build(*(net.call("STABLEHLO_COMPOSITE", [x], [x], **options)[0] for x in sources))
    content = quantize_fast(model, net.samples()).to_bytes()
    _, first, second = subgraphs(content)
    assert first.one("RSQRT").output.type == second.one("RSQRT").output.type == "float32"
    assert first.one("FULLY_CONNECTED").inputs[1].buffer == second.one("FULLY_CONNECTED").inputs[1].buffer
    assert worst_sqnr(model, content, net.samples()) > 30


def test_a_variable_is_carried_from_sample_to_sample_and_has_one_scale():
    net = Net()
    model, samples = net.build(variable(net)), [[np.abs(x)] for (x,) in net.samples(40)]
    content = quantize_fast(model, samples).to_bytes()
    main, start = subgraphs(content)
    ends = (
        main.one("READ_VARIABLE").output,
        main.one("ASSIGN_VARIABLE").inputs[1],
        start.one("ASSIGN_VARIABLE").inputs[1],
    )
    assert len({(tensor.type, tensor.params) for tensor in ends}) == 1
    assert ends[0].scales[0] * 255 == pytest.approx(outputs_of(model, samples)[0].max(), rel=1e-4)
    assert worst_sqnr(model, content, samples) > 30


def test_a_signature_without_data_stays_float_and_is_reported():
    net = Net()
    other = net.body()
    other.returns(other.dense(other.input(1, 5, name="b"), 2), signature="second")
    model = net.build(net.dense(net.input(1, 8, name="a"), 2), signature="first")
    result = quantize_fast(model, {"a": np.ones((3, 8))}, io_type="int8")
    assert [graph.reading("float32") for graph in subgraphs(result.to_bytes())] == [[], ["FULLY_CONNECTED"]]
    assert any("signature 'second'" in warning for warning in result.report.warnings)


def test_float_arithmetic_on_shapes_stays_exact_at_other_sizes():
    net = Net()
    features = net.conv(net.input(1, -1, -1, 2), 2)
    size = net.op("SLICE", net.op("SHAPE", features, dtype="int32", outType=fb.TensorType.INT32), [1], [2])
    scaled = net.op("CAST", net.op("MUL", net.op("CAST", size, dtype="float32"), 1.5), dtype="int32")
    model = net.build(
        net.op("RESIZE_NEAREST_NEIGHBOR", features, scaled, shape=(1, -1, -1, 2), alignCorners=False)
    )
    rng = np.random.default_rng(0)
    content = quantize_fast(model, rng.normal(size=(64, 4, 4, 2))).to_bytes()
    assert Parsed(content).reading("float32") == ["MUL", "CAST"]
    assert LiteRT(content).real([rng.normal(size=(1, 22, 10, 2)).astype(np.float32)])[0].shape == (
        1,
        33,
        15,
        2,
    )


def test_ids_that_arrive_as_floats_are_not_rounded():
    net = Net()
    ids = net.op("CAST", net.op("RESHAPE", net.input(2, 8), [16]), dtype="int32")
    model = net.build(net.op("GATHER", net.random(5000, 4), ids, axis=0))
    samples = [[row] for row in np.random.default_rng(0).integers(5000, size=(8, 2, 8)).astype(np.float32)]
    assert worst_sqnr(model, quantize_fast(model, samples).to_bytes(), samples) > 35


@pytest.mark.parametrize("fallback", ["float", "int16"])
def test_a_denominator_that_can_round_to_zero_is_computed_more_finely(fallback):
    net = Net()
    energy = net.op("FULLY_CONNECTED", net.input(8, 4), np.full((1, 4), 0.25), [1e-3])
    model = net.build(net.op("LOG", energy))
    samples = [[np.exp(x[:, :1]).repeat(4, axis=1).clip(0.03, 10)] for (x,) in net.samples()]
    samples.append([np.float32([[0.03] * 4] * 7 + [[12] * 4])])
    content = quantize_fast(model, samples, fallback=fallback).to_bytes()
    assert Parsed(content).one("FULLY_CONNECTED").inputs[2].type == "int64"
    in_int8 = quantize_fast(model, samples, fallback="none").to_bytes()
    assert worst_sqnr(model, content, samples) > worst_sqnr(model, in_int8, samples) + 3


def test_softplus_is_float_from_its_exponential_on_and_int16_is_called_coarse():
    net = Net()
    layer = net.dense(net.input(4, 16), 16, scale=3)
    model = net.build(net.dense(net.op("LOG", net.op("ADD", net.op("EXP", layer), 1.0)), 4))
    content = quantize_fast(model, net.samples()).to_bytes()
    assert (Parsed(content).reading("float32"), Parsed(content).reading("int16")) == (
        ["EXP", "ADD", "LOG"],
        [],
    )
    assert worst_sqnr(model, content, net.samples()) > 28
    assert "int16 kernel of LOG" in quantize_fast(model, net.samples(), fallback="int16").report.warnings[0]


def test_rotary_angles_are_not_rounded():
    net = Net()
    positions = net.op("RESHAPE", net.op("CAST", net.input(8, dtype="int32"), dtype="float32"), [8, 1])
    model = net.build(net.op("SIN", net.op("MUL", positions, 0.6 ** np.arange(8))))
    samples = [[row] for row in np.random.default_rng(0).integers(512, size=(16, 8), dtype=np.int32)]
    assert worst_sqnr(model, quantize_fast(model, samples).to_bytes(), samples) > 60
