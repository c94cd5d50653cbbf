"""Language models, whose use is to tell the next token."""

from collections.abc import Sequence
from typing import Any

from quantizer._data import Sample
from quantizer._evaluation.errors import decibels
from quantizer._evaluation.language import TokenSums, perplexity
from quantizer._evaluation.runner import Runner
from quantizer._evaluation.tasks.task import Label, Task, weighted_ratio
from quantizer._numerics import Array

_NEXT_TOKENS = "the next tokens"

Record = tuple[float, ...]  # A loss and its targets, or else the agreements, a divergence and their places.


class Language(Task):
    """Logits are too large to keep, so a prediction is already their sums against the float model's."""

    name = "language"

    def __init__(self, reference: Runner, models: int) -> None:
        self._scorers = [reference.token_scorer() for _ in range(models)]
        self.vocabulary = min(inputs.vocabulary for inputs in reference.language.values())

    def predictions(self, sample: Sample, outputs: Sequence[Sequence[Array]]) -> list[Any]:
        found = [
            each.score(sample, outputs[0], own) for each, own in zip(self._scorers, outputs, strict=True)
        ]
        return found if found[0] and found[0].places else []

    def truth(self, label: Label, prediction: TokenSums) -> str | None:
        return _NEXT_TOKENS if prediction.targets else None

    def record(self, prediction: TokenSums, truth: TokenSums | str) -> Record:
        if truth == _NEXT_TOKENS:
            return prediction.loss, prediction.targets
        return prediction.agreed, prediction.kl, prediction.places

    def figures(self, records: Sequence[Record], weights: Array) -> dict[str, Array]:
        def mean(at: int) -> Array:
            return weighted_ratio([(each[at], each[-1]) for each in records], weights)

        if len(records[0]) == 2:
            return {"perplexity": perplexity(mean(0))}
        return {"agreement": 100 * mean(0), "kl": mean(1)}

    def loss(self, wanted: TokenSums, got: TokenSums) -> tuple[float, str]:
        return got.kl / got.places, f"KL {got.kl / got.places:.2g}"

    def sqnr_db(self, got: TokenSums, pairs: Any) -> float:
        return decibels(got.signal, got.noise)
