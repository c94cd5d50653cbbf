"""How unlike its training data a model finds some images, in each normalization.

A misfit is a negative log-likelihood, of which only differences count. The weights of its terms were fitted
by logistic regression on models whose normalization is known, and rounded: see docs/normalization.md.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._calibration.responses import Response, ResponseMeter
from quantizer._data.conventions import Convention
from quantizer._numerics import Array

_DEPTH = (
    10  # Layers over which the weight falls to 1/e. Deep ones tell more of the subject than of the scale.
)
_FEWEST_CHANNELS = 4
_FLOOR = 0.02  # Under logarithms, so that no single layer decides.
_TINY = 1e-20
_USUAL_LOGIT_SPREAD = 3.0
_EXPLOSION = 4  # How many times faster than the first layer's peak a later one's must grow.
_ENOUGH_SAMPLES = _ENOUGH_LAYERS = 8


@dataclass(frozen=True)
class Misfits:
    by_convention: dict[Convention, float]
    evidence: str  # What told most, in words.
    is_weak: bool  # There was neither batch normalization nor class scores.


@dataclass(frozen=True)
class _Channels:
    """Of one layer, over all samples."""

    mean: Array
    std: Array

    @classmethod
    def of(cls, moments: Sequence[Array]) -> "_Channels":
        means, variances = np.stack(moments, axis=1)
        return cls(means.mean(0), np.sqrt(variances.mean(0) + means.var(0)))

    @property
    def are_alive(self) -> Array:
        return np.asarray((self.std > np.percentile(self.std, 90) / 100) & (abs(self.mean) < 10 * self.std))


@dataclass(frozen=True)
class _Signs:
    """Each is lowest on the data of training."""

    unevenness: float  # Training leaves the channels of a layer with similar sizes.
    offset: float  # A folded batch normalization has a bias that cancels each channel's mean,
    scale: float  # and leaves a deviation near 1.


def misfits(meter: ResponseMeter, responses: Mapping[Convention, Sequence[Response]]) -> Misfits:
    """A normalization that makes the model overflow is left out."""
    responses = {key: own for key, own in responses.items() if all(map(_is_finite, own))}
    if not responses:
        return Misfits({}, "", is_weak=True)
    layers = {
        key: [_Channels.of(moments) for moments in zip(*(each.layers for each in own), strict=True)]
        for key, own in responses.items()
    }
    # Pruned and dead channels are so in every normalization, and tell nothing.
    alive = [np.any([each.are_alive for each in same], axis=0) for same in zip(*layers.values(), strict=True)]
    signs = {key: _signs(own, alive, meter.biases) for key, own in layers.items()}
    # How sure it is that the model has any. In a few layers, biases cancel a little by chance.
    cancelling = -min(each.offset for each in signs.values()) - 0.8 / max(len(alive), 1)
    batch_norm = float(np.clip((cancelling - 0.08) / 0.2, 0, 1))
    logits = _logits(responses, are_logits=meter.has_logits)

    # A few plain layers tell little but the order of magnitude, and one class against another little more.
    has_classes = any(rows.shape[1] > 2 for rows in logits.values())
    trust = 1.0 if has_classes else 0.4 + 0.6 * batch_norm * min(len(alive) / _ENOUGH_LAYERS, 1)
    trust *= min(math.sqrt(len(next(iter(responses.values()))) / _ENOUGH_SAMPLES), 1)
    found = {}
    for key, own in signs.items():
        misfit = 5 * own.unevenness + 4 * own.offset + 5 * batch_norm * own.scale
        if logits:
            misfit += _misfit_of_logits(logits[key])
        elif layers[key]:
            spread = np.sqrt(np.mean(layers[key][-1].std ** 2))
            misfit += (1 - batch_norm) * (own.scale + 2 * _log_distance(spread, 1))
        found[key] = trust * misfit + 10 * _explodes(key, responses)
    parts = ["batch normalization" if batch_norm > 0.5 else "activations", *["class scores"] * bool(logits)]
    return Misfits(found, " and ".join(parts), is_weak=batch_norm <= 0.5 and not logits)


def _explodes(key: Convention, responses: Mapping[Convention, Sequence[Response]]) -> bool:
    """Past the contrast of training, activations without a bound can grow a hundredfold on a few images."""
    peaks = {each: np.max([one.peaks for one in own], axis=0) + _TINY for each, own in responses.items()}
    ratios = (peaks[key] / peaks[other] for other in peaks if other.width < key.width and other.is_near(key))
    return any(each.size and each.max() > _EXPLOSION * max(each[0], 1) for each in ratios)


def _is_finite(response: Response) -> bool:
    return all(np.isfinite(each).all() for each in (*response.layers, response.scores) if each is not None)


def _signs(layers: Sequence[_Channels], alive: Sequence[Array], biases: Sequence[Array | float]) -> _Signs:
    rows = []
    for layer, chosen, all_biases in zip(layers, alive, biases, strict=True):
        if chosen.sum() < _FEWEST_CHANNELS:
            continue
        mean, std = layer.mean[chosen], layer.std[chosen] + _TINY
        bias = np.broadcast_to(all_biases, chosen.shape)[chosen]
        sizes = np.log(abs(mean) + std)
        unevenness = np.mean(abs(sizes - np.median(sizes)))
        uncancelled = np.mean(mean**2 / ((mean - bias) ** 2 + bias**2 + _TINY))
        rows.append([np.log(unevenness + _FLOOR), np.log(uncancelled + _FLOOR), abs(np.log(std).mean())])
    if not rows:
        return _Signs(0, 0, 0)
    return _Signs(*np.average(rows, axis=0, weights=np.exp(-np.arange(len(rows)) / _DEPTH)))


def _logits(
    responses: Mapping[Convention, Sequence[Response]], *, are_logits: bool
) -> dict[Convention, Array]:
    """A row for each sample. Without a SOFTMAX, a vector counts if it singles out entries as logits do."""
    vectors = {
        key: [each.scores for each in own if each.scores is not None] for key, own in responses.items()
    }
    shapes = {each.shape for own in vectors.values() for each in own}
    if len(shapes) != 1 or any(len(vectors[key]) < len(own) for key, own in responses.items()):
        return {}
    logits = {key: np.stack(own) for key, own in vectors.items()}
    by_chance = max(1.25 / math.log(shapes.pop()[0]), 0.3)  # The margin of normally distributed numbers.
    singles_out = any(_margin(rows - rows.mean(0)) > 1.6 * by_chance for rows in logits.values())
    return logits if are_logits or singles_out else {}


def _misfit_of_logits(logits: Array) -> float:
    """On its own data a classifier has a clear winner, not always the same, and logits of a few units."""
    logits = logits - logits.mean(1, keepdims=True)
    chances = np.exp(logits - logits.max(1, keepdims=True))
    chances /= chances.sum(1, keepdims=True)
    information = (_entropy(chances.mean(0)) - _entropy(chances).mean()) / math.log(max(min(logits.shape), 2))
    spread = np.sqrt(logits.var(0).mean()) if len(logits) > 1 else logits.std()
    return float(2.3 * _log_distance(spread, _USUAL_LOGIT_SPREAD) - 6 * _margin(logits) - 5 * information)


def _margin(rows: Array) -> float:
    """By how many deviations the highest entry of a row leads, on average."""
    second, first = np.sort(rows, axis=1)[:, -2:].T
    return float(np.mean((first - second) / (rows.std(1) + _TINY)))


def _entropy(chances: Array) -> Array:
    return np.asarray(-(chances * np.log(chances + _TINY)).sum(-1))


def _log_distance(value: float, usual: float) -> float:
    """Rounded off near the usual value, and capped far from it, where differences mean little."""
    return min(math.hypot(math.log(value / usual + _TINY), 0.5), 7)
