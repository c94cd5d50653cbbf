"""Quantizes each model of the corpus, and scores it in LiteRT beside what other tools reached.

python benchmarks/accuracy.py ../shared [NAME ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

PEERS = ("tensorflow-converter", "ai-edge-quantizer")


def output_of(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def peer_sqnr(record: dict, tool: str) -> str:
    """The last int8 run that worked. Earlier ones failed, or left the weights in float."""
    runs = [
        run for run in record["results"] if (run["tool"], run["mode"]) == (tool, "int8") and "sqnr_db" in run
    ]
    return f"{runs[-1]['sqnr_db'][0]:.2f}" if runs else "fails"


def main(shared: Path, names: list[str]) -> None:
    scorer = shared / "tools" / "score.py"
    baselines = json.loads((shared / "corpus" / "baselines.json").read_text())["models"]
    print(
        "| Model | Ours | TensorFlow converter | ai-edge-quantizer | Top-1, float / ours | Float operators |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name in names or baselines:
        with tempfile.TemporaryDirectory() as folder:
            model, result = shared / "corpus" / "models" / f"{name}.tflite", Path(folder) / "model.tflite"
            output_of("-m", "quantizer", model, *output_of(scorer, "flags", name).split(), "-o", result)
            score = json.loads(output_of(scorer, "corpus", name, result))
        cells = [
            name,
            f"{score['sqnr_db'][0]:.2f}",
            *(peer_sqnr(baselines[name], tool) for tool in PEERS),
            f"{score['float_top1']:.1f} / {score['top1']:.1f}" if "top1" in score else "",
            str(sum(score["operators_above_int8"]["float"].values())),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
