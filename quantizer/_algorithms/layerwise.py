"""Layer-wise reconstruction: fits the layers in graph order, so each makes up for those before it."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from quantizer._algorithms.algorithm import Applied
from quantizer._algorithms.analysis.attention import Attention
from quantizer._algorithms.analysis.moments import Moments, Pairs, Shares, gather_moments
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import FITTING_WORK, Context
from quantizer._graph import Buffer, Graph, Node, Tensor, Use
from quantizer._interpreter.lockstep import Runs, interpret
from quantizer._interpreter.rounding import rounded
from quantizer._numerics import Array, QParams
from quantizer._ops import definition_of
from quantizer._ops.matmul_views import BlockView, MatmulView
from quantizer._passes.editing import is_plain_float
from quantizer._runtime.constants import is_static

_log = logging.getLogger(__name__)
_UNREACHED = "no sample reaches it"
NOT_FINITE = "its inputs hold values that are not finite"
# The size of one Hessian, and of all those of shared weights, which are held at once. Beyond that only
# blocks along the diagonal are kept, and each block of features makes up for its own errors.
_MOST_PRODUCTS, _MOST_SHARED_PRODUCTS, _LARGEST_BLOCK = 4608**2, 2**27, 1024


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
    position: int  # Of its weights.
    source: Tensor
    bias: Use | None  # None if it has no place for one that we could set.
    exact: Runs
    quantized: Runs
    helper: Executor  # A second thread.
    shares: Shares


@dataclass(frozen=True)
class Fit:
    """The `apply` of a method that works layer by layer. Several add up to one, which takes one pass."""

    weights: tuple[Callable[[Problem], Problem], ...] = ()
    biases: Callable[[Layer, Array], str | None] | None = None  # Takes the rounded weights. Says why not.
    adds_biases: bool = False  # To the layers that have none, which makes the file larger.
    spares: frozenset[Buffer | None] = frozenset()  # Weights that are not worth the memory.
    # The signatures compute alike, as prefill and decode do, so the first to use some weights decides them.
    trusts_first_signature: bool = False

    def __add__(self, other: "Fit") -> "Fit":
        weights = tuple(dict.fromkeys(self.weights + other.weights))
        return Fit(
            weights,
            self.biases or other.biases,
            self.adds_biases or other.adds_biases,
            self.spares | other.spares,
            self.trusts_first_signature or other.trusts_first_signature,
        )

    def __call__(self, candidate: Candidate, context: Context) -> Applied:
        if self == Fit():
            return Applied(None)
        fitted = candidate.copy()
        with (
            ThreadPoolExecutor(1, initializer=np.seterr, initargs=("ignore",)) as helper,
            np.errstate(all="ignore"),
        ):
            return Applied(fitted, _Fitter(fitted, self, context, helper).run())


@dataclass(eq=False)
class _Matrix:
    """Weights as the file stores them: once, for all their uses. They are one problem."""

    values: Array
    params: QParams
    uses: list[Use] = field(default_factory=list)
    refusal: str = ""  # Why they stay as they are.
    measured: tuple[MatmulView, Moments] | None = None  # Summed over the uses so far.
    unmeasured: int = 0
    rounded: Buffer | None = None
    tensors: dict[Tensor, Tensor] = field(default_factory=dict)  # Those that hold `rounded`, by the old ones.


class _Fitter:
    def __init__(self, candidate: Candidate, fit: Fit, context: Context, helper: Executor) -> None:
        self._candidate, self._fit, self._context, self._helper = candidate, fit, context, helper
        self._samples = context.samples[: context.affordable(FITTING_WORK)]
        self._attention = context.boxes and Attention(candidate.model, self._samples, context.boxes.detector)
        self._plan, self._skipped, self._done = candidate.solved(), dict[Node, str](), 0
        self._uses = {node: use for node in candidate.model.nodes() if (use := self._weights_use(node))}
        self._matrices: dict[Node, _Matrix] = {}
        stored: dict[object, _Matrix] = {}
        for use, (params, _) in self._plan.reads.items():
            if is_plain_float(tensor := use.node.input(use.position)) and tensor.buffer not in fit.spares:
                matrix = stored.setdefault(
                    (tensor.buffer, tensor.shape, params), _Matrix(tensor.value, params)
                )
                matrix.uses.append(use)
                matrix.unmeasured += 1
                if self._uses.get(use.node) != use:
                    matrix.refusal = f"it shares its weights with {use.node.op}"
                    continue
                self._matrices[use.node] = matrix
                if not params.dtype.is_integer:
                    matrix.refusal = f"its weights are {params.dtype}"
        self._graphs = {node: graph for graph in candidate.model.graphs for node in graph.nodes}
        for matrix in stored.values() if fit.trusts_first_signature else ():
            if len({self._graphs[use.node] for use in matrix.uses}) == len(matrix.uses):
                matrix.unmeasured = 1
        self._shared = {each for each in self._matrices.values() if each.unmeasured > 1 and not each.refusal}

    def run(self) -> dict[Node, str]:
        """Gives the skipped layers. Shared weights take a pass of their own, since all their uses count."""
        model, samples = self._candidate.model, self._samples
        self._skipped |= dict.fromkeys(self._matrices, _UNREACHED)
        if self._shared and self._fit.weights:
            interpret(model, samples, None, self._measure_shared, self._matrices)
        interpret(model, samples, self._plan, self._fit_layer, self._matrices)
        for node, matrix in self._matrices.items():  # Or the file would hold their weights twice.
            if (
                self._skipped.get(node) == _UNREACHED
                and matrix.rounded
                and self._fit.weights
                and not matrix.refusal
            ):
                self._store(node, self._rounded(matrix, node.input(self._uses[node].position)))
                del self._skipped[node]
        return self._skipped

    def _weights_use(self, node: Node) -> Use | None:
        """For a layer whose weights get rounded."""
        definition = definition_of(node)
        if not definition.as_matmul:
            return None
        positions = [definition.weights.position] if definition.weights else definition.data_positions(node)
        uses = [Use(node, at) for at in positions if definition.weights or is_static(node.input(at))]
        if not uses or uses[-1] not in self._plan.reads:
            return None
        if is_plain_float(node.input(uses[-1].position)) and not is_static(_source(uses[-1])):
            return uses[-1]
        self._skipped[node] = "it does not multiply an activation by plain constant weights"
        return None

    def _layer(self, graph: Graph, node: Node, exact: Runs, quantized: Runs) -> Layer:
        use = self._uses[node]
        bias = _bias_use(graph, use) if self._fit.biases else None
        if bias and not (self._fit.adds_biases or bias.node.optional_input(bias.position)):
            bias = None

        def shares(run: int) -> Array | None:
            attention = self._attention
            return (
                attention.shares(run, node.output.shape) if attention and graph is attention.graph else None
            )

        return Layer(graph, node, use.position, _source(use), bias, exact, quantized, self._helper, shares)

    def _measure_shared(self, graph: Graph, node: Node, exact: Runs, quantized: Runs) -> None:
        """The layers in front are not fitted yet, so only the rounding of the layer's own input counts."""
        if self._matrices.get(node) in self._shared:
            layer = self._layer(graph, node, exact, exact)
            read = self._plan.reads.get(Use(node, node.inputs.index(layer.source)))

            def pair_in(run: int) -> tuple[Array, Array]:
                values = exact.read(node, layer.source, run)
                return values, rounded(values, read.params) if read else values

            self._measure(layer, pair_in, min(_MOST_PRODUCTS, _MOST_SHARED_PRODUCTS // len(self._shared)))

    def _measure(self, layer: Layer, pair_in: Pairs, most_products: int) -> None:
        matrix, as_matmul = self._matrices[layer.node], definition_of(layer.node).as_matmul
        assert as_matmul
        shapes = [frame[layer.source].shape for frame in layer.exact.frames]
        view = as_matmul(layer.node, shapes[0])
        if (features := view.matrices(matrix.values).shape[1]) ** 2 > most_products:
            view = BlockView(view, features, min(max(most_products // features, 1), _LARGEST_BLOCK))
        matrices = view.matrices(matrix.values)
        if (moments := gather_moments(view, matrices, shapes, pair_in, layer.shares, self._helper)) is None:
            return
        moments = moments.about_zero(is_mean_corrected=layer.bias is not None)
        if not np.isfinite(moments.inputs.sum() + moments.errors.sum()):
            matrix.refusal = NOT_FINITE
        elif matrix.measured and not np.array_equal(matrices, matrix.measured[0].matrices(matrix.values)):
            matrix.refusal = "another layer reads its weights in another order"
        else:
            matrix.measured = view, matrix.measured[1] + moments if matrix.measured else moments
            matrix.unmeasured -= 1

    def _fit_layer(self, graph: Graph, node: Node, exact: Runs, quantized: Runs) -> None:
        matrix, layer = self._matrices[node], self._layer(graph, node, exact, quantized)
        bar = "Fitting", self._done, len(self._matrices), "layers"
        _log.debug("%s: %d of %d %s", *bar, extra={"bar": bar})
        self._done += 1

        def pair_in(run: int) -> tuple[Array, Array]:
            return exact.read(node, layer.source, run), quantized.read(node, layer.source, run)

        if self._fit.weights and not (matrix.refusal or matrix.rounded or matrix in self._shared):
            self._measure(layer, pair_in, _MOST_PRODUCTS)
        if self._fit.weights and matrix.unmeasured and not matrix.refusal:
            matrix.refusal = "no sample gives values to it, or to a layer that shares its weights"
        weights = self._rounded(matrix, node.input(layer.position))
        bias_refusal = self._fit.biases(layer, weights.value) if self._fit.biases else None
        if reason := matrix.refusal if self._fit.weights else bias_refusal:
            self._skipped[node] = reason
        else:
            del self._skipped[node]
        if not matrix.refusal and (self._fit.weights or len(matrix.uses) == 1):
            self._store(node, weights)

    def _store(self, node: Node, weights: Tensor) -> None:
        use, params = self._uses[node], self._matrices[node].params
        self._graphs[node].set_input(node, use.position, weights)
        self._candidate.plan.weight_params[node] = params
        # They are on the grid now, which may have been stretched.
        self._plan.reads[use] = self._plan.reads[use]._replace(params=replace(params, is_balanced=False))

    def _rounded(self, matrix: _Matrix, old: Tensor) -> Tensor:
        """The first use of a matrix solves its problem, and the others get the same buffer."""
        if matrix.rounded is None:
            weights = matrix.values
            if matrix.measured and not matrix.refusal:
                (view, moments), matrix.measured = matrix.measured, None
                hessian = moments.damped(self._context.caution.damping)
                problem = Problem(view, view.matrices(weights), matrix.params, hessian, moments.errors)
                for step in self._fit.weights:
                    problem = step(problem)
                weights, matrix.params = view.weights(problem.matrices).astype(np.float32), problem.params
            matrix.rounded = Buffer.of(matrix.params.round(weights), old.dtype)
        name = old.name if set(old.uses) <= set(matrix.uses) else f"{old.name}/fitted"
        return matrix.tensors.setdefault(old, Tensor(name, old.dtype, old.shape, buffer=matrix.rounded))


def _source(weights: Use) -> Tensor:
    node = weights.node
    return next(node.input(at) for at in definition_of(node).data_positions(node) if at != weights.position)


def _bias_use(graph: Graph, weights: Use) -> Use | None:
    """Where a bias for each channel is or can be. A product without one may have it in the ADD behind it."""
    node, shape = weights.node, weights.node.input(weights.position).shape
    if roles := definition_of(node).weights:
        bias = node.optional_input(roles.bias_position)
        return Use(node, roles.bias_position) if bias is None or is_plain_float(bias) else None
    if weights.position == 1 and len(shape) == 2 and graph.consumer_count(node.output) == 1:
        for reader, at in node.output.uses:
            bias = reader.input(1 - at) if reader.op == "ADD" else None
            if bias and is_plain_float(bias) and bias.shape == node.output.dimensions[-1:]:
                return Use(reader, 1 - at)
    return None
