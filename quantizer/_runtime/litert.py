"""LiteRT's interpreter: as the engine for a whole file, and as the backend for a region."""

import os
import sys
import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from quantizer._errors import ModelError
from quantizer._formats import Content, for_litert, write_model
from quantizer._graph import EntryPoint, Graph, Model, Node, Tensor
from quantizer._graph.garbage import make_room_for
from quantizer._graph.model import copy_node
from quantizer._graph.node import tensors_of
from quantizer._numerics import Array, DType, Shape
from quantizer._runtime.constants import expands_constant
from quantizer._runtime.control import MAX_ITERATIONS, has_state
from quantizer._runtime.guards import LOOP_STOPPED, guarded
from quantizer._runtime.partition import Placement, Region, Step

_stderr_lock = threading.Lock()


@contextmanager
def _without_banner() -> Iterator[None]:
    """LiteRT's native code announces XNNPACK on stderr, and has no switch for it."""
    with _stderr_lock, open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        if sys.__stderr__ is None:  # There is no console to keep quiet.
            yield
            return
        sys.__stderr__.flush()
        saved = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _refusal(error: Exception) -> ModelError:
    if all(word in str(error) for word in (LOOP_STOPPED, "FLOOR_DIV", "WHILE")):
        return ModelError(
            f"a loop did not end within the limit of {MAX_ITERATIONS:,} iterations, or divided by 0"
        )
    lines = [
        line for line in str(error).splitlines() if line.strip() and not line.startswith("See instructions")
    ]
    return ModelError(f"LiteRT cannot run the model: {' '.join(dict.fromkeys(lines))[:400]}")


class _Session:
    """An interpreter that follows the shapes of the inputs it is given."""

    def __init__(self, content: Content, threads: int, resolver: Any = OpResolverType.AUTO) -> None:
        try:
            self.interpreter = Interpreter(
                **for_litert(content), num_threads=threads, experimental_op_resolver_type=resolver
            )
            self._inputs = [detail["index"] for detail in self.interpreter.get_input_details()]
            self._outputs = [detail["index"] for detail in self.interpreter.get_output_details()]
        except (ValueError, RuntimeError) as error:
            raise _refusal(error) from error
        self._shapes: list[Shape] | None = None

    def run(self, inputs: Sequence[Array], lent: Container[int] = ()) -> list[Array]:
        """The outputs in the positions `lent` are not copied, and hold only until the next run."""
        interpreter = self.interpreter
        try:
            if (shapes := [value.shape for value in inputs]) != self._shapes:
                self._allocate(shapes)
            for index, value in zip(self._inputs, inputs, strict=True):
                if value.size:
                    interpreter.set_tensor(index, value)
            interpreter.invoke()
            return [self._read(index, is_lent=at in lent) for at, index in enumerate(self._outputs)]
        except (ValueError, RuntimeError) as error:
            raise _refusal(error) from error

    def _allocate(self, shapes: list[Shape]) -> None:
        self._shapes = None
        for detail, shape in zip(self.interpreter.get_input_details(), shapes, strict=True):
            if tuple(detail["shape"]) != shape:
                self.interpreter.resize_tensor_input(detail["index"], shape)
        with _without_banner():
            self.interpreter.allocate_tensors()
        self._shapes = shapes

    def _read(self, index: int, *, is_lent: bool) -> Array:
        try:
            return self._lend(index) if is_lent else np.asarray(self.interpreter.get_tensor(index))
        except ValueError:  # Empty tensors have no memory, and LiteRT will not return them.
            detail = self.interpreter.get_output_details()[self._outputs.index(index)]
            if 0 not in detail["shape"]:
                raise
            return np.zeros(detail["shape"], detail["dtype"])

    def _lend(self, index: int) -> Array:
        """LiteRT refuses to run while its own view is alive, as in a frame that Dask's profiler holds."""
        layout = self.interpreter.tensor(index)().__array_interface__
        return np.asarray(SimpleNamespace(__array_interface__=layout, owner=self.interpreter))


class LiteRTEngine:
    """Runs a file as LiteRT does by default, with XNNPACK."""

    def __init__(self, model: Model, content: Content, threads: int = 1, *, forgetful: bool = False) -> None:
        self._main = model.graphs[0]
        has_variables = any(tensor.is_variable for tensor in self._main.tensors)
        self._resets = forgetful and has_variables and not has_state(model)
        mended = guarded(model)
        self._session = _Session(content if mended is model else write_model(mended), threads)
        self.placements = [Placement(node, LiteRTBackend.name) for node in model.nodes()]

    def runner(self, entry: EntryPoint) -> Step:
        if entry.graph is not self._main:
            return partial(self._run_signature, entry)
        return self._run_from_zero if self._resets else self._session.run

    def _run_from_zero(self, inputs: Sequence[Array]) -> list[Array]:
        results = self._session.run(inputs)
        self._session.interpreter.reset_all_variables()  # LiteRT only allows it once the tensors exist.
        return results

    def _run_signature(self, entry: EntryPoint, inputs: Sequence[Array]) -> list[Array]:
        try:
            # Not kept: while it exists, LiteRT refuses to touch the first subgraph.
            with _without_banner():
                signature = self._session.interpreter.get_signature_runner(entry.key)
                results = signature(
                    **{port.name: value for port, value in zip(entry.inputs, inputs, strict=True)}
                )
        except (ValueError, RuntimeError) as error:
            raise _refusal(error) from error
        return [np.asarray(results[port.name]) for port in entry.outputs]


class LiteRTBackend:
    """Gives each region an interpreter of its own.

    With `exact`, regions with integer activations get the reference kernels and not XNNPACK.
    With `forgetful`, fused recurrent operators start from zero on every run, unless their model streams.
    Tensors that are `lent` come as views of its memory, for observers that keep nothing of them.
    """

    name = "litert"
    returns_copies = True

    def __init__(
        self, threads: int = 1, *, exact: bool = False, forgetful: bool = False, lent: Container[Tensor] = ()
    ) -> None:
        self._threads, self._exact, self._forgetful, self._lent = threads, exact, forgetful, lent

    def refusal(self, node: Node) -> str | None:
        return None

    def compile(self, region: Region) -> Step:
        session: _Session | None = None
        has_variables = any(tensor.is_variable for tensor in tensors_of(region.nodes))
        resets = self._forgetful and has_variables and not region.is_streaming
        own = set(region.nodes)  # What another region reads, it may keep.
        lent = {at for at, t in enumerate(region.outputs) if t in self._lent and own.issuperset(t.consumers)}

        def step(inputs: Sequence[Array]) -> list[Array]:
            nonlocal session
            if session is None:  # Stored shapes may be placeholders, so wait for real ones.
                session, outputs = self._first_run(region, inputs, lent)
                return outputs
            if resets:
                session.interpreter.reset_all_variables()
            return session.run(inputs, lent)

        return step if region.outputs or any(node.bodies for node in region.nodes) else lambda inputs: []

    def _first_run(
        self, region: Region, inputs: Sequence[Array], lent: Container[int]
    ) -> tuple[_Session, list[Array]]:
        make_room_for(model := model_of(region, [value.shape for value in inputs]))
        content = write_model(guarded(model))
        *preferred, last = self._resolvers(region)
        for resolver in preferred:
            try:
                session = _Session(content, self._threads, resolver)
                return session, session.run(inputs, lent)
            except ModelError:
                continue  # Each set of kernels lacks some that another has.
        session = _Session(content, self._threads, last)
        return session, session.run(inputs, lent)

    def _resolvers(self, region: Region) -> list[Any]:
        tensors = list(tensors_of(region.nodes))
        # The reference kernels get these two wrong without an error.
        trips_reference = any(tensor.scale_tensors for tensor in tensors) or any(
            node.op == "SUM" and node.output.is_quantized for node in region.nodes
        )
        plain, default = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, OpResolverType.AUTO
        if self._exact and any(tensor.is_quantized and not tensor.is_constant for tensor in tensors):
            return [plain, default] if trips_reference else [OpResolverType.BUILTIN_REF, plain, default]
        return [default, plain]


def lending_backend(model: Model) -> LiteRTBackend:
    """For an executor whose observers only look. A graph's outputs outlive its run, so those are copied."""
    tensors = {t for graph in model.graphs for t in graph.tensors if t.dtype is DType.FLOAT32}
    return LiteRTBackend(forgetful=True, lent=tensors.difference(*(graph.outputs for graph in model.graphs)))


def _with_expansions(nodes: Iterable[Node]) -> dict[Node, None]:
    """XNNPACK needs weights to be constant, so each region gets its own copy of their expansion."""
    ordered: dict[Node, None] = {}
    for node in nodes:
        producers = [t.producer for t in node.present_inputs if t.producer and expands_constant(t.producer)]
        ordered |= _with_expansions(producers) | {node: None}
    return ordered


def model_of(region: Region, input_shapes: list[Shape]) -> Model:
    nodes = _with_expansions(region.nodes)
    tensors = {tensor: tensor.clone() for tensor in tensors_of(nodes)}
    for tensor, shape in zip(region.inputs, input_shapes, strict=True):
        tensors[tensor].shape = shape
    graphs = [
        Graph(
            [tensors[tensor] for tensor in region.inputs],
            [tensors[tensor] for tensor in region.outputs],
            [copy_node(node, tensors) for node in nodes],
        )
    ]
    for graph in graphs:  # It grows while it is walked.
        called = dict.fromkeys(body for node in graph.nodes for body in node.called_graphs())
        graphs += [body for body in called if body not in graphs]
    return Model(graphs)
