import json
import runpy

import jsonschema
import pytest
from pydantic import TypeAdapter

import quantizer
from tests.support.judges import ROOT


def test_the_schemas_match_the_code():
    for name, text in runpy.run_path(str(ROOT / "schema" / "generate.py"))["schemas"]().items():
        assert (ROOT / "schema" / name).read_text() == text, "run: python schema/generate.py"


@pytest.mark.parametrize("kind", [quantizer.Report, quantizer.Comparison])
def test_what_an_earlier_version_printed_still_fits(kind):
    name = kind.__name__.lower()
    stored = json.loads((ROOT / "tests/reporting/version1" / f"{name}.json").read_text())
    jsonschema.validate(stored, json.loads((ROOT / "schema" / f"{name}.schema.json").read_text()))
    opened = TypeAdapter(kind).validate_python(stored)
    assert "dB" in str(opened) and (kind is quantizer.Report or "Worst samples" in opened.to_html())
