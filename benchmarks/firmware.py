"""Instructions, RAM and flash of compiled models under QEMU, beside tflite-micro with CMSIS-NN.

python benchmarks/firmware.py ../shared/tools/cortex_m/measure.py ../shared/corpus/int8/*.official.tflite

The first argument runs both sides on an emulated board. QEMU counts instructions, and not cycles.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import quantizer

HEADINGS = "model | instructions | theirs | ratio | RAM | theirs | ratio | flash | file | same | seconds"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--cpu", action="append", choices=["cortex-m4", "cortex-m55"])
    parser.add_argument("--max-ram")
    arguments = parser.parse_args()

    for cpu in arguments.cpu or ["cortex-m4", "cortex-m55"]:
        print(f"\n{cpu}\n{HEADINGS}")
        ratios = []
        for model in arguments.models:
            start = time.perf_counter()
            firmware = quantizer.compile(model, cpu, max_ram=arguments.max_ram)
            seconds = time.perf_counter() - start
            with tempfile.TemporaryDirectory() as folder:
                firmware.save(folder)
                found = json.loads(
                    subprocess.check_output([sys.executable, arguments.measure, cpu, model, folder])
                )
            pairs = [(found["ours"][key], found["peer"][key]) for key in ("instructions", "ram")]
            ratios.append([theirs / ours for ours, theirs in pairs])
            cells = [f"{ours:,} | {theirs:,} | {theirs / ours:.2f}" for ours, theirs in pairs]
            sizes = f"{found['ours']['flash']:,} | {model.stat().st_size:,}"
            print(model.stem, *cells, sizes, found["same_output"], f"{seconds:.1f}", sep=" | ")
        fewer, less = map(geometric_mean, zip(*ratios, strict=True))
        print(f"geometric mean: {fewer:.2f} times fewer instructions, {less:.2f} times less RAM")


if __name__ == "__main__":
    main()
