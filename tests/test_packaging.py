"""The built wheel, away from the checkout."""

import subprocess
import sys
import zipfile
from email import message_from_bytes

from tests.support.judges import ROOT

# Stands in for the installed command, and fails if anything loads TensorFlow or the checkout.
COMMAND = """
import os, sys
sys.path.insert(0, os.path.abspath("site"))
sys.modules["tensorflow"] = None
from importlib.metadata import Distribution
import quantizer
assert quantizer.__file__.startswith(sys.path[0]), quantizer.__file__
(script,) = Distribution.at(sys.argv.pop(1)).entry_points
script.load()()
"""


def test_the_wheel_holds_one_package_and_works_without_tensorflow(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    package, info = sorted((tmp_path / "site").iterdir())
    assert package.name == "quantizer" and (package / "py.typed").exists()
    requirements = message_from_bytes((info / "METADATA").read_bytes()).get_all("Requires-Dist")
    assert all("extra ==" in requirement for requirement in requirements if "tensorflow" in requirement)

    example = ROOT / "calibration"
    arguments = ["--calib", example / "data", example / "model.tflite", "-o", "out.tflite"]
    subprocess.run([sys.executable, "-c", COMMAND, info, *arguments], check=True, cwd=tmp_path)
    assert (tmp_path / "out.tflite").read_bytes()[4:8] == b"TFL3"
