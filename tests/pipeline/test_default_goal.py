"""Without a goal of the user's, a file does its job or the run says why not, and what would help."""

import json
import re

import numpy as np
import pytest

import quantizer
from quantizer._cli import main
from tests.support.judges import XNNPACK, Parsed, outputs_of, sqnr, worst_sqnr
from tests.support.net import RELU, Net
from tests.support.planning import best_result

UNITS = np.array([1e5, 300, 1, 0.05, 2e-3, 1])
OFFSETS = 20 * UNITS


def cancelling():
    """The sum holds its operand in a few of its steps."""
    net = Net()
    x = net.dense(net.input(1, 16), 16)
    return net, net.build(net.dense(net.op("SUB", net.op("ADD", x, 5000.0), 5000.0), 40, name="lost"))


def raw_readings():
    """The standardization of its input is folded into its first layer."""
    net = Net()
    weights = net.rng.normal(size=(16, 6)) / UNITS
    x = net.op("FULLY_CONNECTED", net.input(1, 6), weights, -weights @ OFFSETS, fusedActivationFunction=RELU)
    return net, net.build(net.dense(x, 4))


def readings(net, count, seed=1):
    return [[np.float32(x * UNITS + OFFSETS)] for (x,) in net.samples(count, seed)]


def remedy_in(error):
    """The flags of its message, as keywords."""
    flags = re.findall(r"--([a-z-]+) (\w+)", str(error.value).rpartition("Use ")[2])
    return {name.replace("-", "_"): value for name, value in flags}


def test_a_ruined_output_is_repaired_with_few_operators():
    net, model = cancelling()
    result = quantizer.quantize(model, net.samples(60))
    assert worst_sqnr(model, result.to_bytes(), net.samples(seed=4)) > 18
    assert {each.operator for each in result.report.fallbacks} == {"ADD", "SUB"}


@pytest.mark.parametrize(
    "limits", [{"effort": "fast"}, {"fallback": "none"}, {"effort": "fast", "fallback": "none"}]
)
def test_where_it_cannot_be_the_error_holds_the_file_and_names_the_flags(limits):
    net, model = cancelling()
    with pytest.raises(quantizer.AccuracyError, match=r"'lost' .* The cause") as error:
        quantizer.quantize(model, net.samples(60), **limits)
    assert worst_sqnr(model, error.value.result.to_bytes(), net.samples(seed=4)) < 5
    assert remedy_in(error).keys() == limits.keys()
    mended = quantizer.quantize(model, net.samples(60), **limits | remedy_in(error))
    assert worst_sqnr(model, mended.to_bytes(), net.samples(seed=4)) > 18


def test_the_command_writes_the_file_and_exits_with_3(tmp_path, capsys):
    net, model = cancelling()
    (tmp_path / "m.tflite").write_bytes(model)
    np.save(tmp_path / "x.npy", np.array(net.samples(40))[:, 0])
    with pytest.raises(SystemExit) as stop:
        main([str(tmp_path / "m.tflite"), "--calib", str(tmp_path / "x.npy"), "--effort", "fast", "--json"])
    out, err = capsys.readouterr()
    assert stop.value.code == 3 and json.loads(out)["problems"][0] in err and "--effort default" in err
    assert Parsed((tmp_path / "m.int8.tflite").read_bytes()).one("ADD").output.type == "int8"


def test_a_goal_of_the_users_replaces_it():
    net, model = cancelling()
    report = quantizer.quantize(model, net.samples(60), min_sqnr=-50).report
    assert report.goal.is_met and not report.problems and not report.fallbacks


def test_raw_columns_are_scaled_in_front_of_the_layer_and_an_integer_input_is_named():
    net, model = raw_readings()
    with pytest.raises(quantizer.AccuracyError, match="loses the columns 1, 2, 3, 4, 5") as error:
        quantizer.quantize(model, readings(net, 100), io_type="int8")
    assert remedy_in(error) == {"input_type": "float32"}
    content = quantizer.quantize(model, readings(net, 100), io_type="int8", **remedy_in(error)).to_bytes()
    assert Parsed(content).reading("float32") == ["SUB", "MUL"]
    assert worst_sqnr(model, content, readings(net, 50, seed=4)) > 28


@pytest.mark.parametrize("goal", [{}, {"min_sqnr": 25}])
@pytest.mark.parametrize(("offsets", "in_float"), [(0 * OFFSETS, ["MUL"]), (OFFSETS, ["MUL", "ADD"])])
def test_each_column_of_an_output_keeps_its_variation(offsets, in_float, goal):
    net = Net()
    weights = net.rng.normal(0, 0.25, (6, 16)) * UNITS[:, None]
    model = net.build(
        net.op("RESHAPE", net.op("FULLY_CONNECTED", net.input(1, 16), weights, offsets), [1, 1, 6])
    )
    content = quantizer.quantize(model, net.samples(100), **goal).to_bytes()
    wanted, got = (
        outputs_of(each, net.samples(seed=4))[0].reshape(-1, 6) - offsets for each in (model, content)
    )
    assert min(map(sqnr, wanted.T, got.T)) > 30 and Parsed(content).reading("float32") == in_float


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_too_few_samples_are_said_to_be_so(effort):
    net = Net()
    model = net.build(net.dense(net.input(1, 32), 40))
    with pytest.raises(quantizer.AccuracyError, match=r"4 different samples.*100 or more"):
        quantizer.quantize(model, net.samples(4) * 10, effort=effort)
    report = quantizer.quantize(model, net.samples(10), effort=effort).report
    assert not report.is_conclusive and "too few samples to tell" in str(report)


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_the_figure_comes_from_samples_that_set_no_range(effort):
    """Each sample is loud in an input of its own, which the others' ranges would clip."""
    net = Net()
    model = net.build(net.concat(*(net.op("NEG", net.dense(net.input(1, 64), 64)) for _ in range(15))))
    samples = [
        [x * (4 if at == loud else 1) for at, x in enumerate(row)] for loud, row in enumerate(net.samples(15))
    ]
    result = best_result(model, samples, effort=effort)
    assert result.report.is_conclusive
    assert result.report.outputs[0].sqnr_db < 15 < 25 < worst_sqnr(model, result.to_bytes(), samples)


@pytest.mark.parametrize("seed", range(3))
def test_rare_events_are_not_cut_off(seed):
    """Silence wakes only the first channels, and events the others."""
    net = Net(seed)
    is_quiet = np.arange(24) < 4
    weights = net.rng.normal(0, 0.1, (24, 64))
    x = net.op("FULLY_CONNECTED", net.input(1, 64), weights, is_quiet - 0.2, fusedActivationFunction=RELU)
    model = net.build(net.dense(x, 40))
    silence = [[x / 10] for (x,) in net.samples(600)]
    events = [[x * 4] for (x,) in net.samples(110, seed=2)]
    fast, default = (quantizer.quantize(model, silence + events[:10], effort=e) for e in ("fast", "default"))
    plain, tuned = (worst_sqnr(model, each.to_bytes(), events[10:]) for each in (fast, default))
    assert tuned > plain - 0.5 and "on the unusual samples" in str(default.report)


def test_without_data_int4_that_would_ruin_a_model_is_called_out():
    def with_outliers(size):
        """One large weight in each row, for an input that is always zero."""
        net = Net()
        x = net.op("MUL", net.input(1, 64), np.float32(np.arange(64) > 0))
        weights = net.rng.normal(size=(48, 64)) + size * (np.arange(64) == 0)
        return net, net.build(
            net.op("ABS", net.op("FULLY_CONNECTED", net.op("ABS", x), weights, np.zeros(48)))
        )

    assert quantizer.quantize(with_outliers(0)[1], scheme="w4").report.warning_codes == ["unchecked-int4"]
    net, model = with_outliers(40)
    with pytest.raises(quantizer.AccuracyError, match="--scheme w8") as error:
        quantizer.quantize(model, scheme="w4")
    assert worst_sqnr(model, error.value.result.to_bytes(), net.samples(), (XNNPACK,)) < 6
    assert (
        worst_sqnr(model, quantizer.quantize(model, scheme="w8").to_bytes(), net.samples(), (XNNPACK,)) > 18
    )


def test_one_wild_sample_does_not_excuse_the_loss_on_all_others():
    net = Net()
    model = net.build(
        net.op("FULLY_CONNECTED", net.input(1, 8), net.random(4, 8, scale=0.3), np.full(4, 5.0))
    )
    samples = net.samples(100)
    samples[0][0][0, 2] = -999
    content = quantizer.quantize(model, samples).to_bytes()
    wanted, got = (outputs_of(each, net.samples(seed=4))[0] - 5 for each in (model, content))
    assert sqnr(wanted, got) > 18


def test_each_signature_needs_its_own_samples():
    first = Net()
    second = first.body()
    second.returns(second.dense(second.input(1, 5, name="y"), 40), signature="second")
    model = first.build(first.dense(first.input(1, 8, name="x"), 40), signature="first")
    items = [("first", {"x_key": x}) for (x,) in first.samples(60)] + [
        ("second", {"y_key": second.samples(1)[0][0]})
    ]
    with pytest.raises(quantizer.AccuracyError, match="1 different sample of signature 'second'"):
        quantizer.quantize(model, items)
