"""The part of a model's outputs whose error the accuracy methods try to reduce.

A final SOFTMAX or LOGISTIC hides the error of most samples and magnifies that of a few, so a few dozen
samples say little about it. The scores in front of it show the same error in every sample.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from quantizer._evaluation.errors import Energy
from quantizer._evaluation.heads import Head, heads_of
from quantizer._evaluation.sums import Slice
from quantizer._graph import EntryPoint, Node, Tensor
from quantizer._interpreter.floats import is_activation
from quantizer._numerics import Array
from quantizer._ops.curves import LOGISTIC_REACH

_SOFTMAX_REACH = 5.0  # Scores this far below the weakest winner do not count.


@dataclass(frozen=True)
class Scored:
    """What counts of the tensor at which one head is scored."""

    name: str
    low: float = -math.inf
    high: float = math.inf
    ignores_offset: bool = False
    energy: float = 0.0  # In a mean sample. Zero for a head that does not count.
    emphasis: tuple[tuple[Slice, float], ...] = ()  # Factors that make faint slices count like the whole.
    holds_boxes: bool = False  # And nothing else, so that a detector's boxes count in its place.
    are_logits: bool = False  # Of a language model, whose noise is twice its KL divergence.

    @classmethod
    def of(cls, head: Head, arrays: list[Array]) -> "Scored":
        node, scored = _squashing(head), cls(head.name)
        if node and node.op == "LOGISTIC":
            scored = cls(head.name, -LOGISTIC_REACH, LOGISTIC_REACH)
        elif node:
            weakest = min((float(rows.max(-1).min()) for rows in arrays if rows.size), default=-math.inf)
            scored = cls(
                head.name, weakest - _SOFTMAX_REACH / node.options.get("beta", 1.0), ignores_offset=True
            )
        energies = [Energy().add(seen := scored.visible(array), seen).signal for array in arrays]
        return replace(scored, energy=float(np.mean(energies or [0])))

    def visible(self, values: Array) -> Array:
        return self._centred(np.clip(values, self.low, self.high))

    def random_direction(self, values: Array, generator: np.random.Generator) -> Array:
        """The gradient of a sum of the visible values with random signs."""
        if self.are_logits:
            return _towards_drawn_tokens(values, generator)
        signs = generator.integers(0, 2, values.shape).astype(np.float32) * 2 - 1
        factors = np.ones_like(signs)
        for part, factor in self.emphasis:
            within = np.moveaxis(factors, part.axis, 0)[part.start : part.stop]
            np.maximum(within, factor, out=within)
        return np.asarray(self._centred(signs) * factors * ((values > self.low) & (values < self.high)))

    def _centred(self, values: Array) -> Array:
        return values - values.mean(-1, keepdims=True) if self.ignores_offset and values.size else values


def _towards_drawn_tokens(logits: Array, generator: np.random.Generator) -> Array:
    """The gradient of the loss of tokens that the model draws. Its square is the Fisher information."""
    odds = np.exp(logits - logits.max(-1, keepdims=True)).reshape(-1, logits.shape[-1])
    for row in odds:
        row /= row.sum()
        row[np.searchsorted(row[:-1].cumsum(dtype=np.float64), generator.random())] -= 1
    return np.asarray(odds.reshape(logits.shape))


def scored_tensors(entry: EntryPoint) -> list[Tensor]:
    """One for each of `scored_heads`."""
    return [node.input(0) if (node := _squashing(head)) else head.tensor for head in scored_heads(entry)]


def scored_heads(entry: EntryPoint) -> list[Head]:
    return [head for head in heads_of(entry) if not head.indices]


def _squashing(head: Head) -> Node | None:
    node = head.producer
    squashes = node and node.op in ("SOFTMAX", "LOGISTIC") and node.options.get("beta", 1.0) > 0
    return node if node and squashes and is_activation(node.input(0)) else None
