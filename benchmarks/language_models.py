"""Quantizes a language model with us and with ai-edge-quantizer, and scores the files in LiteRT.

    python -m venv peer && peer/bin/pip install ai-edge-quantizer
    python benchmarks/language_models.py ../shared peer FOLDER [--only ROW ...] [--keep DIRECTORY]

FOLDER is from `../shared/tools/text.py language`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from commands import measured, output_of, time_over_float

OURS = {"w4": ("w4", True), "w4-no-data": ("w4", False), "dynamic": ("dynamic", True)}
# The bits, the granularity and the algorithm of the layers, and whether the table and the head keep 8 bits.
PEERS = {
    "blocks": (4, "BLOCKWISE_32", "MIN_MAX_UNIFORM_QUANT", False),
    "blocks-head": (4, "BLOCKWISE_32", "MIN_MAX_UNIFORM_QUANT", True),
    "gptq": (4, "BLOCKWISE_32", "GPTQ", True),
    "hadamard": (4, "CHANNELWISE", "DECOMPOSED_HADAMARD_ROTATION", True),
    "int8": (8, "CHANNELWISE", "MIN_MAX_UNIFORM_QUANT", False),
}
PEER_PROGRAM = """
import json, re, sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import algorithm_manager, qtyping, quantizer
model, recipe, data, result = sys.argv[1:]
bits, granularity, algorithm, spares_head = json.loads(recipe)
tool, ranges, interpreter = quantizer.Quantizer(model), None, Interpreter(model)
how = bits, qtyping.QuantGranularity[granularity], algorithm_manager.AlgorithmName[algorithm]
dense, lookup = qtyping.TFLOperationName.FULLY_CONNECTED, qtyping.TFLOperationName.EMBEDDING_LOOKUP
tool.add_dynamic_config(".*", dense, *how)
tool.add_dynamic_config(".*", lookup, *([8] if spares_head else how))
if spares_head:
    tool.add_dynamic_config(re.escape(interpreter.get_output_details()[0]["name"]), dense, 8)
if tool.need_calibration:
    (key,) = interpreter.get_signature_list()
    rows = [{"input_ids": row[None]} for row in np.load(data)["input_ids"]]
    ranges = tool.calibrate({key: rows}, num_threads=1)
tool.quantize(ranges).export_model(result, overwrite=True)
"""


def cells(shared: Path, folder: Path, result: Path) -> list[str]:
    score = json.loads(output_of(shared / "tools" / "text.py", "score", folder, result))
    rise = 100 * (score["perplexity"] / score["float_perplexity"] - 1)
    return [
        f"{score['perplexity']:.1f} ({rise:+.1f}%)",
        f"{score['kl']:.3f}",
        f"{score['size_over_float']:.3f}",
        f"{time_over_float(folder / 'model.tflite', result):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("shared", "peer", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    model, data = arguments.folder / "model.tflite", arguments.folder / "calib.npz"

    print(f"| | Perplexity | KL | Size | Time over float | CPU seconds | Peak GB |\n|---|{'--:|' * 6}")
    with tempfile.TemporaryDirectory() as scratch:
        for row in arguments.only:
            result = (arguments.keep or Path(scratch)) / f"{row}.tflite"
            if row in OURS:
                scheme, has_data = OURS[row]
                flags = ["--scheme", scheme, *["--calib", data] * has_data, "-o", result]
                cost = measured(sys.executable, "-m", "quantizer", model, *flags)
            else:
                python = arguments.peer / "bin" / "python"
                cost = measured(python, "-c", PEER_PROGRAM, model, json.dumps(PEERS[row]), data, result)
            try:
                found = cost and [*cells(arguments.shared, arguments.folder, result), f"{cost[0]:.0f}"]
                found = [*found, f"{cost[1]:.2f}"] if found else ["fails"]
            except subprocess.CalledProcessError:
                found = ["LiteRT cannot run it"]
            print(f"| {row} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()
