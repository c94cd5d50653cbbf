"""State that the caller hands on: finding the pairs, reading sequences, and feeding it back."""

import json
import runpy
from functools import partial

import numpy as np
import pytest
import soundfile
from PIL import Image

import quantizer
from tests.cli.test_destinations import status_of
from tests.support.judges import ROOT, LiteRT, sqnr
from tests.support.net import Net
from tests.support.planning import quantize_fast
from tests.support.streaming import MODELS, SIZE, keras_gru, lstm, rnn, slow_mean, streaming


def pairs_in(result):
    return {each.output: each.input for each in result.report.states}


def ran(model, data, folder, *flags):
    """The results of the float model in `quantize run`."""
    (folder / "model.tflite").write_bytes(model.content)
    arguments = [
        "run",
        folder / "model.tflite",
        "--data",
        data,
        "-o",
        folder / "out.npz",
        "--device",
        "litert",
    ]
    assert status_of(" ".join(map(str, [*arguments, *flags]))) == 0
    return np.load(folder / "out.npz")["y"]


@pytest.fixture(scope="module")
def small():
    return streaming([lstm], x_shape=(1, 5))


@pytest.mark.parametrize("name", MODELS)
def test_the_pairs_are_worked_out_and_the_state_can_be_copied(name):
    model = streaming(MODELS[name])
    result = quantize_fast(model.content, {"x": model.sequences(3, 16)}, target="micro")
    assert pairs_in(result) == model.pairs and "(worked out), fed back" in str(result.report)

    interpreter = LiteRT(result.to_bytes()).interpreter
    details = [*interpreter.get_input_details(), *interpreter.get_output_details()]
    encodings = {each["name"]: (each["dtype"], each["quantization"]) for each in details}
    assert all(encodings[output] == encodings[input] for output, input in model.pairs.items())
    unseen = model.sequences(1, 16, seed=5)
    assert sqnr(model.rollout(model.content, unseen), model.rollout(result.to_bytes(), unseen)) > 20


def test_an_unclear_case_is_refused_with_flags_that_settle_it():
    model = streaming([rnn])  # Without a name, either input may be the data.
    with pytest.raises(quantizer.DataError, match="probably with --state") as refusal:
        quantizer.quantize(model.content, model.sequences())
    flags = str(refusal.value).split(" --state ")[1:]
    assert pairs_in(quantize_fast(model.content, model.sequences(2, 10), state=flags)) == model.pairs


def test_the_flag_names_the_pairs(tmp_path):
    model = streaming([rnn])
    np.save(tmp_path / "data.npy", sequences := model.sequences(2, 5))
    ((output, input),) = model.pairs.items()
    got = ran(model, tmp_path / "data.npy", tmp_path, "--state", f"{output}={input}")
    np.testing.assert_allclose(got, model.rollout(model.content, sequences)[:, 0], atol=1e-5)


def test_a_forgotten_input_is_not_taken_for_state():
    net = Net()
    content = net.build(net.op("ADD", net.input(1, 4, name="a"), net.input(1, 4, name="b")))
    with pytest.raises(quantizer.DataError, match="no array is named after the input 'b'"):
        quantizer.quantize(content, {"a": np.ones((20, 4))})


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("y", "takes OUTPUT=INPUT"),
        ({"z": "x"}, "has no output 'z'"),
        ({"y": "z"}, "has no input 'z'"),
        ({"y": "x"}, r"'y' \(float32\[1, 16\]\) cannot feed 'x'"),
        (["y=t0_1", "y=t0_2"], "already feeds another input"),
    ],
)
def test_wrong_pairs_are_refused(small, state, message):
    with pytest.raises(quantizer.OptionError, match=message):
        quantizer.quantize(small.content, small.sequences(), state=state)


def test_none_turns_the_guessing_off(small):
    with pytest.raises(quantizer.DataError, match="name one array after each"):
        quantizer.quantize(small.content, small.sequences(), state="none")


@pytest.mark.parametrize("form", ["stack", "npy files", "csv files", "files of one step"])
def test_each_file_is_a_sequence_that_starts_at_zero(small, form, tmp_path):
    sequences = small.sequences(1 if form == "files of one step" else 3, 6)
    (data := tmp_path / "data").mkdir()
    parts = {"stack": [sequences], "files of one step": sequences[0]}.get(form, sequences)
    for at, part in enumerate(parts):
        if form == "csv files":
            np.savetxt(data / f"{at}.csv", part[:, 0], delimiter=",")
        else:
            np.save(data / f"{at}.npy", part)
    expected = small.rollout(small.content, sequences)[:, 0]
    np.testing.assert_allclose(ran(small, data, tmp_path), expected, atol=1e-5)


def test_the_images_of_a_folder_are_the_frames_of_one_video(tmp_path):
    def flat(net, x):
        return net.op("RESHAPE", x, [1, 48]), []

    model = streaming([flat, keras_gru], x_shape=(1, 4, 4, 3))
    (data := tmp_path / "data").mkdir()
    frames = np.random.default_rng(0).integers(256, size=(5, 1, 4, 4, 3), dtype=np.uint8)
    for at, frame in enumerate(frames):
        Image.fromarray(frame[0]).save(data / f"{at}.png")
    expected = model.rollout(model.content, [np.float32(frames / 255)])[:, 0]
    np.testing.assert_allclose(ran(model, data, tmp_path, "--std", 255), expected, atol=1e-5)


def test_data_that_holds_the_state_shows_pairs_that_the_graph_does_not():
    model = streaming([rnn, rnn])
    result = quantize_fast(model.content, model.with_state(model.sequences(2, 12)), io_type="int8")
    assert pairs_in(result) == model.pairs and "held by the data" in str(result.report)


def test_a_state_of_zeros_in_the_data_is_warned_of_and_the_flag_replaces_it(small):
    steps = [[x, np.zeros((1, SIZE)), np.zeros((1, SIZE))] for x in small.sequences(1)[0]]
    assert "state-always-zero" in quantize_fast(small.content, steps).report.warning_codes
    fed = quantize_fast(small.content, steps, state=small.pairs)
    assert "state-always-zero" not in fed.report.warning_codes
    assert fed.to_bytes() == quantize_fast(small.content, small.sequences(1)).to_bytes()


def test_saved_statistics_keep_the_sequences_and_their_pairs(tmp_path):
    model = streaming([rnn])
    options = {"calib": model.sequences(3, 50), "state": model.pairs}
    quantizer.calibrate(model.content, target="micro", **options).save(tmp_path / "saved")
    later = quantize_fast(model.content, stats=tmp_path / "saved", target="micro")
    assert pairs_in(later) == model.pairs
    assert later.to_bytes() == quantize_fast(model.content, target="micro", **options).to_bytes()


def test_compare_shows_the_drift_of_the_models_own_state():
    model = streaming([slow_mean])
    data = {"x": model.sequences(1, 200)}
    file = quantize_fast(model.content, data, target="micro", fallback="none").to_bytes()
    comparison = quantizer.compare(model.content, file, data, device="reference", layers=False, jobs=2)
    wanted, got = (model.rollout(each, data["x"]) for each in (model.content, file))

    ((output,), (curve,)) = comparison.models[0].outputs, comparison.models[0].over_time
    assert output.sqnr_db == pytest.approx(sqnr(wanted, got), abs=0.5)
    assert curve.sqnr_db[-1] == pytest.approx(
        sqnr(wanted[curve.steps[-1] :], got[curve.steps[-1] :]), abs=0.5
    )
    assert curve.sqnr_db[-1] < curve.sqnr_db[0] - 6
    assert "over time" in str(comparison) and "Error over time" in comparison.to_html()
    json.dumps(comparison.to_dict())


@pytest.mark.parametrize("gain", [0.7, 8])
def test_a_chaotic_float_model_is_judged_on_short_stretches(gain):
    model = streaming([partial(rnn, gain=gain)], x_shape=(1, 5))
    report = quantize_fast(model.content, model.sequences(1, 200) / 4, target="micro").report
    assert ("state-diverges" in report.warning_codes) == (gain > 1)
    assert report.outputs[0].sqnr_db > 15


def test_rows_that_hold_their_state_still_fill_a_fixed_batch():
    rows = np.random.default_rng(0).normal(size=(40, 3))
    net = Net()
    total = net.op("ADD", net.input(4, 3, name="x"), net.input(4, 3, name="state"), name="new_state")
    result = quantize_fast(net.build(total), {"x": rows, "state": rows[::-1]}, io_type="int8")
    assert result.report.samples == 40 and pairs_in(result) == {"new_state": "state"}
    with pytest.raises(quantizer.DataError, match="must fill the model's fixed batch"):
        quantizer.quantize(net.build(total), {"x": rows})


def test_compare_warns_of_a_state_with_two_encodings(small):
    steps = small.with_state(small.sequences(12, 2))
    file = quantize_fast(small.content, steps, io_type="int8", state="none").to_bytes()
    comparison = quantizer.compare(small.content, file, small.sequences(2, 4), layers=False, device="litert")
    assert "state-encodings-differ" in comparison.warning_codes


def test_the_label_of_a_sequence_counts_at_its_last_step(small):
    sequences = small.sequences(10, 4)
    labels = small.rollout(small.content, sequences).reshape(10, 4, -1)[:, -1].argmax(1)
    data = {"x": sequences, "labels": labels}
    comparison = quantizer.compare(small.content, small.content, data, layers=False, device="litert")
    assert comparison.float_model.top1 == 100


def test_the_example_goes_from_recordings_to_a_streaming_model(tmp_path, capsys):
    def quiet(net, x):
        return net.dense(net.op("RESHAPE", x, [1, 257]), SIZE, 0.3), []

    (tmp_path / "model.tflite").write_bytes(streaming([quiet, keras_gru], x_shape=(1, 1, 257)).content)
    (recordings := tmp_path / "recordings").mkdir()
    for at, noise in enumerate(np.random.default_rng(0).normal(0, 0.1, (2, 6000))):
        soundfile.write(recordings / f"{at}.wav", noise, 48000)
    main = runpy.run_path(str(ROOT / "examples" / "stream_audio.py"))["main"]
    main(tmp_path / "model.tflite", recordings, tmp_path / "int8.tflite")
    assert float(capsys.readouterr().out.split()[-2]) > 20


@pytest.mark.parametrize(("action", "flag"), [("run", "--data"), ("calibrate", "--calib")])
def test_the_pairs_are_printed_as_state(tmp_path, capsys, action, flag):
    model = streaming([lstm])
    (tmp_path / "model.tflite").write_bytes(model.content)
    np.savez(tmp_path / "steps.npz", x=model.sequences(1, 4)[0])
    assert not status_of(f"{action} {tmp_path}/model.tflite {flag} {tmp_path}/steps.npz")
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "fed back" in line)
    assert line.startswith("State ")
