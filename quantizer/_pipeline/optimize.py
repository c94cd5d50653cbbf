"""The float passes on their own."""

from collections.abc import Sequence

from quantizer._formats import write_model
from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._passes import optimize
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
