"""Replaces an operator only where the target refuses it and takes all that would stand in for it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

from quantizer._graph import Buffer, Graph, Model, Node
from quantizer._numerics import DType
from quantizer._passes import cleanup, legalization, reshapes
from quantizer._passes.driver import finish_edit, run_passes
from quantizer._passes.editing import replace_node, reshape_node
from quantizer._passes.fake_quantization import retype_conversions
from quantizer._passes.pipelines import simplify
from quantizer._passes.shapes import KnownShapes
from quantizer._passes.targeting import arithmetic, layers, movement, ranks
from quantizer._passes.targeting.builder import NotApplicableError, RewriteBuilder
from quantizer._passes.targeting.normalization import centre_first, normalize_by_l2
from quantizer._targets import Target, host_violation, load_target, obstacle_to

_FAMILIES = ranks.REWRITES, arithmetic.REWRITES, layers.REWRITES, movement.REWRITES
REWRITES = {op: [each for family in _FAMILIES for each in family.get(op, ())] for op in chain(*_FAMILIES)}
# LiteRT works shapes out anew, so a file that runs may store ones that its operators cannot have.
_IMPOSSIBLE_SHAPES = (ValueError, IndexError, ZeroDivisionError)


def rewrite_for_integers(model: Model) -> None:
    """For a simplified float model in which no operator may stay float."""
    lowering = [legalization.drop_idle_magnitudes, legalization.lower_divisions, centre_first]
    if run_passes(model, [*lowering, cleanup.remove_dead_code]):
        simplify(model)


def rewrite_for_target(model: Model, target: Target, dtype: DType) -> None:
    """For a simplified float model that is to run in `dtype`."""
    if dtype is DType.UINT8:
        run_passes(model, [partial(retype_conversions, dtype=dtype)])
    for node in model.nodes():
        _state_depth_multiplier(node)
    if target.normalizes_by_l2 and sum(normalize_by_l2(graph, target, dtype) for graph in model.graphs):
        finish_edit(model)
        simplify(model)
    if sum(
        _expand_weights(graph, target) + _reshape_masks(graph, target) + _rewrite(graph, target, dtype)
        for graph in model.graphs
    ):
        run_passes(model, [reshapes.merge_reshapes, cleanup.remove_dead_code])
        finish_edit(model)


def _state_depth_multiplier(node: Node) -> None:
    """LiteRT works it out from the shapes, so a file may leave it 0. tflite-micro trusts the option."""
    if node.op == "DEPTHWISE_CONV_2D" and not node.options.get("depth_multiplier"):
        depth, channels = ((1, *node.input(at).dimensions)[-1] for at in (0, 1))
        if depth > 0:
            node.options["depth_multiplier"] = channels // depth


def _expand_weights(graph: Graph, target: Target) -> bool:
    """Compressed weights are left on operators that stay float, but not every runtime can expand them.

    constant -> DEQUANTIZE -> reader    =>    constant' -> reader
    """
    changed = False
    for node in graph.nodes:
        if node.op != "DEQUANTIZE" or node.output in graph.outputs:
            continue
        source = node.input(0)
        if source.is_constant and not source.scale_tensors and host_violation(target, node):
            values = source.params.dequantize(source.value) if source.is_quantized else source.value
            graph.remove(node)
            node.output.buffer, changed = Buffer.of(values, node.output.dtype), True
    return changed


def _reshape_masks(graph: Graph, target: Target) -> bool:
    """tflite-micro gathers no booleans.

    mask -> GATHER_ND(all, in order)    =>    mask -> RESHAPE
    """
    shapes = KnownShapes(graph)
    idle = [
        node for node in graph.nodes if reshapes.is_idle_gather(node, shapes) and host_violation(target, node)
    ]
    for node in idle:
        replace_node(graph, node, reshape_node(node.input(0), node.output, node.output.shape))
    return bool(idle)


def _rewrite(graph: Graph, target: Target, dtype: DType) -> bool:
    changed = False
    known = KnownShapes(graph)
    for node in graph.nodes:
        if node.op not in REWRITES or not node.outputs or node.output.dtype is not DType.FLOAT32:
            continue
        rewrites = list(_rewrites_of(node, known)) if obstacle_to(target, node, dtype) else []
        # Float is the second best: it stays on the accelerator, or at least runs.
        homes = [(target, dtype), (target, DType.FLOAT32)]
        if target.host and not load_target(target.host).unlisted_operators:
            homes.append((load_target(target.host), dtype))
        taken = (
            nodes
            for runtime, each in (homes if rewrites else ())
            if obstacle_to(runtime, node, each)
            for nodes in rewrites
            if not any(obstacle_to(runtime, n, each) for n in nodes)
        )
        if nodes := next(taken, None):
            replace_node(graph, node, *nodes)
            changed = True
    return changed


def _rewrites_of(node: Node, known: KnownShapes) -> Iterator[list[Node]]:
    for rewrite in REWRITES[node.op]:
        with suppress(NotApplicableError, *_IMPOSSIBLE_SHAPES):
            rewrite(builder := RewriteBuilder(node, known.dimensions), node)
            yield builder.nodes
