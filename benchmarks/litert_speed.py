"""Times our files in LiteRT on one thread, beside the float model and TensorFlow's int8 file.

python -m benchmarks.litert_speed ../shared [--keep FOLDER] [NAME ...]

With --keep, the default files are written to that folder, and those that are already there are used again.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from quantizer._formats import read_model
from quantizer._passes import mark_dequantization
from quantizer._runtime.footprint import footprint
from quantizer._targets import load_target
from tests.support.partitions import partitions
from tests.support.planning import best_result

SCHEMES = ("dynamic", "w8", "fp16", "w4")
SECONDS_EACH, FEWEST_ROUNDS = 0.5, 15


def milliseconds(files: dict[str, bytes]) -> dict[str, float]:
    """The files take turns, and each one's median counts."""
    interpreters = {name: Interpreter(model_content=each, num_threads=1) for name, each in files.items()}
    for interpreter in interpreters.values():
        interpreter.allocate_tensors()
        for port in interpreter.get_input_details():
            values = np.random.default_rng(0).uniform(0, 1, port["shape"])
            interpreter.set_tensor(port["index"], values.astype(port["dtype"]))
    times: dict[str, list[float]] = {name: [] for name in files}
    end = time.perf_counter() + SECONDS_EACH * len(files)
    while len(times["float"]) < FEWEST_ROUNDS or time.perf_counter() < end:
        for name, interpreter in interpreters.items():
            interpreter.invoke()  # It fills the caches again.
            start = time.perf_counter()
            interpreter.invoke()
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * float(np.median(each)) for name, each in times.items()}


def estimate(content: bytes) -> float:
    mark_dequantization(model := read_model(content))
    return footprint(model, len(content), load_target("litert")).milliseconds or 0


def row(corpus: Path, name: str, entry: dict, folder: Path) -> list[object]:
    model, kept, peer = (
        corpus / entry["file"],
        folder / f"{name}.tflite",
        corpus / f"int8/{name}.tfconv.tflite",
    )
    if not kept.exists():
        normalization = {key: entry["preprocess"][key] for key in ("mean", "std")}
        best_result(model, corpus / "data" / entry["data"] / "calib", **normalization).save(kept)
    files = {"float": model.read_bytes(), "default": kept.read_bytes()}
    files |= {scheme: best_result(model, scheme=scheme).to_bytes() for scheme in SCHEMES}
    times = milliseconds(files | ({"peer": peer.read_bytes()} if peer.exists() else {}))
    count, left = partitions(files["default"])

    def ratio(key: str) -> str:
        return f"{times[key] / times['float']:.2f}"

    def with_estimate(key: str) -> str:
        return f"{ratio(key)} ({estimate(files[key]) / estimate(files['float']):.2f})"

    return [
        name,
        f"{times['float']:.3g} ({estimate(files['float']):.2g})",
        f"{count}" + f", without {', '.join(dict.fromkeys(left))}" * bool(left),
        f"{times['default'] / times['peer']:.2f}" if "peer" in times else "",
        with_estimate("default"),
        *map(ratio, SCHEMES[:-1]),
        with_estimate("w4"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--keep", type=Path)
    given = parser.parse_intermixed_args()
    corpus = given.shared / "corpus"
    entries = json.loads((corpus / "corpus.json").read_text())["models"]
    columns = ["Model", "Float, ms", "Partitions", "Default over TensorFlow's", "Default", *SCHEMES]
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    with tempfile.TemporaryDirectory() as folder:
        (kept := given.keep or Path(folder)).mkdir(exist_ok=True)
        for name in given.names or entries:
            print(f"| {' | '.join(map(str, row(corpus, name, entries[name], kept)))} |", flush=True)


if __name__ == "__main__":
    main()
