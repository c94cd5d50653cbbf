"""`quantize compare` beside the corpus's own scorer: its figures, its time and its memory.

python benchmarks/comparing.py ../shared
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def measured(*arguments: object) -> tuple[dict, float, float]:
    """The JSON that a new process prints, its seconds, and its peak megabytes."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    output = child.stdout.read()
    usage = os.wait4(child.pid, 0)[2]
    return json.loads(output), time.perf_counter() - start, usage.ru_maxrss / 1000


def main(shared: Path) -> None:
    corpus = shared / "corpus"
    entries = json.loads((corpus / "corpus.json").read_text())["models"]

    def compare(name: str, file: Path, *more: object) -> tuple[dict, float, float]:
        entry = entries[name]
        flags = [f"--{key}={str(entry['preprocess'][key]).strip('[]')}" for key in ("mean", "std")]
        flags += [
            "--data",
            corpus / "data" / entry["data"] / "eval",
            "--label-offset",
            entry["label_offset"] or 0,
        ]
        result, *cost = measured(
            "-m",
            "quantizer",
            "compare",
            corpus / entry["file"],
            file,
            *flags,
            "--device=litert",
            "--json",
            *more,
        )
        return result["models"][0], *cost

    print("| File | SQNR, ours / scorer | Top-1, ours / scorer | Seconds, ours / scorer |\n|---|--:|--:|--:|")
    for file in sorted([*corpus.glob("int8/*.tfconv.tflite"), *corpus.glob("int8/*.aeq.tflite")]):
        name = file.name.split(".")[0]
        ours, seconds, _ = compare(name, file, "--no-layers")
        theirs, their_seconds, _ = measured(shared / "tools" / "score.py", "corpus", name, file)
        top1 = f"{ours['top1']} / {theirs['top1']}" if "top1" in theirs else ""
        sqnr = f"{ours['outputs'][0]['sqnr_db']} / {theirs['sqnr_db'][0]}"
        print(f"| {file.stem} | {sqnr} | {top1} | {seconds:.1f} / {their_seconds:.1f} |", flush=True)

    name = "efficientnet_lite0"
    file = corpus / "int8" / f"{name}.tfconv.tflite"
    few, many = (compare(name, file, "--no-layers", "--samples", count)[2] for count in (100, 900))
    print(f"{name}: {few:.0f} MB with 100 samples, {many:.0f} MB with 900")
    name = "mobilenet_v3_small_cifar10"
    ours, seconds, _ = compare(name, corpus / "int8" / f"{name}.tfconv.tflite")
    worst = ", ".join(f"{layer['depth']} {layer['operator']}" for layer in ours["layers"][:5])
    print(f"{name}: {seconds:.0f} s with layers, {len(ours['unmatched'])} unmatched; the worst are {worst}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
