"""Our files for `--target micro`, in tflite-micro's Python package and with CMSIS-NN under QEMU.

python benchmarks/micro.py ../shared [keras] [tiny] [--effort fast]
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from commands import output_of
from tflite_micro import runtime

KERAS = ("dilated_conv1d", "unrolled_lstm", "qat", "attention")
TINY = ("kws_dscnn", "resnet8", "vww_mobilenet_v1", "ad_autoencoder")
CORES = ("cortex-m4", "cortex-m55")
LOAD = (
    "import sys, tflite_micro as m; m.runtime.Interpreter.from_file(sys.argv[1], arena_size=int(sys.argv[2]))"
)


def quantize(model: Path, flags: list[object], result: Path) -> dict:
    """Gives what `simulate` says of the result."""
    output_of("-m", "quantizer", model, *flags, "--target", "micro", "-o", result)
    return json.loads(output_of("-m", "quantizer", "simulate", result, "--target", "micro", "--json"))


def arena_cell(path: Path, peak: int) -> str:
    """An arena that is too small can crash the process."""
    whole, part = (
        not subprocess.run([sys.executable, "-c", LOAD, path, str(size)], capture_output=True).returncode
        for size in (peak, peak * 3 // 4)
    )
    return f"{peak:,}" + " (DOES NOT LOAD)" * (not whole) + " (LOADS IN THREE QUARTERS)" * part


def reference_bytes(path: Path) -> list[int]:
    """For the input that the emulated board makes up."""
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=1 << 20)
    source = interpreter.get_input_details(0)
    count = np.prod(source["shape"]) * np.dtype(source["dtype"]).itemsize
    noise = (np.arange(count, dtype=np.uint32) * np.uint32(2654435761) >> 24).astype(np.uint8)
    interpreter.set_input(noise.view(source["dtype"]).reshape(source["shape"]), 0)
    interpreter.invoke()
    return list(interpreter.get_output(0).tobytes())


def keras(shared: Path, flags: list[object], result: Path) -> None:
    print(
        "| Model | Top-1, float | Ours | Float operators | Bytes, float | TensorFlow | Ours | `peak_bytes` |"
    )
    for name in KERAS:
        folder = shared / "keras" / name
        peak = quantize(folder / "model.tflite", ["--calib", folder / "calib.npy", *flags], result)[
            "peak_bytes"
        ]
        score = json.loads(output_of(shared / "tools" / "micro.py", folder, result))
        sizes = (
            f"{path.stat().st_size:,}"
            for path in (folder / "model.tflite", folder / "tensorflow_int8.tflite", result)
        )
        floats = sum(score["operators_above_int8"]["float"].values())
        print(
            "",
            name,
            score["float_top1"],
            score["top1"],
            floats,
            *sizes,
            arena_cell(result, peak),
            "",
            sep=" | ",
        )


def tiny(shared: Path, flags: list[object], result: Path) -> None:
    scorer, peer = (
        shared / "tools" / "score.py",
        runpy.run_path(str(shared / "tools/cortex_m/measure.py"))["peer"],
    )
    print(
        "| Model | Scheme | SQNR, dB | Same output | `peak_bytes` | Used on M4 | With Helium | Used on M55 |"
    )
    for name in TINY:
        for scheme in ("int8", "int16x8"):
            data = output_of(scorer, "flags", name).split()
            said = quantize(
                shared / f"corpus/models/{name}.tflite", [*data, "--scheme", scheme, *flags], result
            )
            m4, m55 = (peer(core, result) for core in CORES)
            sqnr = json.loads(output_of(scorer, "corpus", name, result))["sqnr_db"][0]
            is_same = m4["output"] == m55["output"] == reference_bytes(result)
            arenas = (
                f"{size:,}"
                for size in (m4["arena"], said["helium_peak_bytes"] or said["peak_bytes"], m55["arena"])
            )
            cells = (
                name,
                scheme,
                f"{sqnr:.1f}",
                "Yes" if is_same else "NO",
                arena_cell(result, said["peak_bytes"]),
            )
            print("", *cells, *arenas, "", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--effort", default="default")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts or ("keras", "tiny"):
            flags = ["--effort", arguments.effort, "--jobs", 1]
            {"keras": keras, "tiny": tiny}[part](arguments.shared, flags, Path(folder) / "model.tflite")


if __name__ == "__main__":
    main()
