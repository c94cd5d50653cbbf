"""Quantizes a transformer encoder with us and with ai-edge-quantizer, and scores the files in LiteRT.

    python -m venv peer && peer/bin/pip install ai-edge-quantizer
    python benchmarks/encoders.py ../shared peer MODEL [--only ROW ...]

MODEL is a folder from `../shared/tools/text.py embedder`, or the name of a model in the corpus.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from commands import measured, output_of, time_over_float

OURS = {"default": [], "int16": ["--fallback", "int16"], "dynamic": ["--scheme", "dynamic"]}
PEERS = ("dynamic_wi8_afp32", "static_wi8_ai8", "static_wi8_ai16")  # The last takes ten minutes to score.
PEER_PROGRAM = """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe
model, name, data, result = sys.argv[1:]
tool, ranges = quantizer.Quantizer(model, getattr(recipe, name)()), None
if tool.need_calibration:
    ((key, ends),) = Interpreter(model).get_signature_list().items()
    arrays = dict(np.load(data))
    columns = [arrays.get(each, arrays.get("x")) for each in ends["inputs"]]
    rows = [{each: value[None] for each, value in zip(ends["inputs"], row)} for row in zip(*columns)]
    ranges = tool.calibrate({key: rows}, num_threads=1)
tool.quantize(ranges).export_model(result)
"""


class Subject:
    def __init__(self, shared: Path, name: str, scratch: Path) -> None:
        if (folder := Path(name)).is_dir():
            self.model, self.data = folder / "model.tflite", folder / "calib.npz"
            self._scorer = [shared / "tools" / "text.py", "score", folder]
            return
        entry = json.loads((shared / "corpus" / "corpus.json").read_text())["models"][name]
        self.model, self.data = shared / "corpus" / entry["file"], scratch / "calib.npz"
        self._scorer = [shared / "tools" / "score.py", "corpus", name]
        pixels = np.load(shared / "corpus" / "data" / entry["data"] / "calib" / "calib.npz")["x"]
        mean, std = (np.float32(entry["preprocess"][key]) for key in ("mean", "std"))
        np.savez(self.data, x=(pixels - mean) / std)

    def cells(self, result: Path) -> list[str]:
        score = json.loads(output_of(*self._scorer, result))
        before, after = (score.get(f"{side}quality", score.get(f"{side}top1")) for side in ("float_", ""))
        counts = (sum(score["operators_above_int8"][kind].values()) for kind in ("float", "int16"))
        return [
            f"{after:.1f} of {before:.1f}",
            f"{np.ravel(score['sqnr_db'])[0]:.1f}",
            ", ".join(map(str, counts)),
            f"{result.stat().st_size / 1e6:.1f}",
            f"{time_over_float(self.model, result):.2f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("model")
    parser.add_argument(
        "--only", nargs="+", choices=[*OURS, *PEERS], default=["default", "int16", *PEERS[:2]]
    )
    arguments = parser.parse_args()

    print("| | Quality | SQNR | Float, int16 operators | MB | Time over float | CPU seconds | Peak GB |")
    print(f"|---|{'--:|' * 7}")
    with tempfile.TemporaryDirectory() as scratch:
        subject = Subject(arguments.shared, arguments.model, Path(scratch))
        for row in arguments.only:
            result = Path(scratch) / f"{row}.tflite"
            if row in OURS:
                flags = ["--calib", subject.data, *OURS[row], "-o", result]
                cost = measured(sys.executable, "-m", "quantizer", subject.model, *flags)
            else:
                python = arguments.peer / "bin" / "python"
                cost = measured(python, "-c", PEER_PROGRAM, subject.model, row, subject.data, result)
            try:
                cells = [*subject.cells(result), f"{cost[0]:.0f}", f"{cost[1]:.2f}"] if cost else ["fails"]
            except subprocess.CalledProcessError:
                cells = ["LiteRT cannot run it"]
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
