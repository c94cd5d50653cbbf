import contextlib

import numpy as np
import pytest

import quantizer
from tests.support.net import Net, pack, unpack
from tests.support.programs import loop


@pytest.fixture(scope="module")
def content():
    net = Net()
    return net.build(
        loop(net, net.dense(net.input(1, 4), 4), lambda body, h: body.op("TANH", h), 2), signature="s"
    )


def set_field(pick, field, value):
    return lambda model: setattr(pick(model), field, value)


def operator(index):
    return lambda model: model.subgraphs[0].operators[index]


def tensor(index):
    return lambda model: model.subgraphs[0].tensors[index]


DAMAGE = {
    "schema version 2": set_field(lambda model: model, "version", 2),
    "refers to tensor 99": set_field(operator(0), "inputs", [99, 1, 2]),
    "refers to operator code": set_field(operator(0), "opcodeIndex", 99),
    "refers to buffer": set_field(tensor(1), "buffer", 99),
    "needs 400 bytes": set_field(tensor(1), "shape", [10, 10]),
    "impossible shape": set_field(tensor(0), "shape", [-4]),
    "has type 99": set_field(tensor(0), "type", 99),
    "before it is computed": set_field(operator(0), "inputs", [3, 1, 2]),
    "in a cycle": set_field(lambda model: operator(1)(model).builtinOptions, "bodySubgraphIndex", 0),
    "does not exist": set_field(lambda model: operator(1)(model).builtinOptions, "bodySubgraphIndex", 9),
    "not an input or output": set_field(lambda model: model.signatureDefs[0].inputs[0], "tensorIndex", 1),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_the_cause_is_named(content, cause):
    model = unpack(content)
    DAMAGE[cause](model)
    with pytest.raises(quantizer.ModelError, match=cause):
        quantizer.load(pack(model))


def test_empty_foreign_and_truncated_files(content):
    for damaged, cause in (
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n", "not a TFLite"),
        (content[:200], "truncated"),
    ):
        with pytest.raises(quantizer.ModelError, match=cause):
            quantizer.load(damaged)


def test_random_damage_raises_nothing_but_our_own_error(content):
    rng, loaded = np.random.default_rng(0), 0
    for _ in range(400):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(8, len(content), 2)] = rng.integers(256, size=2)
        with contextlib.suppress(quantizer.ModelError):
            loaded += bool(quantizer.load(damaged.tobytes()).to_bytes())
    assert 0 < loaded < 400
