import quantizer
from tests.support.judges import Parsed
from tests.support.net import RELU, Net
from tests.support.planning import quantize_fast

PREFIX = "functional_1/a_block_with_a_long_name/"


def model():
    net = Net()
    hidden = net.dense(net.input(1, 6, name=f"{PREFIX}input"), 8, name=f"{PREFIX}first/dense/BiasAdd")
    # GELU becomes other operators, so its result can only be found by its name.
    curve = net.op("GELU", hidden, name=f"{PREFIX}first/dense/Gelu")
    hidden = net.dense(curve, 8, name=f"{PREFIX}other/dense/BiasAdd", fusedActivationFunction=RELU)
    return net.build(net.dense(hidden, 4, name=f"{PREFIX}output")), net.samples()


def test_only_a_microcontrollers_inner_names_are_shortened():
    content, samples = model()
    for target, long in (("micro", 2), ("litert", 5)):
        names = [t.name for t in Parsed(quantize_fast(content, samples, target=target).to_bytes()).tensors]
        assert len(set(names)) == len(names)
        assert {f"{PREFIX}input", f"{PREFIX}output"} <= set(names)
        count = sum(len(name) > 19 for name in names)
        assert count == long if target == "micro" else count >= long


def test_compare_still_finds_the_float_layers():
    content, samples = model()
    result = quantize_fast(content, samples, target="micro").to_bytes()
    (compared,) = quantizer.compare(content, result, samples).to_dict()["models"]
    found = {layer["float_name"].removeprefix(PREFIX) for layer in compared["layers"]}
    assert found == {"input", "first/dense/BiasAdd", "first/dense/Gelu", "other/dense/BiasAdd", "output"}
