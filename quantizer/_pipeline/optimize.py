"""The float passes on their own."""

from collections.abc import Sequence
from dataclasses import astuple

from quantizer._errors import ModelError
from quantizer._evaluation.detection.detectors import DenseDetector
from quantizer._evaluation.detection.recognition import BOXES, SCORES, recognize
from quantizer._formats import write_model
from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._passes import optimize
from quantizer._passes.driver import finish_edit
from quantizer._passes.splitting import split_output
from quantizer._pipeline.loading import ModelFile
from quantizer._runtime import LiteRTBackend
from quantizer._runtime.partition import Region, choose_backend
from quantizer._runtime.reference import ReferenceBackend


def evaluate_constant(node: Node) -> Sequence[Array]:
    backend, _ = choose_backend(node, [ReferenceBackend(), LiteRTBackend(exact=True)])
    return backend.compile(Region([node], [], list(node.outputs)))([])


def optimize_model(model: ModelFile) -> ModelFile:
    module = model.module.copy()
    optimize(module, evaluate_constant)
    return ModelFile(write_model(module))


def split_outputs(model: ModelFile) -> tuple[ModelFile, list[str]]:
    """A YOLO's boxes and scores become outputs of their own. Also says how to read each."""
    module, head = model.module.copy(), recognize(model.module)
    if not isinstance(head, DenseDetector) or head.box_columns.position != head.class_columns.position:
        raise ModelError("--split-outputs found no output that holds a YOLO's boxes together with its scores")
    position, _, boxes, total, are_rows = astuple(head.box_columns)
    whole, scores = module.graphs[0].outputs[position], head.class_columns.stop
    if any(tensor.is_quantized for node in module.nodes() for tensor in node.outputs):
        raise ModelError("--split-outputs needs the float model: split that, and then quantize it")
    axis = 1 if are_rows else len(whole.shape) - 1
    parts = {BOXES: range(boxes), SCORES: range(boxes, scores), "rest": range(scores, total)}
    parts = {label: columns for label, columns in parts.items() if columns}
    split_output(module, position, axis, parts)
    optimize(module, evaluate_constant)
    finish_edit(module)
    outputs = enumerate(zip(module.graphs[0].outputs[position:], parts.values(), strict=False), position)
    return ModelFile(write_model(module)), [
        f"{at}: {part.name!r} {list(part.dimensions)} was {columns.start}:{columns.stop} on axis {axis}"
        for at, (part, columns) in outputs
    ]
