"""Embeddings, whose use is to find a sample's nearest neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._evaluation.tasks.task import Label, Task, weighted_ratio
from quantizer._numerics import Array

_NEIGHBOURS = 10
_GALLERY = 2048  # More samples are searched in groups of at most this many, so that time stays linear.

Record = tuple[Array, Array | str]  # A direction, and the float model's or a class.


@dataclass(frozen=True)
class Embedding(Task):
    name = "embedding"

    position: int

    def predict(self, outputs: Sequence[Array]) -> Array:
        vector = np.nan_to_num(outputs[self.position].ravel().astype(np.float32))
        return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-30))

    def truth(self, label: Label, prediction: Array) -> str | None:
        values = label.array()
        return None if label.given is None else str(label.given if values is None else values.tolist())

    def record(self, prediction: Array, truth: Array | str) -> Record:
        return prediction, truth

    def figures(self, records: Sequence[Record], weights: Array) -> dict[str, Array]:
        vectors, truths = map(np.array, zip(*records, strict=True))
        if truths.dtype.kind == "U":  # A sample that is alone in its class has nobody to find.
            _, classes, sizes = np.unique(truths, return_inverse=True, return_counts=True)
            counts = (sizes[classes] > 1) & (len(sizes) > 1)
            hits = (classes[_nearest(vectors, 1)[:, 0]] == classes) & counts
            return {"recall1": 100 * weighted_ratio(list(zip(hits, counts, strict=True)), weights)}
        count = min(_NEIGHBOURS, max(len(records) // 10, 1))
        kept = (_nearest(vectors, count)[:, :, None] == _nearest(truths, count)[:, None]).sum((1, 2))
        return {
            "neighbour_recall": 100
            * weighted_ratio([(each, count * (len(kept) > 2)) for each in kept], weights),
            "cosine": weighted_ratio([(each, 1) for each in (vectors * truths).sum(1)], weights),
        }

    def loss(self, wanted: Array, got: Array) -> tuple[float, str]:
        return 1 - float(wanted @ got), f"cosine {wanted @ got:.4f}"


def _nearest(vectors: Array, count: int) -> Array:
    """The positions of each one's nearest others."""
    found, groups = np.zeros((len(vectors), count), np.intp), -(-len(vectors) // _GALLERY)
    for first in range(groups):
        group = np.arange(first, len(vectors), groups)  # The data may be sorted by class.
        similarity = vectors[group] @ vectors[group].T
        np.fill_diagonal(similarity, -np.inf)
        found[group] = group[np.argsort(-similarity, axis=1, kind="stable")[:, :count]]
    return found
