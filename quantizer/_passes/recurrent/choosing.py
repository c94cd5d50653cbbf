"""Keeps an operator fused where the target has an integer kernel for it, and unrolls it elsewhere."""

from contextlib import suppress

import numpy as np

from quantizer._graph import Graph, Model, Node, Tensor
from quantizer._notices import Notice
from quantizer._numerics import DType
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._ops.recurrent import operands as at
from quantizer._ops.recurrent.rules import integer_misfit, states_of
from quantizer._ops.recurrent.shapes import is_well_formed
from quantizer._passes import cleanup, reshapes
from quantizer._passes.driver import finish_edit, run_passes
from quantizer._passes.editing import is_plain_float, replace_node
from quantizer._passes.recurrent.fused_forms import as_plain_lstm, split_directions
from quantizer._passes.recurrent.steps import StepBuilder
from quantizer._passes.recurrent.unrolling import unroll
from quantizer._passes.targeting.builder import NotApplicableError, RewriteBuilder
from quantizer._targets import Target, obstacle_to

_INTERMEDIATES = ("input_gate", "forget_gate", "cell_gate", "output_gate", "hidden")


def lower_recurrent(model: Model, target: Target, dtype: DType, *, is_streaming: bool) -> None:
    """For a simplified float model that is to run in `dtype`.

    With `is_streaming`, each state lasts from call to call. Otherwise every call starts from zero.
    """
    if not (dtype.is_integer and target.kernels.like_litert and any(map(_is_float, model.nodes()))):
        return
    for graph in list(model.graphs):
        for node in filter(_is_float, graph.nodes):
            if node.op.startswith("BIDIRECTIONAL"):
                with suppress(NotApplicableError):
                    split_directions(builder := _builder(node), node)
                    replace_node(graph, node, *builder.nodes)
        setup = Graph(name=f"unrolled_state_{len(model.graphs)}")
        for node in filter(_is_float, graph.nodes):
            with suppress(NotApplicableError):
                _lower(graph, node, target, dtype, setup if is_streaming else None)
        if setup.nodes:
            model.graphs.append(setup)
            call = Node("CALL_ONCE", (), (), bodies={"init_subgraph_index": (setup,)})
            call.extras["options_table"] = "CallOnceOptions"
            graph.add_after(call, None)
    run_passes(model, [reshapes.merge_reshapes, cleanup.remove_dead_code])
    finish_edit(model)


def _is_float(node: Node) -> bool:
    """A fused recurrent operator with no quantized part."""
    if not (_is_recurrent(node) and node.outputs and node.optional_input(0)):
        return False
    return all(tensor.dtype is DType.FLOAT32 for tensor in (*node.present_inputs, *node.outputs))


def _builder(node: Node) -> RewriteBuilder:
    """The shape of a state is fixed, and with it the batch."""
    return RewriteBuilder(node, lambda tensor: tensor.shape)


def _lower(graph: Graph, node: Node, target: Target, dtype: DType, setup: Graph | None) -> None:
    """`setup` is where a state that lasts gets its first value."""
    if node.op.startswith("BIDIRECTIONAL") or not is_well_formed(node):
        return
    if not all(is_plain_float(tensor) or tensor.is_variable for tensor in node.present_inputs[1:]):
        return
    is_forgotten = setup is not None and node.op in at.LSTMS and target.kernels.forgets_lstm_state
    if not is_forgotten and not any(t.is_variable for t in node.present_inputs if t in graph.inputs):
        if _has_kernel(node, target, dtype):
            _complete(graph, node)
            return
        with suppress(NotApplicableError):
            fused = as_plain_lstm(builder := _builder(node), node, lambda n: _has_kernel(n, target, dtype))
            replace_node(graph, node, *builder.nodes)
            _complete(graph, fused)
            return
    unroll(steps := StepBuilder(graph, node, setup), node)
    steps.commit()


def _has_kernel(node: Node, target: Target, dtype: DType) -> bool:
    definition = definition_of(node)
    if not definition.constraint or not definition.versions.of(dtype):
        return False
    return not (integer_misfit(node) or obstacle_to(target, node, dtype))


def _complete(graph: Graph, node: Node) -> None:
    """Adds the operands that are optional in float, and that some integer kernel cannot do without."""
    if node.op == "SVDF" and not node.optional_input(at.SVDF_BIAS):
        zeros = np.zeros(node.input(at.FEATURE_WEIGHTS).shape[0] // node.options["rank"])
        graph.set_input(node, at.SVDF_BIAS, Tensor.constant(f"{node.name}/bias", zeros, DType.FLOAT32))
    elif node.op in at.LSTMS:
        graph.rewire(node, inputs=map(node.optional_input, range(at.LSTM_OPERANDS)))
        # They hold parameters and no values. Their names are short, since a small file would feel them.
        node.intermediates = tuple(Tensor(name, DType.FLOAT32, (0,)) for name in _INTERMEDIATES)


def unrolling_notices(original: Model, prepared: Model) -> list[Notice]:
    """The caller's way of resetting a state no longer reaches one that has left its variable tensor."""
    kept = {tensor.name for node in prepared.nodes() for tensor in states_of(node)}
    given = {tensor for graph in original.graphs for tensor in graph.inputs}
    unrolled = [
        node
        for node in filter(_is_recurrent, original.nodes())
        if any(not (t.producer or t in given or t.name in kept) for t in states_of(node))
    ]
    if not unrolled:
        return []
    outcome = "Each call now starts from a state of zero"
    if any(node.op == "ASSIGN_VARIABLE" for node in prepared.nodes()):
        outcome = "The state now lies in resource variables, which a new interpreter sets to zero"
    subject = f"{unrolled[0]}" + f" and {len(unrolled) - 1} more" * (len(unrolled) > 1)
    text = f"the target has no fitting integer kernel for {subject}, so plain operators stand in. {outcome}"
    return [Notice("recurrence-unrolled", text)]


def _is_recurrent(node: Node) -> bool:
    return has_trait(node, Trait.RECURRENT)
