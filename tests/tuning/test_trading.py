"""Accuracy is bought with time and memory only where the target's prices say that it pays."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import quantizer
from quantizer._cli.quantize import command
from quantizer._targets import load_target
from quantizer._tuning.prices import FREE
from quantizer._tuning.scorer import Score
from quantizer._tuning.trading import _loss
from tests.support.judges import LiteRT, Parsed, sqnr, worst_sqnr
from tests.support.layers import Micro
from tests.support.net import RELU, Net
from tests.support.tuning import unevenness

MICRO_FOR_FREE = replace(load_target("micro"), prices=FREE)


def dense_net(gains=1.0):
    net = Net()
    weights = net.rng.normal(0, 0.2, (256, 24)) * np.reshape(gains, (-1, 1))
    x = net.op("FULLY_CONNECTED", net.input(1, 24), weights, np.zeros(256), fusedActivationFunction=RELU)
    readout = net.rng.normal(0, 0.1, (64, 256))
    return net, net.build(net.op("FULLY_CONNECTED", x, readout, np.zeros(64)))


def scales_in(result):
    return [len(each.inputs[1].scales) for each in Parsed(result.to_bytes()).all("FULLY_CONNECTED")]


def loads(result, arena):
    try:
        pytest.importorskip("tflite_micro").runtime.Interpreter.from_bytes(
            result.to_bytes(), arena_size=arena
        )
    except RuntimeError:
        return False
    return True


def test_a_microcontroller_gives_up_scales_that_buy_little():
    net, model = dense_net()
    thrifty, lavish = (
        quantizer.quantize(model, net.samples(60), target=t) for t in ("micro", MICRO_FOR_FREE)
    )
    assert (scales_in(thrifty), scales_in(lavish)) == ([1, 1], [256, 64])
    arena = thrifty.report.estimates.ram_bytes
    assert loads(thrifty, arena) and not loads(lavish, arena)
    assert worst_sqnr(model, thrifty.to_bytes(), net.samples(20, seed=7)) > 28
    assert "per-tensor scales for dense layers" in str(thrifty.report)


def test_scales_that_matter_stay():
    net = Net()
    x = net.op("FULLY_CONNECTED", net.input(1, 256), net.rng.normal(size=(16, 256)), np.zeros(16))
    weights = net.rng.normal(size=(16, 16))
    weights[0] = -200 * np.abs(weights[0])  # A dead channel, whose huge weights would take every step.
    x = net.op("FULLY_CONNECTED", net.op("ABS", x), weights, np.zeros(16), fusedActivationFunction=RELU)
    assert scales_in(quantizer.quantize(net.build(x), net.samples(60), target="micro"))[1] == 16


def test_a_loss_that_one_sample_hides_counts():
    """All samples but one have twice the noise, and the mean is the same."""
    before, after = np.array([1.0] * 19 + [21]), np.full(20, 2.0)
    steady, lucky, worse = (
        Score(1e-3 * noise[:, None], np.zeros(20, bool)) for noise in (after, before, 4 * after)
    )
    assert _loss(steady, steady) == 0
    assert _loss(steady, worse) == pytest.approx(2e-3**0.5)
    assert _loss(lucky, steady) == pytest.approx(2e-3**0.5 / 4)  # The mean noise is 2, give or take 1.


@pytest.mark.parametrize("options", [{"granularity": "channel"}, {"effort": "fast"}])
def test_nothing_is_traded_against_the_users_word(options):
    net, model = dense_net()
    assert scales_in(quantizer.quantize(model, net.samples(60), target="micro", **options)) == [256, 64]


def test_a_goal_comes_before_any_price():
    net, model = dense_net(unevenness(256))
    samples = net.samples(60)
    thrifty = quantizer.quantize(model, samples, target="micro", min_sqnr=1)
    result = quantizer.quantize(model, samples, target="micro", min_sqnr=thrifty.report.goal.reached + 0.3)
    assert scales_in(thrifty) == [1, 1] != scales_in(result)
    assert result.report.goal.is_met and not result.report.fallbacks


def test_an_unrolled_loop_does_not_outgrow_its_float_file():
    net = Net()
    x, weights = net.input(1, 48), net.random(48, 48, scale=0.15)
    for _ in range(12):
        x = net.op("TANH", net.op("FULLY_CONNECTED", x, weights, None))
    model = net.build(x)
    assert len(quantizer.quantize(model, net.samples(60)).to_bytes()) < len(model)


def test_the_largest_layer_gets_int4_to_fit_the_flash():
    net, model = dense_net()
    result = quantizer.quantize(model, net.samples(60), target="micro", max_flash="20kB")
    content, (limit,) = result.to_bytes(), result.report.limits
    assert limit.is_met and limit.reached == len(content) <= 20_000
    assert [each.inputs[1].type for each in Parsed(content).all("FULLY_CONNECTED")] == ["int8", "int4"]
    judge, (sample,) = LiteRT(content), net.samples(1, seed=7)
    codes = [judge.encoded(0, sample[0])]
    assert np.abs(Micro(content).raw(codes)[0].astype(int) - judge.raw(codes)[0]).max() <= 2
    assert sqnr(LiteRT(model).real(sample)[0], judge.real(sample)[0]) > 14


def test_a_profiles_capacity_is_a_limit(tmp_path):
    net, model = dense_net()
    prices = "[prices]\ntime = 0\nram = 0\nflash = 0\n"
    (tmp_path / "board.toml").write_text(f'extends = "micro"\n{prices}[memory]\ncapacity = 3000\n')
    result = quantizer.quantize(model, net.samples(60), target=tmp_path / "board.toml")
    assert [(each.kind, each.is_met) for each in result.report.limits] == [("ram", True)]
    assert loads(result, 3000)


def test_a_missed_limit_names_the_recipe():
    net, model = dense_net()
    recipe = {"rule": [{"operator": "FULLY_CONNECTED", "type": "float32"}]}
    report = quantizer.quantize(model, net.samples(), recipe=recipe, max_flash=20_000).report
    assert "recipe" in report.warnings[report.warning_codes.index("over-budget")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-ram", "500"], "cannot be made smaller"),
        (["--max-flash", "20kB", "--min-sqnr", "28"], "would lose too much"),
        (["--max-flash", "20kB", "--effort", "fast"], "only the default effort"),
    ],
)
def test_a_missed_limit_is_status_3(flags, cause, tmp_path):
    net, model = dense_net()
    (tmp_path / "model.tflite").write_bytes(model)
    np.save(tmp_path / "calib.npy", np.concatenate([x for (x,) in net.samples(60)]))
    files = [str(tmp_path / "model.tflite"), "--calib", str(tmp_path / "calib.npy")]
    done = CliRunner().invoke(command, [*files, "--target", "micro", "--json", *flags])
    report = json.loads(done.stdout)
    assert done.exit_code == 3 and not report["limits"][0]["is_met"] and not report["fallbacks"]
    assert cause in report["warnings"][report["warning_codes"].index("over-budget")]


def test_the_summary_names_the_layers_that_have_no_fast_kernel():
    net = Net()
    model = net.build(net.conv(net.input(1, 16, 16, 32), 32))
    slow, fast = (quantizer.quantize(model, scheme=scheme).report for scheme in ("w4", "w8"))
    assert "no fast kernel for 1 CONV_2D" in str(slow) and "no fast kernel" not in str(fast)
    assert slow.estimates.milliseconds > 2 * fast.estimates.milliseconds
    assert fast.estimates.milliseconds == pytest.approx(fast.estimates.float_milliseconds)


def test_open_sizes_meet_no_limit_on_ram_and_the_estimates_name_their_shape():
    net = Net()
    model = net.build(net.dense(net.input(1, -1, 8, name="frames"), 4))
    assert "These are for frames [1, 1, 8]" in str(quantizer.quantize(model, scheme="w8").report)
    with pytest.raises(quantizer.OptionError, match="'frames' can have any"):
        quantizer.quantize(model, scheme="w8", max_ram="1MB")
