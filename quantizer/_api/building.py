"""The steps on either side of calibration: simplifying the float model, and turning a plan into a file."""

from quantizer import _graph
from quantizer._api.model import Model
from quantizer._api.optimization import evaluate_constant
from quantizer._errors import ModelError
from quantizer._formats import convert_model, write_model
from quantizer._numerics import DType
from quantizer._passes import clean_up, legalize, prepare_for_quantizing
from quantizer._passes.targeting import rewrite_for_target, write_static_shapes
from quantizer._planning import Plan, Scheme, Settings, materialize, solve, verify
from quantizer._planning.conformance import check_against_target
from quantizer._planning.precision import computes_in_float
from quantizer._runtime.shapes import observe_shapes
from quantizer._tuning.draft import Built, Draft


def prepare(loaded: Model, settings: Settings) -> _graph.Model:
    graphs = loaded._editable()
    convert_model(graphs, settings.target.format)
    legalize(graphs)
    write_static_shapes(graphs, settings.target, observe_shapes)
    prepare_for_quantizing(
        graphs,
        evaluate_constant,
        for_int16=settings.widest is DType.INT16,
        min_bits=_fewest_bits_to_expand(settings.scheme),
    )
    rewrite_for_target(graphs, settings.target, settings.scheme.activations)
    return graphs


def _fewest_bits_to_expand(scheme: Scheme) -> int:
    """A scheme for weights leaves alone those that are already as small, unless its kernels need them."""
    return 0 if scheme.needs_data else scheme.weights.bits + (not scheme.is_hybrid)


def build(draft: Draft) -> Built:
    """Solves the plan of a copy, and edits the graphs to match it."""
    draft = draft.copy()
    graphs, plan = draft.model, draft.plan
    solve(graphs, plan)
    materialize(graphs, plan)
    clean_up(graphs)
    _verify(graphs, plan)
    check_against_target(graphs, plan)
    if (target := plan.settings.target).is_accelerator:
        from quantizer._api.simulation import fallbacks_of  # Only these targets need the simulator.

        plan.warnings += [f"left to the CPU: {line}" for line in fallbacks_of(graphs, target)]
    return Built(graphs, plan, write_model(graphs))


def refuse_if_quantized(model: _graph.Model) -> None:
    """A model of integers alone, such as one that only moves indices, has simply nothing to quantize."""
    has_codes = any(tensor.is_quantized for node in model.nodes() for tensor in node.outputs)
    if has_codes and not any(map(computes_in_float, model.nodes())):
        raise ModelError("the model is already quantized: it has no float operator left")


def _verify(model: _graph.Model, plan: Plan) -> None:
    """A fault in a part that came to us quantized is the user's to know about. One in our part stops us."""
    ours = {*plan.types, *(node for passage in plan.passages for node in passage.nodes)}
    for violation in verify(model):
        if violation.node in ours or violation.node.version is None:
            raise ModelError(f"the quantized model would be invalid, so it was not written: {violation}")
        plan.warnings.append(f"the original model breaks a rule at {violation}")
