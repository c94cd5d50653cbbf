"""Tokens as the inputs of one signature."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._data.fitting import fitted_shape
from quantizer._data.text_inputs import TextInputs, text_inputs
from quantizer._errors import DataError
from quantizer._graph import EntryPoint, Port
from quantizer._numerics import Array

_MASKED = -1e9  # Added to the score of a place that must not be seen. The data may hold no infinity.


@dataclass(frozen=True)
class Feed:
    view: EntryPoint  # Without the inputs that are state.
    inputs: TextInputs
    has_state: bool

    @classmethod
    def of(cls, view: EntryPoint, *, has_state: bool) -> "Feed":
        if (inputs := text_inputs(view)) is None:
            names = ", ".join(repr(port.name) for port in view.inputs)
            raise DataError(f"text cannot feed this model, since it looks up no tokens from {names}")
        known = inputs.tokens, inputs.mask, inputs.types, inputs.positions, inputs.causal_mask
        if others := [repr(port.name) for at, port in enumerate(view.inputs) if at not in known]:
            raise DataError(
                f"text gives tokens, masks, token types and positions, but the model also takes "
                f"{', '.join(others[:4])}: give arrays for all inputs, or name its state with --state"
            )
        return cls(view, inputs, has_state)

    @property
    def length(self) -> int | None:
        """The number of tokens in one call, unless that is open."""
        size = self.view.inputs[self.inputs.tokens].tensor.dimensions[-1]
        return size if size > 0 else None

    @property
    def cache_size(self) -> int | None:
        """For how many tokens the KV cache has room, as its mask or its updates show."""
        if self.inputs.causal_mask is not None:
            return self.view.inputs[self.inputs.causal_mask].tensor.shape[-1]
        updates = (node for node in self.view.graph.nodes if node.op == "DYNAMIC_UPDATE_SLICE")
        pairs = (zip(node.input(0).shape, node.input(1).shape, strict=False) for node in updates)
        return max((whole for each in pairs for whole, part in each if whole != part), default=None)

    def arrays(
        self, ids: Sequence[int], types: Sequence[int] = (), *, pad: int = 0, start: int = 0
    ) -> list[Array]:
        """Padded at the end. `start` is the position of the first token."""
        inputs, length = self.inputs, self.length or len(ids)
        if (largest := max([*ids, pad])) >= inputs.vocabulary:
            raise DataError(
                f"the tokenizer gives the token {largest:,}, and the model knows only {inputs.vocabulary:,}: "
                "give the model's own tokenizer"
            )
        positions = np.arange(start, start + length)
        values: dict[int | None, Array] = {
            inputs.tokens: np.array([*ids, *[pad] * (length - len(ids))]),
            inputs.mask: np.arange(length) < len(ids),
            inputs.types: np.array([*types, *[0] * (length - len(types))]),
            inputs.positions: positions,
        }
        if inputs.causal_mask is not None:
            tensor = self.view.inputs[inputs.causal_mask].tensor
            is_seen = np.arange(tensor.shape[-1]) <= positions[None, None, :, None]
            is_real = tensor.is_quantized or tensor.dtype.numpy.kind == "f"
            values[inputs.causal_mask] = np.where(is_seen, 0, _MASKED) if is_real else is_seen
        return [_as_input(values[at], port) for at, port in enumerate(self.view.inputs)]


def _as_input(values: Array, port: Port) -> Array:
    tensor = port.tensor
    if (shape := fitted_shape(values.shape, port)) is None:
        raise DataError(f"text cannot feed the input {port.name!r}, which takes {list(tensor.dimensions)}")
    values = values.reshape(shape)
    if tensor.is_quantized:
        return tensor.params.quantize(values.astype(np.float32))
    if tensor.dtype.numpy.kind == "f":
        values = values.clip(float(np.finfo(tensor.dtype.numpy).min)) if values.dtype.kind == "f" else values
    return values.astype(tensor.dtype.numpy)
