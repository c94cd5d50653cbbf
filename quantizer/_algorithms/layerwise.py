"""Layer-wise reconstruction: fits the layers in graph order, so each makes up for those before it."""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from quantizer._algorithms.algorithm import Applied
from quantizer._algorithms.analysis.moments import gather_moments
from quantizer._algorithms.candidate import Candidate, set_constant
from quantizer._algorithms.context import Context
from quantizer._graph import Graph, Node, Tensor, Use
from quantizer._graph.interface import entry_graphs
from quantizer._interpreter.floats import variables
from quantizer._interpreter.lockstep import Runs, interpret
from quantizer._numerics import Array, QParams
from quantizer._ops import definition_of
from quantizer._ops.matmul_views import MatmulView
from quantizer._passes.editing import is_plain_float

NOT_FINITE = "its inputs hold values that are not finite"
_MOST_FEATURES = 4608  # A layer's Hessian grows with the square of this.


@dataclass(frozen=True)
class Problem:
    """Weights to choose, so that a layer's output changes least."""

    view: MatmulView
    matrices: Array  # The weights so far, as [group, feature, channel].
    params: QParams
    hessian: Array  # The damped products of the quantized model's inputs, as [group, feature, feature].
    errors: Array  # The products of those inputs with the error that their rounding causes in each channel.


@dataclass(frozen=True)
class Layer:
    """A layer that all samples have reached."""

    graph: Graph
    node: Node
    weights: Tensor  # Those of the float model.
    source: Tensor
    exact: Runs
    quantized: Runs
    helper: Executor  # A second thread.


@dataclass(frozen=True)
class Fit:
    """The `apply` of a method that works layer by layer. Several add up to one, which takes one pass."""

    weights: tuple[Callable[[Problem], Problem], ...] = ()
    biases: Callable[[Layer, Array], str | None] | None = None  # Takes the rounded weights. Says why not.

    def __add__(self, other: "Fit") -> "Fit":
        return Fit(tuple(dict.fromkeys(self.weights + other.weights)), self.biases or other.biases)

    def __call__(self, candidate: Candidate, context: Context) -> Applied:
        if self == Fit():
            return Applied(None)
        fitted = candidate.copy()
        with (
            ThreadPoolExecutor(1, initializer=np.seterr, initargs=("ignore",)) as helper,
            np.errstate(all="ignore"),
        ):
            fitter = _Fitter(fitted, self, context, helper)
            interpret(fitted.model, context.samples, fitter.plan, fitter.visit)
        return Applied(fitted, fitter.skipped)


class _Fitter:
    def __init__(self, candidate: Candidate, fit: Fit, context: Context, helper: Executor) -> None:
        self._candidate, self._fit, self._context, self._helper = candidate, fit, context, helper
        self.plan, self._private = candidate.solved(), candidate.private_constants()
        self.skipped: dict[Node, str] = {}

    def visit(self, graph: Graph, node: Node, exact: Runs, quantized: Runs) -> None:
        roles = definition_of(node).weights
        if not roles or (use := Use(node, roles.position)) not in self.plan.reads:
            return
        old, params = node.input(use.position), self.plan.reads[use].params
        if graph not in entry_graphs(self._candidate.model):
            self.skipped[node] = "it is in a body"
            return
        if not is_plain_float(old) or len(variables(node)) != 1:
            self.skipped[node] = "its weights are not a plain constant"
            return
        layer = Layer(graph, node, old, variables(node)[0], exact, quantized, self._helper)
        weights, is_own = old.value, old in self._private and params.dtype.is_integer
        if self._fit.weights and is_own and (problem := self._solved(layer, params)):
            weights, params = problem.view.weights(problem.matrices).astype(np.float32), problem.params
        weights = params.dequantize(params.quantize(weights))
        if self._fit.biases and (reason := self._fit.biases(layer, weights)) and not self._fit.weights:
            self.skipped[node] = reason
        if is_own:
            set_constant(graph, node, use.position, weights)
            self._candidate.plan.weight_params[node] = params
            del self.plan.reads[use]  # The interpreter need not round them again.

    def _solved(self, layer: Layer, params: QParams) -> Problem | None:
        def pair_in(run: int) -> tuple[Array, Array]:
            return layer.exact.read(layer.node, layer.source, run), layer.quantized.read(
                layer.node, layer.source, run
            )

        shapes = [frame[layer.source].shape for frame in layer.exact.frames]
        if not (as_matmul := definition_of(layer.node).as_matmul):
            return None
        view = as_matmul(layer.node, shapes[0])
        matrices = view.matrices(layer.weights.value)
        moments = (
            None
            if matrices.shape[1] > _MOST_FEATURES
            else gather_moments(view, shapes, pair_in, self._helper)
        )
        if moments is None or not np.isfinite(moments.inputs.sum() + moments.errors.sum()):
            return None
        problem = Problem(
            view, matrices, params, moments.damped(self._context.caution.damping), moments.errors
        )
        for step in self._fit.weights:
            problem = step(problem)
        return problem
