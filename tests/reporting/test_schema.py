import runpy

from tests.support.judges import ROOT


def test_the_schemas_match_the_code():
    for name, text in runpy.run_path(str(ROOT / "schema" / "generate.py"))["schemas"]().items():
        assert (ROOT / "schema" / name).read_text() == text, "run: python schema/generate.py"
