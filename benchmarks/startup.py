"""CPU seconds from loading a model to its first result, and the arena's size, each in a new process.

python benchmarks/startup.py ../shared/corpus/int8/*.tfconv.tflite
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

REPEATS = 3


def first_result(side: str, path: str) -> float:
    """The clock includes importing our package and LLVM. NumPy and LiteRT are loaded on both sides."""
    detail = Interpreter(path).get_input_details()[0]
    values = np.zeros(detail["shape"], detail["dtype"])
    start = time.process_time()
    if side == "ours":
        import quantizer

        quantizer.Runtime(path).run([values])
    else:
        interpreter = Interpreter(path, num_threads=1)
        interpreter.allocate_tensors()
        interpreter.set_tensor(detail["index"], values)
        interpreter.invoke()
    return time.process_time() - start


def in_new_process(cache: str, *arguments: str) -> str:
    """With compiled Python modules, as an installed package has them."""
    environment = os.environ | {"QUANTIZER_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, check=True, capture_output=True, text=True
    ).stdout


def main(paths: list[str]) -> None:
    print("| Model | XNNPACK, s | Ours cold, s | Ours cached, s | Arena / live peak |\n|---|--:|--:|--:|--:|")
    for path in paths:
        rounds = []
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as cache:
                sides = ("xnnpack", "ours", "ours")
                rounds.append([float(in_new_process(cache, __file__, "--one", side, path)) for side in sides])
                plan = json.loads(
                    in_new_process(cache, "-m", "quantizer", "inspect", path, "--plan", "--json")
                )["plan"]
        cells = [*np.median(rounds, axis=0), plan["arena_bytes"] / plan["live_peak_bytes"]]
        print(
            f"| {Path(path).name.split('.')[0]} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True
        )


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        print(first_result(*sys.argv[2:]))
    else:
        main(sys.argv[1:])
