import numpy as np
import pytest

import quantizer
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.simulate import simulate
from quantizer._runtime.accelerator.driver import Compilation, Execution
from quantizer._runtime.accelerator.results import DriverError, ResultCode
from quantizer._targets import BUILT_IN, load_target
from tests.support.judges import REFERENCE, LiteRT
from tests.support.net import RELU, Net
from tests.support.planning import best_result
from tests.support.single import Single


def results(runtime, inputs):
    return [value.tolist() for each in inputs for value in runtime.run(each).values()]


def codes(content, count=3):
    details, rng = LiteRT(content).interpreter.get_input_details(), np.random.default_rng(0)
    return [
        [rng.integers(-100, 200, each["shape"]).astype(each["dtype"]) for each in details]
        for _ in range(count)
    ]


def chain(pattern):
    """ "a" is an operator that every accelerator takes, and "c" one that none does."""
    single = Single()
    x = single.x(1, 4, 4, 8)
    for kind in pattern:
        x = (
            single.op("RELU", x, shape=x.shape)
            if kind == "a"
            else single.op("REVERSE_V2", x, [1], shape=x.shape)
        )
    return single.build(x)


def where(content, target):
    return "".join(each.placement[0] for each in simulate(ModelFile(content), target).operators)


@pytest.fixture(scope="module")
def mixed():
    net = Net()
    stem = net.conv(net.input(1, 8, 8, 3), 4, fusedActivationFunction=RELU)
    detour = net.conv(net.op("GATHER_ND", stem, [[0]]), 4, 1)
    pooled = net.pool("AVERAGE_POOL_2D", net.op("ADD", net.conv(stem, 4), detour))
    head = net.dense(net.op("RESHAPE", pooled, [1, 64]), 40, keepNumDims=False)
    return net.build(net.op("LOGISTIC", head)), net.samples(8)


@pytest.mark.parametrize("name", BUILT_IN[1:])
def test_a_partitioned_run_equals_the_cpu_run(name, mixed):
    target = load_target(name)
    content = best_result(*mixed, target=name, effort="fast").to_bytes()
    simulated = quantizer.Runtime(content, device=name)
    (port,) = simulated._entries[0].inputs
    inputs = [[port.tensor.params.quantize(x)] for (x,) in mixed[1]]

    on_cpu = quantizer.Runtime(content, device="reference", rounding=target.rounding)
    assert results(simulated, inputs) == results(on_cpu, inputs)
    backends = {each.output: each.backend for each in simulated.placements}
    planned = {each.output: each.placement for each in simulate(ModelFile(content), name).operators}
    assert {
        name: "accelerator" if where == "accelerator" else "cpu" for name, where in backends.items()
    } == planned
    assert set(planned.values()) == ({"accelerator", "cpu"} if target.is_accelerator else {"cpu"})


def test_the_driver_follows_the_targets_rounding_unless_told_otherwise():
    single, rng = Single(), np.random.default_rng(0)
    weights = single.net.const(rng.integers(-9, 9, (500, 8)), "int8", q=(0.01,))
    content = single.build(
        single.op("FULLY_CONNECTED", single.x(1, 8), weights, None, shape=(1, 500), q=(0.003,))
    )
    inputs = codes(content)
    own, told = (quantizer.Runtime(content, "ethos-u55", rounding=each) for each in (None, "reference"))
    assert results(told, inputs) == [LiteRT(content, REFERENCE).raw(each)[0].tolist() for each in inputs]
    assert results(own, inputs) == results(quantizer.Runtime(content, rounding="micro"), inputs)
    assert results(own, inputs) != results(told, inputs)


def test_a_circle_file_keeps_its_own_rounding_in_the_driver():
    net = Net()
    model = net.build(net.dense(net.input(1, 8), 2000, keepNumDims=False))
    content = best_result(model, net.samples(4), target="circle", effort="fast").to_bytes()
    inputs = [[x] for x in np.random.default_rng(0).integers(0, 256, (8, 1, 8), np.uint8)]
    simulated = quantizer.Runtime(content, "nnapi-29")
    assert [each.backend for each in simulated.placements] == ["accelerator"]
    assert results(simulated, inputs) == results(quantizer.Runtime(content), inputs)


def test_partition_limits():
    content = chain("aacacaaacaac")
    assert where(content, "ethos-u55") == "aacacaaacaac"
    assert where(content, "nnapi-30") == "aacccaaacaac"
    assert where(content, "edgetpu") == "aacccccccccc"
    assert (
        "only the largest 3 partitions of 4" in simulate(ModelFile(content), "nnapi-30").operators[3].reason
    )


def test_parallel_branches_share_partitions_and_form_no_cycle():
    single = Single()
    x, ends = single.x(1, 4, 4, 8), []
    for _ in range(5):
        before = single.op("RELU", x, shape=x.shape)
        ends.append(
            single.op("ADD", before, single.op("REVERSE_V2", before, [1], shape=x.shape), shape=x.shape)
        )
    content = single.build(ends)
    simulation = simulate(ModelFile(content), "nnapi-30")
    assert [each.partition for each in simulation.operators] == [0, None, 1] * 5
    assert [(each.bytes_in, each.bytes_out) for each in simulation.partitions] == [(128, 640), (1280, 640)]
    (inputs,) = codes(content, 1)
    expected = [value.tolist() for value in LiteRT(content).raw(inputs)]
    assert results(quantizer.Runtime(content, "nnapi-30"), [inputs]) == expected


def test_a_size_that_depends_on_values_keeps_the_whole_graph_from_nnapi():
    net = Net()
    content = net.build(
        net.op("RESHAPE", net.op("RELU", net.input(2, 3)), net.input(2, dtype="int32"), shape=(-1, -1))
    )
    assert {each.rule for each in simulate(ModelFile(content), "nnapi-30").operators} == {
        "partitions.dynamic_graphs"
    }


def test_reordering_keeps_reads_and_writes_of_a_variable_in_turn():
    net = Net()
    x = net.input(4)
    handle = net.op("VAR_HANDLE", shape=(), dtype="resource", sharedName="state")
    net.op("ASSIGN_VARIABLE", handle, net.op("RELU", x), count=0)
    content = net.build(net.op("ADD", net.op("READ_VARIABLE", handle, shape=(4,), dtype="float32"), x))
    runtime = quantizer.Runtime(content, "nnapi-30")
    assert results(runtime, [[np.float32([-1, 2, 3, 4])]]) == [[-1, 4, 6, 8]]
    assert [each.backend for each in runtime.placements].count("accelerator") == 2


@pytest.mark.parametrize(
    ("stage", "code"), [("compilation", ResultCode.OUT_OF_MEMORY), ("execution", ResultCode.DEAD_OBJECT)]
)
def test_a_driver_failure_falls_back_and_is_reported(stage, code, monkeypatch):
    def fail(self):
        raise DriverError(code, f"the driver's {stage} failed")

    monkeypatch.setattr(
        *{"compilation": (Compilation, "finish"), "execution": (Execution, "compute")}[stage], fail
    )
    content = chain("aaca")
    inputs, runtime = codes(content), quantizer.Runtime(content, "nnapi-30")
    assert ("accelerator" in [each.backend for each in runtime.placements]) == (stage == "execution")

    assert results(runtime, inputs) == [LiteRT(content).raw(each)[0].tolist() for each in inputs]
    reports = [(each.backend, each.reason) for each in runtime.placements if each.operator == "RELU"]
    assert reports == [("generated", f"it fell back after {code.name}: the driver's {stage} failed")] * 3


def test_strict_also_holds_within_the_driver():
    net = Net()
    content = net.build(net.op("LOCAL_RESPONSE_NORMALIZATION", net.input(1, 2, 2, 4), radius=1, bias=1.0))
    with pytest.raises(quantizer.ModelError, match="strict mode hands no operator to LiteRT"):
        quantizer.Runtime(content, "nnapi-27", strict=True)


@pytest.mark.parametrize("name", ["gpu", "LiteRT"])
def test_an_unknown_device_is_refused_with_the_known_ones(name):
    with pytest.raises(quantizer.OptionError, match=f"cpu, reference, litert, micro, nnapi-27.*not '{name}'"):
        quantizer.Runtime(chain("a"), name)


def test_a_run_says_what_the_real_target_could_not_run():
    net = Net()
    content = net.build(net.op("SIN", net.op("GELU", net.input(4))))
    gelu, sine = (each.reason for each in quantizer.Runtime(content, "ethos-u55").placements)
    assert "the real target cannot run it" in gelu
    assert sine == "ethos-u55 has no SIN"
