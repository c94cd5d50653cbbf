"""The scheme of a transformer, where the user has left it open.

XNNPACK runs its normalizations, softmaxes and GELUs in float. With static scales each layer would need a
conversion on both sides, which takes longer than quantizing in the kernel, and loses more.
"""

import logging
import math
from dataclasses import replace

from quantizer._graph import Model, Node
from quantizer._ops import definition_of
from quantizer._passes.dequantization import constant_derived
from quantizer._pipeline.request import Request
from quantizer._planning import SCHEMES
from quantizer._tuning.prices import Budget

_log = logging.getLogger(__name__)
_FEWEST_WEIGHTS = 1_000_000  # A smaller one is mostly on its way to a device without floats.
_LEAST_SHARE = 0.8  # Of the multiply-adds. Convolutions are faster with static scales.


def with_fastest_scheme(model: Model, request: Request) -> Request:
    """Any option that speaks of static scales keeps them."""
    settings = request.settings
    has_recipe = request.recipe.is_given or request.save_recipe
    is_open = settings.is_default and not (has_recipe or request.ranges) and request.budget == Budget()
    if not (is_open and settings.target.name == "litert" and _is_float_transformer(model)):
        return request
    _log.info("Using the scheme dynamic, which LiteRT runs faster in a transformer than --scheme int8")
    return replace(request, settings=replace(settings, scheme=SCHEMES["dynamic"]))


def _is_float_transformer(model: Model) -> bool:
    nodes = list(model.nodes())
    constants = {tensor for graph in model.graphs for tensor in constant_derived(graph)}
    if any(node.op in ("QUANTIZE", "FAKE_QUANT") and node.input(0) not in constants for node in nodes):
        return False  # It was trained for static scales, or has some.
    products = [node for node in nodes if node.op == "BATCH_MATMUL" and node.input(1) not in constants]
    if not products or not any(node.op == "SOFTMAX" for node in nodes):
        return False
    dense = [
        node for node in nodes if node.op in ("FULLY_CONNECTED", "BATCH_MATMUL") and node not in products
    ]
    others = [node for node in nodes if definition_of(node).weights and node.op != "FULLY_CONNECTED"]
    work, other_work = (sum(map(_multiply_adds, each)) for each in (dense, others))
    is_large = sum(math.prod(node.input(1).shape) for node in dense) >= _FEWEST_WEIGHTS
    return is_large and work >= _LEAST_SHARE * (work + other_work)


def _multiply_adds(layer: Node) -> int:
    return math.prod(layer.output.shape[:-1]) * math.prod(layer.input(1).shape)
