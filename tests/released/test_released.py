"""What users of a release wrote and stored keeps working. The folders beside this file never change."""

import shutil
from pathlib import Path

import pytest

import quantizer
from tests.support.judges import ROOT, Parsed

RELEASE = Path(__file__).parent / "eeb8c0a"
EXAMPLES = (RELEASE / "examples.txt").read_text().split("# ---\n")  # Those of its manual.


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_a_python_example_runs(code, tmp_path, monkeypatch):
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    if f"```python\n{code}```" in manual:
        pytest.skip("it is still in the manual, and runs there")
    shutil.copytree(ROOT / "calibration", tmp_path / "calibration")
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def test_statistics_give_what_their_samples_give():
    model = RELEASE / "model.tflite"
    result = quantizer.quantize(model, stats=RELEASE / "model.stats", effort="fast")
    fresh = quantizer.quantize(model, ROOT / "calibration" / "data", std=255, effort="fast")
    ours, theirs = (
        [each.output.params for each in Parsed(r.to_bytes()).operators[:-1]] for r in (result, fresh)
    )
    assert [scale for scale, _ in ours] == pytest.approx([scale for scale, _ in theirs], rel=1e-4)
    assert result.report.samples == 80 and result.report.is_conclusive


def test_a_recipe_sets_what_it_says():
    result = quantizer.quantize(
        RELEASE / "model.tflite", stats=RELEASE / "model.stats", recipe=RELEASE / "recipe.toml", effort="fast"
    )
    parsed = Parsed(result.to_bytes())
    assert {len(each.inputs[1].scales) for each in parsed.all("CONV_2D")} == {1}
    assert parsed.one("FULLY_CONNECTED").inputs[0].type == "int16"
    assert parsed.operators[0].output.params == (pytest.approx(0.003921569), -128)


def test_a_profile_keeps_its_rules():
    result = quantizer.quantize(
        RELEASE / "model.tflite",
        stats=RELEASE / "model.stats",
        target=RELEASE / "profile.toml",
        effort="fast",
    )
    (left,) = (each for each in result.report.warnings if each.startswith("left to the CPU"))
    assert "SOFTMAX" in left and Parsed(result.to_bytes()).inputs[0].type == "int8"
