"""Every operator that `--target micro` writes, with control flow and state."""

import numpy as np
import pytest

import quantizer
from quantizer._ops import OPERATORS, Trait
from tests.ops.test_operators import ROWS
from tests.support import programs
from tests.support.boards import Case, assert_cases_hold, micro_case, quantized_case
from tests.support.judges import LiteRT
from tests.support.net import VALID, Net
from tests.support.recurrent import lstm, svdf


def flat(results):
    return [each for result in results for each in (result if isinstance(result, list) else [result])]


@pytest.mark.parametrize(("scheme", "cpu"), [("int8", "cortex-m55"), ("int16x8", "cortex-m4")])
def test_every_operator_equals_tflite_micro(scheme, cpu, tmp_path):
    net = Net()
    # Moving data is the same in any type.
    names = [name for name in ROWS if scheme == "int8" or not OPERATORS[name].has(Trait.MOVES_DATA)]
    outputs = flat(build(net) for _, build, *is_missing in map(ROWS.get, names) if not is_missing)
    assert_cases_hold(tmp_path, cpu, [quantized_case(scheme, net, outputs, scheme)])


def test_float_operators_need_no_maths_library(tmp_path):
    net = Net()
    x, image = net.input(3, 40), net.input(1, 5, 4, 3)
    names = ["SIN", "COS", "LOG", "SQRT", "RSQRT", "FLOOR", "CEIL", "ROUND", "EXP", "TANH", "LOG_SOFTMAX"]
    outputs = [*(net.op(name, x) for name in names), net.softmax(net.dense(x, 5)), net.conv(image, 3)]
    content = net.build(*outputs)
    values = [net.rng.normal(0, 9, x.shape).astype(np.float32), net.samples(1)[0][1]]
    values[0][0, :6] = 0, 0.5, 1.5, -2.5, 1e-30, 80
    case = Case("floats", content, [values], [LiteRT(content).raw(values)], tolerance=1e-4)
    assert_cases_hold(tmp_path, "cortex-m0plus", [case])


def test_state_lasts_from_run_to_run(tmp_path):
    def case(label, build, scheme="int8"):
        net = Net()
        return quantized_case(label, net, flat([build(net)]), scheme, runs=4)

    cases = [
        case("lstm", lambda net: [lstm(net, net.input(2, 5, 6), 7), svdf(net, net.input(2, 10))]),
        case("wide", lambda net: lstm(net, net.input(3, 2, 6), timeMajor=True, cellClip=0.7), "int16x8"),
        case("variable", programs.variable, "int8"),
    ]
    assert_cases_hold(tmp_path, "cortex-m4", cases)


def test_a_loop_in_a_branch(tmp_path):
    net = Net()
    case = quantized_case("program", net, [programs.norm_in_loop_in_branch(net)], runs=4)
    assert len({inputs[0].item() for inputs in case.inputs}) == 2
    assert_cases_hold(tmp_path, "cortex-m55", [case])


def test_what_a_loop_only_reads_survives_every_turn(tmp_path):
    net = Net()
    padded = net.op("PAD", net.input(1, 6, 6, 2), [[0, 0], [1, 1], [1, 1], [0, 0]])
    condition, body = net.body(), net.body()
    (turn, _, _), (count, image, total) = (
        (each.input(dtype="int32"), each.input(*padded.shape), each.input(1, 6, 6, 2))
        for each in (condition, body)
    )
    condition.returns(condition.op("LESS", turn, 3, dtype="bool"))
    body.returns(body.op("ADD", count, 1), image, body.op("ADD", total, body.conv(image, 2, padding=VALID)))
    indices = {"condSubgraphIndex": condition.index, "bodySubgraphIndex": body.index}
    results = net.call("WHILE", [0, padded, np.zeros(total.shape)], [count, image, total], **indices)
    content, inputs = net.build(results[2]), net.samples(1)
    case = Case("loop", content, inputs, [LiteRT(content).raw(inputs[0])], tolerance=1e-5)
    assert_cases_hold(tmp_path, "x86-64", [case])


def test_indices_that_come_at_run_time(tmp_path):
    def built(code, *shapes, indices, more=(), **options):
        net = Net()
        operands = [net.input(*shape, dtype="int8", q=(0.5, 1)) for shape in shapes]
        where = net.input(*np.shape(indices), dtype="int32")
        content = net.build(net.op(code, *operands, where, *more, q=(0.5, 1), **options))
        values = [net.rng.integers(-128, 128, shape).astype(np.int8) for shape in shapes]
        return code, content, [[*values, np.array(indices, np.int32)]]

    cases = [
        micro_case(*built("GATHER", (2, 5, 3), indices=[[4, 0], [1, 1]], axis=1, batchDims=1)),
        micro_case(*built("GATHER_ND", (4, 5, 3), indices=[[3, 4], [0, 2]])),
        micro_case(*built("SLICE", (4, 5, 3), indices=[1, 2, 0], more=[[3, 2, 3]])),
        micro_case(*built("DYNAMIC_UPDATE_SLICE", (4, 5, 3), (2, 2, 2), indices=[1, 9, -1])),
        *(Case(*built("GATHER", (5, 3), indices=[1, at], axis=0), [[]], status=1) for at in (-1, 5)),
    ]
    assert_cases_hold(tmp_path, "x86-64", cases)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net: net.op("CUMSUM", net.input(2, 3), 1, name="running"), "CUMSUM 'running': no kernel"),
        (lambda net: lstm(net, net.input(1, 3, 4)), "UNIDIRECTIONAL_SEQUENCE_LSTM .*no kernel for float32"),
        (lambda net: net.op("RELU", net.input(1, -1, 3)), r"open sizes \[1, -1, 3\]"),
        (
            lambda net: net.op("FULLY_CONNECTED", net.input(1, 4), net.input(3, 4), None),
            "FULLY_CONNECTED .*at run time",
        ),
        (
            lambda net: net.op("RESHAPE", net.input(1, 4), net.input(2, dtype="int32"), shape=(2, 2)),
            "cannot compile RESHAPE .*at run time",
        ),
    ],
)
def test_what_cannot_be_compiled_is_named(build, message):
    net = Net()
    with pytest.raises(quantizer.ModelError, match=message):
        quantizer.compile(net.build(build(net)), "cortex-m4")
