"""Fused LSTMs beside TensorFlow's int8 files: accuracy in tflite-micro, size, and cycles on Ethos-U55.

Run it from the project's root, with the corpus in ../shared: python -m benchmarks.recurrent
"""

from pathlib import Path

import numpy as np
from PIL import Image

import quantizer
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.simulate import simulate
from tests.support.judges import SHARED, sqnr
from tests.support.recurrent import in_litert, in_micro, in_our_runtime
from tests.support.vela import compile_with_vela


def fused_lstm() -> tuple[Path, Path, np.ndarray, np.ndarray, np.ndarray]:
    folder = SHARED / "keras" / "fused_lstm"
    data = np.load(folder / "eval.npz")
    files = folder / "model.tflite", folder / "tensorflow_int8.tflite"
    return *files, np.load(folder / "calib.npy"), data["x"], data["y"]


def mnist_lstm() -> tuple[Path, Path, np.ndarray, np.ndarray, np.ndarray]:
    """There are only ten digits. They calibrate, and copies moved by one or two pixels are scored."""
    paths = sorted((SHARED / "tasks" / "digits").glob("*.png"))
    digits = np.stack([np.asarray(Image.open(path).convert("L"), np.float32) / 255 for path in paths])
    shifts = [(rows, columns) for rows in range(-2, 3) for columns in range(-2, 3) if rows or columns]
    moved = np.concatenate([np.roll(digits, shift, (1, 2)) for shift in shifts])
    models = SHARED / "tasks" / "models"
    files = models / "mnist_lstm.tflite", models / "mnist_lstm.official.tflite"
    return *files, digits, moved, np.tile(np.arange(10), len(shifts))


def main() -> None:
    print("| Model | File | Bytes | Top-1 | SQNR | Values unlike ours | Vela's cycles | Ours | On the CPU |")
    for load in (fused_lstm, mnist_lstm):
        original, theirs, calib, inputs, labels = load()
        samples = [[values[None]] for values in inputs]
        expected = in_litert(original.read_bytes(), samples, resets=True)

        def top1(scores: np.ndarray, labels: np.ndarray = labels) -> str:
            return f"{100 * np.mean(scores.reshape(len(labels), -1).argmax(1) == labels):.1f}"

        print(f"| {load.__name__} | float | {original.stat().st_size:,} | {top1(expected)} | | | | | |")
        files = {"TensorFlow's int8": theirs.read_bytes()}
        for scheme in ("int8", "int16x8"):
            files[scheme] = quantizer.quantize(original, calib, target="ethos-u55", scheme=scheme).to_bytes()
        for name, content in files.items():
            actual, compiled = in_micro(content, samples, resets=True), compile_with_vela(content)
            unlike = np.sum(in_our_runtime(content, samples, "micro", resets=True) != actual)
            figures = (
                f"{len(content):,} | {top1(actual)} | {sqnr(expected, actual):.1f} | {unlike} | "
                f"{compiled.cycles:,.0f} | {simulate(ModelFile(content), 'ethos-u55').cycles:,}"
            )
            print(f"| {load.__name__} | {name} | {figures} | {len(compiled.on_cpu)} |")


if __name__ == "__main__":
    main()
