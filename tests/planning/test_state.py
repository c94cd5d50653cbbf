"""A state has one encoding, and a stack of states is taken apart above 8 bits."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.support.judges import Parsed, decode, encode, sqnr
from tests.support.planning import quantize_fast
from tests.support.streaming import SIZE, buffered, cached_attention, streaming


def conversation(content, rows):
    """The calls of a prefill and eight decodes, with the cache's bytes handed on, and the real results."""
    interpreter, calls, results = Interpreter(model_content=content), [], []
    cache = None
    for key, place, x in [
        ("prefill", 0, rows[:4]),
        *(("decode", at, rows[at : at + 1]) for at in range(4, 12)),
    ]:
        runner = interpreter.get_signature_runner(key)
        sources, targets = runner.get_input_details(), runner.get_output_details()
        if cache is None:
            cache = encode(np.zeros((12, SIZE), np.float32), sources["cache_key"])
        inputs = {"x_key": encode(x, sources["x_key"]), "cache_key": cache, "place_key": np.int32([place, 0])}
        outputs = runner(**inputs)
        calls.append((key, inputs))
        cache = outputs["cache_out_key"]
        results += [decode(outputs["y_key"], targets["y_key"])] if key == "decode" else []
    return calls, np.stack(results)


@pytest.mark.parametrize(
    ("data", "io_type"),
    [
        ("with the cache", "int8"),
        ("shuffled", "uint8"),
        ("without the cache", "int8"),
        ("decode only", "int8"),
    ],
)
def test_a_cache_keeps_its_bytes_from_prefill_to_decode(data, io_type):
    content, rng = cached_attention(), np.random.default_rng(0)
    *seen, unseen = rng.normal(size=(7, 12, SIZE)).astype(np.float32)
    calls = [call for rows in seen for call in conversation(content, rows)[0]]
    if data == "shuffled":
        calls = [calls[at] for at in rng.permutation(len(calls))]
    elif data == "without the cache":
        calls = [(key, {name: inputs[name] for name in ("x_key", "place_key")}) for key, inputs in calls]
    elif data == "decode only":
        calls = [call for call in calls if call[0] == "decode"]

    file = quantize_fast(content, calls, io_type=io_type).to_bytes()
    runners = map(Interpreter(model_content=file).get_signature_runner, ("prefill", "decode"))
    ends = [
        end
        for each in runners
        for end in (each.get_input_details()["cache_key"], each.get_output_details()["cache_out_key"])
    ]
    assert {(end["dtype"], end["quantization"]) for end in ends} == {
        (np.dtype(io_type).type, ends[0]["quantization"])
    }
    assert sqnr(conversation(content, unseen)[1], conversation(file, unseen)[1]) > 22


def test_a_buffer_is_shifted_without_a_conversion():
    model = streaming([buffered(3)] * 2)
    assert not Parsed(quantize_fast(model.content, model.sequences(2), target="micro").to_bytes()).all(
        "QUANTIZE"
    )


@pytest.mark.parametrize(("target", "wide"), [("micro", "int16"), ("litert", "float32")])
def test_a_stack_of_a_loud_and_a_faint_state_keeps_the_faint_one(target, wide):
    def delays(net, x):
        both = net.input(2, 1, SIZE)
        faint, loud = net.op("UNPACK", both, count=2, num=2, axis=0)
        new = net.op("PACK", net.dense(x, SIZE), net.dense(x, SIZE, 200), valuesCount=2, axis=0)
        return net.op("ADD", net.dense(faint, SIZE), net.dense(loud, SIZE, 1 / 200)), [(both, new)]

    model = streaming([delays])
    result = quantize_fast(model.content, model.sequences(3), target=target, state=model.pairs)
    unseen = model.sequences(1, seed=5)
    assert [each.type for each in result.report.states] == [wide]
    assert sqnr(model.rollout(model.content, unseen), model.rollout(result.to_bytes(), unseen)) > 25
