"""Quantizes the two detectors on 64 photos, and scores each file in LiteRT on 128 others.

python benchmarks/detectors.py ../shared default ethos-u55 tensorflow    one row for each model and tool
python benchmarks/detectors.py ../shared ai-edge-quantizer --peer peer   the environment that holds it
python benchmarks/detectors.py ../shared wide                            the memory that 640 pixels take
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from quantizer._formats import read_model, write_model
from quantizer._graph import Buffer
from quantizer._graph.model import Signature
from quantizer._passes import dequantization
from quantizer._passes.driver import run_passes
from quantizer._passes.expansion import expand_weights
from quantizer._passes.folding import fold_constants
from quantizer._pipeline.optimize import evaluate_constant

FLAGS = {"default": [], "fast": ["--effort", "fast"], "ethos-u55": ["--target", "ethos-u55"], "wide": []}
START = """
import sys
from pathlib import Path
import numpy as np
model, data, output = sys.argv[1:]
images = np.load(data)["x"][:, None]
"""
PEERS = {
    "tensorflow": """
from tensorflow.lite.python import convert
from tensorflow.lite.python.optimize.calibrator import Calibrator
calibrated = Calibrator(Path(model).read_bytes()).calibrate(lambda: ([image] for image in images))
Path(output).write_bytes(convert.mlir_quantize(calibrated))
""",
    "ai-edge-quantizer": """
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe
key, signature = next(iter(Interpreter(model).get_signature_list().items()))
tool = quantizer.Quantizer(model)
tool.load_quantization_recipe(recipe.static_wi8_ai8())
ranges = tool.calibrate({key: [{signature["inputs"][0]: image} for image in images]})
Path(output).write_bytes(tool.quantize(ranges).quantized_model)
""",
}


def for_peers(content: bytes) -> bytes:
    """They leave float16 weights as they are, and one of them needs a signature."""
    model = read_model(content)
    run_passes(model, [dequantization.mark_conversions, expand_weights])
    run_passes(model, [lambda graph: fold_constants(graph, evaluate_constant)])
    graph = model.graphs[0]
    sides = (
        tuple((f"{side}_{at}", at) for at in range(len(getattr(graph, side))))
        for side in ("inputs", "outputs")
    )
    model.signatures = model.signatures or [Signature("serving_default", graph, *sides)]
    return bytes(write_model(model))


def widened(content: bytes) -> bytes:
    """YOLOX for 640 pixels in place of 416."""
    model, sizes = read_model(content), {416 >> step: 640 >> step for step in range(6)}
    graph = model.graphs[0]
    graph.inputs[0].shape = (1, 3, 640, 640)
    for tensor in (t for t in graph.tensors if t.is_constant and t.dtype.is_integer):
        values = [sizes.get(value, value) for value in tensor.value.ravel().tolist()]
        tensor.buffer = Buffer.of(values, tensor.dtype)
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=bytes(write_model(model)), experimental_op_resolver_type=plain)
    interpreter.allocate_tensors()
    shapes = {each["name"]: tuple(each["shape"].tolist()) for each in interpreter.get_tensor_details()}
    for tensor in (t for node in graph.nodes for t in node.outputs):
        tensor.shape, tensor.signature = shapes[tensor.name], None
    graph.inputs[0].signature = None
    return bytes(write_model(model))


def measured(*command: object) -> dict:
    """Status 3 comes with a file, which is scored too."""
    process = subprocess.Popen(list(map(str, command)), stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, megabytes = round(usage.ru_utime + usage.ru_stime), usage.ru_maxrss * 1024 // 10**6
    return {"status": os.waitstatus_to_exitcode(status), "cpu_seconds": seconds, "peak_mb": megabytes}


def row(tasks: dict, name: str, tool: str, peer: Path, folder: Path) -> dict:
    model, data, output = folder / "float.tflite", folder / "calib.npz", folder / f"{name}.{tool}.tflite"
    content = (tasks["TASKS"] / "models" / f"{name}.tflite").read_bytes()
    model.write_bytes(
        for_peers(content) if tool in PEERS else widened(content) if tool == "wide" else content
    )
    if tool == "wide":
        photos = sorted((tasks["TASKS"] / "coco/calib").iterdir())
        np.savez(
            data, x=[255 * tasks["prepare"](tool, photo)[0][..., ::-1].transpose(2, 0, 1) for photo in photos]
        )
    else:
        np.savez(data, **tasks["calibration"](name))
    if tool in PEERS:
        python = sys.executable if tool == "tensorflow" else peer / "bin" / "python"
        figures = measured(python, "-c", START + PEERS[tool], model, data, output)
    else:
        figures = measured(
            sys.executable, "-m", "quantizer", model, "--calib", data, "-o", output, *FLAGS[tool]
        )
    return figures | (tasks["score_detector"](name, output) if output.exists() and tool != "wide" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("tools", nargs="+", choices=[*FLAGS, *PEERS])
    parser.add_argument("--peer", type=Path, default=Path("peer"))
    arguments = parser.parse_args()
    sys.path.append(str(arguments.shared / "tools"))
    tasks = runpy.run_path(str(arguments.shared / "tools" / "tasks.py"))
    with tempfile.TemporaryDirectory() as folder:
        for tool in arguments.tools:
            for name in ("yolox_nano", "ssd_mobilenet_v2")[: 1 if tool in ("wide", "ethos-u55") else 2]:
                print(
                    name, tool, json.dumps(row(tasks, name, tool, arguments.peer, Path(folder))), flush=True
                )


if __name__ == "__main__":
    main()
