"""A bundle's main model is replaced, and its other parts stay as they are."""

import io
import json
import zipfile
from contextlib import suppress
from pathlib import Path

import litert_lm_builder as lm
import pytest
from click.testing import CliRunner

import quantizer
from quantizer._cli.quantize import command
from quantizer._graph import storage
from tests.support.language import CACHE, cached_model, in_words, language_model, text, tokenizer_json

BOOK = [in_words(text(5, CACHE))]


@pytest.fixture(autouse=True)
def parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("main.tflite").write_bytes(cached_model())
    Path("other.tflite").write_bytes(language_model())
    Path("tokenizer.json").write_text(tokenizer_json())
    Path("settings.pbtext").write_text("max_num_tokens: 20")


def litertlm():
    builder = lm.LitertLmFileBuilder()
    builder.add_system_metadata(lm.Metadata("authors", "somebody", lm.DType.STRING))
    builder.add_llm_metadata("settings.pbtext")
    builder.add_tflite_model("other.tflite", lm.TfLiteModelType.AUX)
    builder.add_tflite_model("main.tflite", lm.TfLiteModelType.PREFILL_DECODE, backend_constraint="cpu")
    builder.add_hf_tokenizer("tokenizer.json")
    with Path("model.litertlm").open("wb") as file:
        builder.build(file)
    return Path("model.litertlm")


def task(names=("METADATA", "TF_LITE_PREFILL_DECODE", "TOKENIZER_MODEL"), files=None):
    with Path("model.task").open("wb") as file:
        file.write(bytes(2))
        with zipfile.ZipFile(file, "w") as archive:
            for name, path in zip(
                names, files or ("settings.pbtext", "main.tflite", "tokenizer.json"), strict=True
            ):
                archive.write(path, name)
    return Path("model.task")


def unpacked(path):
    if path.suffix == ".task":
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    lm.peek_litertlm_file(str(path), folder := f"{path}.parts", io.StringIO())
    return {each.name: each.read_bytes() for each in Path(folder).iterdir()}


@pytest.mark.parametrize("budget", [2**28, 100], ids=["in memory", "mapped"])
@pytest.mark.parametrize("bundle", [litertlm, task])
def test_only_the_main_model_changes(bundle, budget, monkeypatch):
    monkeypatch.setattr(storage, "MEMORY_BUDGET", budget)
    path, options = bundle(), {"scheme": "w8", "effort": "fast"}
    alone = quantizer.quantize("main.tflite", BOOK, tokenizer="tokenizer.json", **options).to_bytes()
    result = quantizer.quantize(path, BOOK, **options)
    result.save(small := path.with_stem("small"))
    result.save("small.tflite")
    assert (Path("small.tflite").read_bytes(), result.to_bytes()) == (alone, small.read_bytes())
    assert small.read_bytes().index(alone) % 64 == 0
    assert result.report.warning_codes == ["few-samples"] + ["bundle-models-left"] * (bundle is litertlm)

    before, after = unpacked(path), unpacked(small)
    old, new = (each.pop("model.toml", b"").splitlines() for each in (before, after))
    assert [b"uuid" in line for line, was in zip(new, old, strict=True) if line != was] == [True] * bool(old)
    assert after == {
        name: alone if "prefill_decode" in name.lower() else part for name, part in before.items()
    }
    assert 0 < quantizer.compare(path, small, BOOK, layers=False).models[0].kl < 0.01


def test_the_command_writes_the_kind_of_file_that_it_read():
    Path("book.txt").write_text(BOOK[0])
    arguments = [str(litertlm()), "--calib", "book.txt", "--scheme", "w8", "--effort", "fast", "--json"]
    assert json.loads(CliRunner().invoke(command, arguments).stdout)["file"] == "model.w8.litertlm"
    assert "from a .task input" in str(CliRunner().invoke(command, [*arguments, "-o", "a.task"]).exception)


def test_a_task_needs_one_main_model():
    quantizer.load(task(["detector.tflite", "labels"], ["other.tflite", "settings.pbtext"]))
    with pytest.raises(quantizer.ModelError, match=r"several models \(a, b\)"):
        quantizer.load(task("ab", ["main.tflite", "other.tflite"]))


@pytest.mark.parametrize("bundle", [litertlm, task])
def test_a_damaged_bundle_gets_a_message(bundle):
    content = bundle().read_bytes()
    for size in (8, 20, 40, 200, len(content) // 2, len(content) - 1):
        with pytest.raises(quantizer.ModelError):
            quantizer.load(content[:size])
    for at in (*range(8, 700, 5), *range(len(content) - 200, len(content), 3)):
        with suppress(quantizer.ModelError):  # No other error may come of it.
            quantizer.load(content[:at] + b"\xff" + content[at + 1 :])
