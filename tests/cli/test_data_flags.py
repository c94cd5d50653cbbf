"""Every action that reads data takes the flags that say how, and tells what it did."""

import numpy as np
import pytest
from PIL import Image

from tests.cli.test_destinations import status_of
from tests.data.test_audio import recorded
from tests.support.language import in_words, language_model, text, tokenizer_json
from tests.support.net import Net

VALUES = np.random.default_rng(0).random((12, 3))


def table(folder):
    rows = (f"{at},{a},{b},{at % 2}\n" for at, (a, b, _) in enumerate(VALUES))
    (folder / "d.csv").write_text("time,age,bmi,Died\n" + "".join(rows))


def image(folder):
    Image.fromarray(np.uint16(VALUES * 3000)).save(folder / "d.png")


KINDS = {
    "--columns time,age,bmi --label-column Died": ((1, 3), table, "time, age, bmi as inputs"),
    "--sample-rate 16000": ((1, 400), lambda folder: recorded(folder / "d.wav", 48000, 0.3), "48000 Hz"),
    "--white-level 4095 --std 255": ((1, 12, 3, 1), image, "0..4095"),
}
ACTIONS = {
    "model.tflite --effort fast --min-sqnr 5 --calib": True,
    "calibrate model.tflite --calib": True,
    "compare model.tflite model.tflite --no-layers --data": True,
    "run model.tflite --data": True,
    "inspect model.tflite --plan --data": False,
}


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("flags", KINDS)
def test_a_refusal_names_the_flag_that_settles_it(flags, action, tmp_path, monkeypatch, capfd):
    shape, write, remark = KINDS[flags]
    net = Net()
    (tmp_path / "model.tflite").write_bytes(net.build(net.op("TANH", net.input(*shape), shape=shape)))
    (tmp_path / "data").mkdir()
    write(tmp_path / "data")
    monkeypatch.chdir(tmp_path)

    assert status_of(f"{action} data") == 1
    assert flags.split()[0] in capfd.readouterr().err
    assert status_of(f"{action} data {flags}") == 0
    assert (remark in " ".join(capfd.readouterr().out.split())) == ACTIONS[action]


@pytest.mark.parametrize("action", ACTIONS)
def test_every_action_reads_text(action, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(language_model())
    (tmp_path / "book.txt").write_text(in_words(text(12)))
    (tmp_path / "tokenizer.json").write_text(tokenizer_json())

    assert status_of(f"{action} book.txt") == 1
    assert "--tokenizer" in capfd.readouterr().err
    assert status_of(f"{action} book.txt --tokenizer tokenizer.json") == 0
    assert ("windows of 12 tokens" in capfd.readouterr().out) == ACTIONS[action]
