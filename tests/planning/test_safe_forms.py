"""No file of ours has an operator that a kernel gets wrong. One that aborts would end the test run."""

import numpy as np
import pytest

import quantizer
from quantizer._formats import read_model
from quantizer._planning import verify
from tests.support.circle import in_onert
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, LiteRT, Parsed, outputs_of, sqnr, worst_sqnr
from tests.support.layers import Micro
from tests.support.net import Net
from tests.support.planning import built
from tests.support.vela import compile_with_vela

EVERY_KERNEL = (REFERENCE, BUILTIN, XNNPACK)


def classifier(classes, op="SOFTMAX", scale=8.0):
    """Confident on normal inputs. An input of zeros makes all classes equal."""
    net = Net()
    logits = net.op(
        "FULLY_CONNECTED", net.input(1, 16), net.random(classes, 16, scale=scale / 4), None, keepNumDims=False
    )
    return net.build(net.softmax(logits) if op == "SOFTMAX" else net.op(op, logits)), net.samples()


FLAT = [np.zeros((1, 16), np.float32)]


@pytest.mark.parametrize("options", [{"fallback": "none"}, {"scheme": "uint8"}, {"io_type": "uint8"}])
@pytest.mark.parametrize("classes", [511, 512, 1001, 8191])
def test_a_wide_softmax_stays_integer_and_survives_a_flat_row(classes, options):
    model, samples = classifier(classes)
    content, _ = built(model, samples, **options)
    parsed = Parsed(content)
    assert parsed.reading("float32") == parsed.reading("int16") == []
    assert (parsed.one("SOFTMAX").output.type == "int16") == (classes > 511)
    assert worst_sqnr(model, content, samples, EVERY_KERNEL) > 17
    assert outputs_of(content, [FLAT], REFERENCE)[0].max() <= 1 / 256


@pytest.mark.parametrize("target", ["micro", "ethos-u55"])
def test_tflite_micro_and_our_runtime_agree_on_a_wide_softmax(target):
    model, samples = classifier(1001)
    content, _ = built(model, samples, target=target)
    judge, runtime = LiteRT(content), quantizer.Runtime(content, rounding="micro", strict=True)
    for (values,) in (FLAT, *samples[:4]):
        codes = judge.encoded(0, values)
        (ours,) = runtime.run(codes).values()
        np.testing.assert_array_equal(ours, Micro(content).raw([codes])[0])
    if target == "ethos-u55":
        assert not compile_with_vela(content).on_cpu


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_our_runtime_computes_a_long_attention_as_the_reference_kernels_do(device):
    net = Net()
    x = net.dense(net.input(1, 520, 8), 8)
    weights = net.softmax(net.op("BATCH_MATMUL", x, x, adjY=True))
    content, _ = built(
        net.build(net.op("BATCH_MATMUL", weights, x, adjY=False)), net.samples(2), io_type="int8"
    )
    assert Parsed(content).one("SOFTMAX").output.type == "int16"
    judge, runtime = LiteRT(content, REFERENCE), quantizer.Runtime(content, device, strict=True)
    assert len({placement.backend for placement in runtime.placements}) == 1
    for (values,) in net.samples(2):
        codes = judge.encoded(0, values)
        np.testing.assert_array_equal(*runtime.run(codes).values(), *judge.raw([codes]))


@pytest.mark.parametrize("target", ["edgetpu", "nnapi-30"])
def test_an_accelerator_keeps_its_own_wide_softmax(target):
    content, plan = built(*classifier(1001), target=target)
    assert Parsed(content).names == ["FULLY_CONNECTED", "SOFTMAX"] and not plan.warnings


def test_a_softmax_of_open_length_gets_the_safe_form():
    net = Net()
    model = net.build(net.op("SOFTMAX", net.input(1, -1), beta=1.0, shape=(1, -1)))
    content, _ = built(model, [[np.float32([[0, 1, 5]])]], fallback="none")
    assert outputs_of(content, [[np.zeros((1, 600), np.float32)]], REFERENCE)[0].max() == 0


@pytest.mark.parametrize(("op", "classes"), [("SOFTMAX", 8192), ("LOG_SOFTMAX", 4096)])
def test_beyond_every_integer_form_it_is_float_or_refused(op, classes):
    model, samples = classifier(classes, op)
    assert Parsed(built(model, samples)[0]).reading("float32") == [op]
    for fallback in ("int16", "none"):
        with pytest.raises(quantizer.ModelError, match=r"classes.*--fallback float"):
            built(model, samples, fallback=fallback)


@pytest.mark.parametrize("classes", [100, 600, 3000])
def test_a_flat_softmax_escapes_the_steps_of_1_in_256(classes):
    model, samples = classifier(classes, scale=0.3)
    for fallback, floats in (("float", ["SOFTMAX"]), ("int16", []), ("none", [])):
        content, _ = built(model, samples, fallback=fallback)
        assert Parsed(content).reading("float32") == floats
        assert worst_sqnr(model, content, samples, EVERY_KERNEL) > 28


def test_a_reshape_does_not_round_a_flat_softmax_again():
    net = Net()
    model = net.build(net.op("RESHAPE", net.softmax(net.dense(net.input(1, 16), 3000)), [3000]))
    assert Parsed(built(model, net.samples())[0]).names[-2:] == ["SOFTMAX", "RESHAPE"]


@pytest.mark.parametrize("options", [{}, {"fallback": "none"}, {"target": "micro", "fallback": "none"}])
def test_a_deep_log_softmax_is_not_cut_off(options):
    model, samples = classifier(40, "LOG_SOFTMAX", scale=20)
    content, plan = built(model, samples, **options)
    assert Parsed(content).reading("float32") == ([] if options else ["LOG_SOFTMAX"]) and not plan.warnings
    assert worst_sqnr(model, content, samples, EVERY_KERNEL) > 35
    if "target" in options:
        codes = LiteRT(content).encoded(0, samples[0][0])
        assert np.abs(Micro(content).raw([codes])[0] - LiteRT(content).raw([codes])[0].astype(int)).max() <= 2


def test_vela_compiles_the_form_of_a_deep_log_softmax():
    content, _ = built(*classifier(40, "LOG_SOFTMAX", scale=20), target="ethos-u55")
    assert compile_with_vela(content).on_cpu == {Parsed(content).one("LOG_SOFTMAX").output.name}


def test_a_shallow_log_softmax_stays_as_it_is():
    content, _ = built(*classifier(10, "LOG_SOFTMAX", scale=1), io_type="int8")
    assert Parsed(content).names == ["FULLY_CONNECTED", "LOG_SOFTMAX"]


def summing(axes, keeps=False, shape=(2, 9, 7, 4)):
    net = Net()
    return net.build(net.op("SUM", net.dense(net.input(*shape), 6), axes, keepDims=keeps)), net.samples()


@pytest.mark.parametrize("scheme", ["int8", "uint8", "int16x8"])
@pytest.mark.parametrize(
    ("axes", "keeps"), [([1], False), ([1, 2], True), ([-1], True), ([0, 2, 2], False), ([0, 1, 2, 3], False)]
)
def test_a_sum_becomes_a_mean_and_loses_nothing(axes, keeps, scheme):
    model, samples = summing(axes, keeps)
    content, _ = built(model, samples, scheme=scheme, fallback="none")
    parsed = Parsed(content)
    assert parsed.names == ["QUANTIZE", "FULLY_CONNECTED", "MEAN", "MUL", "DEQUANTIZE"]
    assert worst_sqnr(model, content, samples, EVERY_KERNEL) > 30
    judge = LiteRT(content, REFERENCE, in_place=False)
    judge.raw(samples[0])
    mean, total = (parsed.tensors.index(parsed.one(op).output) for op in ("MEAN", "MUL"))
    np.testing.assert_array_equal(judge.interpreter.get_tensor(mean), judge.interpreter.get_tensor(total))


def test_a_sum_stays_on_the_npu_and_is_right_in_onert(tmp_path):
    for axes in ([1], [3]):
        model, samples = summing(axes, shape=(1, 9, 7, 4))
        assert not compile_with_vela(built(model, samples, target="ethos-u55")[0]).on_cpu
    net = Net()
    model, samples = net.build(net.op("SUM", net.input(1, 8, 8, 16), [3], keepDims=False)), net.samples()
    (tmp_path / "m.circle").write_bytes(built(model, samples, target="circle", io_type="float32")[0])
    (theirs,) = in_onert(tmp_path / "m.circle", samples[0])
    assert sqnr(outputs_of(model, samples[:1])[0], theirs.ravel()) > 30


def test_nnapi_is_given_no_mean_that_rescales():
    content, _ = built(*summing([1, 2], shape=(1, 9, 7, 4)), target="nnapi-30", fallback="none")
    assert "MEAN" not in Parsed(content).names


def test_the_parts_that_came_quantized_are_mended_too():
    net = Net()
    logits = net.op("QUANTIZE", net.dense(net.input(1, 16), 600), dtype="int8", q=(0.04, 0))
    content, plan = built(net.build(net.softmax(logits, q=(1 / 256, -128))), net.samples())
    assert Parsed(content).names[-2:] == ["SOFTMAX", "QUANTIZE"] and not plan.warnings


def test_a_sum_over_an_open_axis_is_float_or_refused():
    net = Net()
    model = net.build(net.op("SUM", net.input(1, -1, 4), [1], keepDims=False))
    samples = [[np.ones((1, length, 4), np.float32)] for length in (2, 9)]
    assert Parsed(built(model, samples)[0]).reading("float32") == ["SUM"]
    with pytest.raises(quantizer.ModelError, match="fixed number of terms"):
        built(model, samples, fallback="none")


@pytest.mark.parametrize(("sizes", "floats"), [((33, 513), ["RESIZE_BILINEAR"]), ((7, 224), [])])
def test_a_resize_never_reads_past_its_image(sizes, floats):
    net = Net()
    model = net.build(
        net.op("RESIZE_BILINEAR", net.input(1, 2, sizes[0], 1), [2, sizes[1]], alignCorners=False)
    )
    content, _ = built(model, net.samples())
    assert Parsed(content).reading("float32") == floats
    assert worst_sqnr(model, content, net.samples(), EVERY_KERNEL) > 30


def test_an_int16_mean_never_overflows():
    net = Net()
    model = net.build(net.op("MEAN", net.input(1, 300, 300, 1), [1, 2], keepDims=False))
    samples = [[np.ones((1, 300, 300, 1), np.float32)]]
    assert worst_sqnr(model, built(model, samples, scheme="int16x8")[0], samples, EVERY_KERNEL) > 40


@pytest.mark.parametrize(
    ("op", "length", "dtype", "operands", "q", "words"),
    [
        ("SOFTMAX", 511, "int8", (), (1 / 256, -128), None),
        ("SOFTMAX", 512, "int8", (), (1 / 256, -128), "abort on a flat row"),
        ("SOFTMAX", -1, "uint8", (), (1 / 256, 0), "abort on a flat row"),
        ("SOFTMAX", 32000, "int16", (), (1 / 32768, 0), "unlikely classes"),
        ("LOG_SOFTMAX", 4095, "int8", (), (1 / 16, 127), None),
        ("LOG_SOFTMAX", 4096, "int8", (), (1 / 16, 127), "overflow"),
        ("SUM", 8, "int8", ([1],), (1, 0), "noise"),
        ("MEAN", 70000, "int16", ([1],), (1, 0), "overflows"),
        ("ELU", 8, "int8", (), (1, 0), "no integer ELU"),
    ],
)
def test_the_verifier_names_these_faults_in_other_files(op, length, dtype, operands, q, words):
    net = Net()
    x = net.input(1, length, dtype=dtype, q=(0.1, 0))
    content = net.build(net.op(op, x, *operands, shape=(1,) if operands else (1, length), q=q))
    assert [words in violation.message for violation in verify(read_model(content))] == [True] * bool(words)
