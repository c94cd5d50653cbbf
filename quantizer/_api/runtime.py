"""Running a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from quantizer._api.model import ModelSource, open_model
from quantizer._errors import DataError, OptionError, check_choice
from quantizer._files import StrPath
from quantizer._graph import EntryPoint, Port, entry_points
from quantizer._numerics import Array
from quantizer._runtime import choose_device, open_engine
from quantizer._runtime.partition import Step, StepByShape

if TYPE_CHECKING:
    from quantizer._runtime.profile import ExecutionPlan


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one operator runs: "generated", "numpy", "control", "litert" or "accelerator"."""

    operator: str
    output: str
    backend: str
    reason: str  # Why it does not run in the device's fastest kernels.


class _Outputs(dict[str, Array]):
    """Keyed by the signature's names. The tensors' own names work for look-ups too."""

    __slots__ = ("aliases",)
    aliases: dict[str, str]

    def __missing__(self, name: str) -> Array:
        if name not in self.aliases:
            raise KeyError(name)
        return self[self.aliases[name]]


_Inputs = Mapping[str, ArrayLike] | Sequence[ArrayLike] | Array


def _caller(entry: EntryPoint, step: Step) -> Callable[[_Inputs], dict[str, Array]]:
    names, aliases = (
        [port.name for port in entry.outputs],
        {port.tensor.name: port.name for port in entry.outputs},
    )

    def call(inputs: _Inputs) -> dict[str, Array]:
        results = step(list(map(_checked, _in_order(inputs, entry), entry.inputs)))
        outputs = _Outputs(zip(names, results, strict=True))
        outputs.aliases = aliases
        return outputs

    if not isinstance(step, StepByShape) or (len(entry.inputs), len(names)) != (1, 1):
        return call
    (port,), (name,) = entry.inputs, names
    key, shape, dtype = port.name, port.tensor.shape, port.tensor.dtype.numpy
    compiled: Step | None = None

    def quick_call(inputs: Any) -> dict[str, Array]:
        """A small model runs in microseconds, so the usual call skips every step that it can."""
        nonlocal compiled
        kind = type(inputs)
        value = (
            (inputs[0] if kind is list else inputs.get(key))
            if kind in (list, dict) and len(inputs) == 1
            else None
        )
        if type(value) is not np.ndarray or value.shape != shape or value.dtype is not dtype:
            return call(inputs)
        compiled, outputs = compiled or step.for_shapes(shape), _Outputs()
        outputs.aliases, outputs[name] = aliases, compiled((value,))[0]
        return outputs

    return quick_call


class Runtime:
    """Runs a TFLite model. Integer results equal those of LiteRT's reference kernels.

    `device` is "cpu" (generated kernels, then NumPy), "reference" (NumPy) or "litert" (XNNPACK).
    The first two hand other operators to LiteRT, and `placements` lists them; `strict` raises instead.
    A target's name or profile runs its simulator, and `placements` says what fell to the CPU, and why.
    With `rounding="micro"`, the results of our own kernels equal those of tflite-micro instead.
    It defaults to the target's own, or else to "reference".
    With `reset_sequences`, a fused LSTM or RNN that takes a whole sequence starts each run from zero.
    Use one Runtime from one thread at a time.
    """

    def __init__(
        self,
        model: ModelSource,
        device: StrPath = "cpu",
        threads: int = 1,
        rounding: str | None = None,
        strict: bool = False,
        *,
        reset_sequences: bool = False,
    ) -> None:
        chosen = choose_device(device)
        if rounding is not None:
            check_choice("rounding", rounding, ("reference", "micro"))
        if not isinstance(threads, int) or threads < 1:
            raise OptionError(f"threads must be a whole number of at least 1, not {threads!r}")
        if strict and device == "litert":
            raise OptionError("strict hands nothing to LiteRT, so it cannot go with the litert device")
        if rounding == "micro" and device == "litert":
            raise OptionError("LiteRT has its own rounding, so micro cannot go with the litert device")
        loaded = open_model(model)
        module = loaded.module.copy()
        self._module, self._entries, self._threads = module, entry_points(module), threads
        self._engine = open_engine(
            module, loaded.content, chosen, threads, strict, rounding, forgetful=reset_sequences
        )
        self._calls = {entry.key: _caller(entry, self._engine.runner(entry)) for entry in self._entries}
        self._calls[None] = self._calls[self._entries[0].key]

    @property
    def placements(self) -> list[Placement]:
        return [
            Placement(operator=each.node.op, output=each.node.name, backend=each.backend, reason=each.reason)
            for each in self._engine.placements
        ]

    def run(
        self, inputs: Mapping[str, ArrayLike] | Sequence[ArrayLike] | Array, *, signature: str | None = None
    ) -> dict[str, Array]:
        """Take arrays by name, or as a list in input order. Give the outputs by name, in their order.

        Quantized inputs and outputs are integers, as in LiteRT. Variables keep their state between calls.
        """
        return (self._calls.get(signature) or self._calls[self._entry(signature).key])(inputs)

    def _plan(self, inputs: Sequence[Array], signature: str | None, *, timed: bool) -> "ExecutionPlan":
        from quantizer._runtime.profile import trace_plan

        return trace_plan(self._module, self._entry(signature), inputs, self._threads, timed=timed)

    def _entry(self, signature: str | None) -> EntryPoint:
        for entry in self._entries:
            if signature in (None, entry.key):
                return entry
        keys = ", ".join(repr(entry.key) for entry in self._entries if entry.key is not None)
        raise OptionError(f"the model has no signature {signature!r}; it has {keys or 'none'}")


def _in_order(
    inputs: Mapping[str, ArrayLike] | Sequence[ArrayLike] | Array, entry: EntryPoint
) -> list[ArrayLike]:
    values: list[ArrayLike]
    if isinstance(inputs, Mapping):
        values = [inputs[name] for port in entry.inputs if (name := port.name_in(inputs)) is not None]
        if len(values) == len(inputs) == len(entry.inputs):
            return values
        given = ", ".join(map(repr, inputs))
    else:
        values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
        if len(values) == len(entry.inputs):
            return values
        given = f"{len(values)} arrays"
    raise DataError(
        f"the model takes {', '.join(repr(port.name) for port in entry.inputs)}, but got {given or 'nothing'}"
    )


def _checked(value: ArrayLike, port: Port) -> Array:
    array, tensor = np.asarray(value), port.tensor
    if array.shape != tensor.shape and not port.accepts(array.shape):
        raise DataError(
            f"input {port.name!r} takes the shape {list(tensor.dimensions)}, not {list(array.shape)}"
        )
    if array.dtype == tensor.dtype.numpy or not tensor.dtype.has_numpy:
        return array
    if array.dtype.kind in "biuf" and tensor.dtype.numpy.kind == "f":
        return array.astype(tensor.dtype.numpy)
    if array.dtype.kind in "biu" and np.array_equal(array, converted := array.astype(tensor.dtype.numpy)):
        return converted
    expected = f"quantized values ({tensor.qparams})" if tensor.is_quantized else f"{tensor.dtype} values"
    raise DataError(f"input {port.name!r} takes {expected}, and these {array.dtype} values are not")
