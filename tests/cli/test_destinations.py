"""What is written where: never over an input, and in the model's own format unless told otherwise."""

import shutil

import pytest

import quantizer
from quantizer._cli import main
from tests.support.judges import ROOT

INPUTS = ("prepare.py", "mine.toml", "base.toml", "data/labels.csv", "data/0/0000.png", "data/9/0073.png")
READING = "--preprocess prepare.py:scale --samples 12"
COMMANDS = (
    f"model.tflite --calib data {READING} --target mine.toml --effort fast -o",
    f"model.tflite --calib data {READING} --target mine.toml --effort fast --report",
    f"model.tflite --calib data {READING} --target mine.toml --effort fast --save-recipe",
    f"calibrate model.tflite --calib data {READING} --target mine.toml -o",
    f"run model.tflite --data data {READING} --device mine.toml -o",
    f"compare model.tflite model.tflite --data data {READING} --device mine.toml --report",
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "calibration", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("eval"))
    (tmp_path / "prepare.py").write_text("def scale(x):\n    return x / 255\n")
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\n')
    (tmp_path / "base.toml").write_text('extends = "litert"\n')
    rows = (f"{path.name},{path.parent.name}\n" for path in tmp_path.glob("data/*/*.png"))
    (tmp_path / "data/labels.csv").write_text("".join(rows))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def status_of(command):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    return stop.value.code


@pytest.mark.parametrize("command", COMMANDS)
def test_no_output_replaces_an_input(command, folder, capfd):
    for name in INPUTS:
        before = (folder / name).read_bytes()
        assert status_of(f"{command} {name}") == 1
        assert "would replace the input" in capfd.readouterr().err
        assert (folder / name).read_bytes() == before


def test_saving_in_python_spares_the_script_and_the_profiles():
    options = {"preprocess": "prepare.py:scale", "target": "mine.toml", "samples": 12}
    result = quantizer.quantize("model.tflite", "data", effort="fast", **options)
    for each in (result, quantizer.calibrate("model.tflite", "data", **options)):
        for name in INPUTS:
            with pytest.raises(quantizer.QuantizerError, match="would replace the input"):
                each.save(name)


@pytest.mark.parametrize(
    ("flags", "name", "identifier"),
    [
        ("", "model.uint8.circle", b"CIR0"),
        ("-o small.bin", "small.bin", b"CIR0"),
        ("-o small.tflite", "small.tflite", b"TFL3"),
        ("--target micro", "model.int8.tflite", b"TFL3"),
    ],
)
def test_a_circle_model_stays_circle_unless_told_otherwise(flags, name, identifier, folder):
    quantizer.load("model.tflite").save("model.circle")
    assert status_of(f"model.circle --calib data --effort fast {flags}") == 0
    assert (folder / name).read_bytes()[4:8] == identifier


def test_a_circle_model_stays_circle_in_python():
    quantizer.load("model.tflite").save("model.circle")
    assert quantizer.quantize("model.circle", "data", effort="fast").to_bytes()[4:8] == b"CIR0"
    with pytest.raises(quantizer.QuantizerError, match="give --target litert"):
        quantizer.quantize("model.circle", scheme="w8")
