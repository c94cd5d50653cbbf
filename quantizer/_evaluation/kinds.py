"""The kinds of output, and what a user would lose in each.

To add a kind, write a class like these and list it in KINDS. The first that takes an output judges it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np

from quantizer._evaluation.errors import decibels
from quantizer._evaluation.heads import Head
from quantizer._evaluation.sums import MOST_COLUMNS, Slice, Sums, TensorSums
from quantizer._numerics import Array
from quantizer._ops import Trait, has_trait, operators_with

# From these on, an output is ruined. They lie between files that are usable and files that are not.
_KL_OF_MANY_CLASSES, _KL_PER_NAT = 0.6, 0.15  # Few classes allow a share of the most that they can tell.
_KL_OF_CONFIDENCES = 0.2
VALUES_DB, _SLICE_DB = 3.0, 6.0
_READINGS_DB = 10.0  # A few numbers straight from a layer are worth a repair below this.
_WEAK_DB = 15.0  # A slice is worth a repair below this SQNR, if that is also this far below the whole.

_FLATTENED_DB, _LEAST_SPREAD = 2.0, 0.015  # For probabilities that vary by at least four 8-bit steps.
_KL_WORTH_A_REPAIR = 0.1  # About two points of top-1.
# A repair that stopped where the ruin ends would leave a poor file. This much more leaves a good one.
_GOOD_DB = 17.0

_FAINT_DB = 20.0  # A slice this far below the rest is in other units.
_DEAD, _PATTERN = 1e-10, 8  # Of a feature map: a share of the mean energy, and one channel in so many.
_LINEAR = operators_with(Trait.MULTIPLIES_MATRICES) | {"ADD", "SUB", "MUL"}


@dataclass(frozen=True)
class Loss:
    margin_db: float  # How far it is from needing a repair. Negative if it does.
    text: str
    part: Slice | None = None
    slack_db: float = 0.0  # By how much the margin may be missed before the output is ruined.
    good_db: float = _GOOD_DB  # The margin that a repair must reach.

    @property
    def is_ruin(self) -> bool:
        return self.margin_db + self.slack_db < 0


@dataclass(frozen=True)
class Finding:
    kind: str
    losses: list[Loss]  # Of the whole first, then of each slice that is far weaker or fainter than that.
    agreement: float | None = None  # In percent.
    kl: float | None = None  # In nats.


class Kind(Protocol):
    def __init__(self, head: Head) -> None: ...

    def add(self, wanted: Array, got: Array) -> None:
        """One sample, from the float model and from the quantized one."""

    def finding(self, sums: TensorSums) -> Finding | None:
        """None if the output turned out to be of another kind."""


def _divergence(wanted: Array, got: Array, floor: Array | float) -> Array:
    """The terms of the KL divergence. The floor keeps a probability that was rounded to zero finite."""
    p, q = np.maximum(wanted, 0) + floor, np.maximum(got, 0) + floor
    return np.asarray(p * np.log(p / q) - p + q)


def _flattening(sums: TensorSums) -> list[Loss]:
    """A model that is never sure has little KL to lose, even if its output has become a constant."""
    columns = sums.columns
    variation = float((columns.signal - columns.total**2 / np.maximum(columns.count, 1)).sum())
    if len(columns) > MOST_COLUMNS or variation <= _LEAST_SPREAD**2 * columns.count[0]:
        return []
    db = decibels(variation, float(sums.whole.noise[0]))
    return [Loss(db - _FLATTENED_DB, f"varies only {round(db)} dB above its noise")] * bool(
        columns.are_enough.all()
    )


def _kl_limit(classes: int) -> float:
    return min(_KL_OF_MANY_CLASSES, _KL_PER_NAT * math.log(classes))


def _softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


class _Choices:
    """What the kinds share that choose among classes."""

    def __init__(self) -> None:
        self._count, self._agreed, self._kl = 0, 0, 0.0

    def _result(
        self, kind: str, limit: float, more: Sequence[Loss] = (), *, is_choice: bool = True
    ) -> Finding:
        kl, agreement = (
            self._kl / max(self._count, 1),
            100 * self._agreed / self._count if self._count else 100,
        )
        text = (
            f"makes the float model's choice {agreement:.0f}% of the time, with a KL divergence of {kl:.2f}"
        )
        slack = max(decibels(limit, _KL_WORTH_A_REPAIR), 0) if is_choice else 0
        loss = Loss(decibels(limit, kl) - slack, text, slack_db=slack, good_db=_GOOD_DB - slack)
        return Finding(kind, [loss, *more], round(agreement, 2), round(kl, 5))

    def _add_rows(self, wanted: Array, got: Array) -> None:
        self._count += wanted[..., 0].size
        self._agreed += int(np.sum(wanted.argmax(-1) == got.argmax(-1)))
        self._kl += float(_divergence(wanted, got, wanted.max(-1, keepdims=True) / 128).sum())


class Probabilities(_Choices):
    """One distribution over classes or tokens in each row."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self._is_log = head.producer is not None and head.producer.op == "LOG_SOFTMAX"
        self._fits, self._classes = True, 0

    def add(self, wanted: Array, got: Array) -> None:
        if self._fits and wanted.size:
            wanted, got = (np.exp(np.minimum(each, 0)) if self._is_log else each for each in (wanted, got))
            self._classes = wanted.shape[-1]
            self._fits = wanted.min() >= 0 and np.allclose(wanted.sum(-1), 1, atol=1e-3)
            if self._fits:
                self._add_rows(wanted, got)

    def finding(self, sums: TensorSums) -> Finding | None:
        if not self._fits or self._classes < 2:
            return None
        return self._result(
            "probabilities", _kl_limit(self._classes), [] if self._is_log else _flattening(sums)
        )


class Logits(_Choices):
    """Scores for classes or tokens, straight from a layer. No file says so, so the values must look it."""

    _LARGEST = 200.0
    _LEAST_LEAD = 2.0  # Of a row's best score over its mean. With less, a softmax would say little.
    _MOST_UNEVEN = 100.0  # The ratio of the columns' variances.

    def __init__(self, head: Head) -> None:
        super().__init__()
        self._fits = head.producer is not None and (
            has_trait(head.producer, Trait.MULTIPLIES_MATRICES) or head.producer.op == "ADD"
        )
        self._fits &= head.producer is not None and not head.producer.options.get("fused_activation_function")
        self._lead, self._classes, self._winners = 0.0, 0, set[int]()

    def add(self, wanted: Array, got: Array) -> None:
        if self._fits and wanted.size:
            self._classes = wanted.shape[-1]
            self._fits = self._classes > 1 and np.abs(wanted).max() < self._LARGEST
            self._lead += float((wanted.max(-1) - wanted.mean(-1)).sum())
            self._winners.update(wanted.argmax(-1).ravel().tolist())
            self._add_rows(_softmax(wanted), _softmax(got))

    def finding(self, sums: TensorSums) -> Finding | None:
        columns = sums.columns
        variation, means = columns.variation, columns.total / np.maximum(columns.count, 1)
        # In a regression, the columns differ more in their means or their units than the samples do.
        is_like_scores = (
            self._lead > self._LEAST_LEAD * self._count
            and len(self._winners) > 1
            and variation.max() < self._MOST_UNEVEN * variation.min()
            and means.var() < 2 * variation.sum() / max(columns.count.sum(), 1)
        )
        if not (self._fits and is_like_scores):
            return None
        return self._result("logits", _kl_limit(self._classes))


class Confidences(_Choices):
    """Independent probabilities from a LOGISTIC: labels, a mask, or a detector's scores."""

    _NOTICED = 0.1  # Most are background, and below this nobody acts on them.

    def __init__(self, head: Head) -> None:
        super().__init__()
        self._fits = head.origins == {"LOGISTIC"}

    def add(self, wanted: Array, got: Array) -> None:
        if self._fits:
            noticed = np.maximum(wanted, got) > self._NOTICED
            if noticed.any():
                self._add_rows(*(np.stack([each[noticed], 1 - each[noticed]], -1) for each in (wanted, got)))
            else:
                self._count, self._agreed = self._count + 1, self._agreed + 1

    def finding(self, sums: TensorSums) -> Finding | None:
        if not self._fits:
            return None
        return self._result("confidences", _KL_OF_CONFIDENCES, _flattening(sums), is_choice=False)


class Values:
    """A regression, an embedding or an image. It is judged as a whole, and by its slices."""

    def __init__(self, head: Head) -> None:
        # With nothing lost, a curve may sit at its end, and a feature map have constant or dead channels.
        self._is_map, self._is_linear = len(head.tensor.shape) > 3, head.origins <= _LINEAR
        self._offset_share = 0 if self._is_linear and not self._is_map else 1e-2
        self._may_hold_scores = "LOGISTIC" in head.origins
        self._last_axis = len(head.tensor.shape) - 1

    def add(self, wanted: Array, got: Array) -> None:
        """The sums hold all that is needed."""

    def finding(self, sums: TensorSums) -> Finding:
        columns = sums.columns
        whole_db = decibels(float(self._varying(columns).sum()), float(sums.whole.noise[0]))
        is_readings = self._is_linear and not self._is_map and len(columns) <= MOST_COLUMNS
        slack = (_READINGS_DB - VALUES_DB) * is_readings
        text = f"varies only {round(whole_db)} dB above its noise"
        losses = [Loss(whole_db - VALUES_DB - slack, text, slack_db=slack, good_db=_GOOD_DB - slack)]
        # A normalized embedding is one direction, in which no column means anything alone.
        is_direction = len(columns) > 1 and math.isclose(columns.signal.sum(), columns.count[0], rel_tol=1e-3)
        if whole_db > VALUES_DB and not is_direction:
            for axis in sums.axes:
                losses += self._slices(sums, axis, whole_db)
        return Finding("values", losses)

    def _slices(self, sums: TensorSums, axis: int, whole_db: float) -> Iterator[Loss]:
        along = sums.axes[axis]
        is_short = len(along) <= MOST_COLUMNS
        # Each column of a last layer may be a quantity of its own, however many there are.
        are_apart = is_short or (self._is_linear and axis == self._last_axis)
        limit = max(min(whole_db - _WEAK_DB, _WEAK_DB), VALUES_DB if is_short else -math.inf)
        signal = self._varying(along) if are_apart else along.signal
        # An index that is mostly zero, as behind a RELU, has too little in it to be judged alone.
        counts = (along.nonzero > along.count / (2 if self._is_map else 5)) & ~self._are_good_scores(along)
        counts &= along.signal > _DEAD * self._is_map * along.signal.mean()
        is_weak = counts & (along.noise > signal * 10 ** (-limit / 10))
        is_faint = counts & (signal < signal.mean() * 10 ** (-_FAINT_DB / 10))
        # Among many, one may be zero by design, like the depth of a root joint. A map may have a few.
        if not is_short:
            are_apart &= int((is_weak | is_faint).sum()) > (len(along) / _PATTERN if self._is_map else 1)
        parts = chain(*(sums.slices(axis, marked, are_apart=are_apart) for marked in (is_weak, is_faint)))
        for part in {str(part): part for part in parts}.values():
            signals, noises = signal[part.start : part.stop], part.sums.noise
            db = min(map(decibels, signals, noises)) if are_apart else decibels(signals.sum(), noises.sum())
            yield Loss(db - limit, f"has only {round(db)} dB in {part}", part, max(limit - _SLICE_DB, 0))

    def _varying(self, sums: Sums) -> Array:
        return np.asarray(sums.variation + self._offset_share * sums.signal)

    def _are_good_scores(self, sums: Sums) -> Array:
        """A class that these samples lack has scores near zero, where a few 256ths lose nothing."""
        is_small = sums.signal <= sums.total
        return np.asarray(self._may_hold_scores & is_small & (sums.largest_error < 1 / 64))


KINDS: tuple[type[Kind], ...] = (Probabilities, Confidences, Logits, Values)
