"""A language model's logits against the float model's, and against the tokens that really follow.

The logits of one sample can take hundreds of megabytes. They are read once, in float32 and a few rows at a
time, so that every step finds them in the processor's cache. Only sums are kept.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantizer._data import Sample
from quantizer._data.text_inputs import TextInputs
from quantizer._errors import DataError
from quantizer._numerics import Array

_BLOCK = 2**16  # Logits.
_LARGEST = 1e4  # Stands for an infinite logit, as of a token that is ruled out.
_SURE_PADDING = 8  # No text repeats a token so often.
_ABOUT_NAN = (
    "so nothing can be measured. If it has padding on the left, pad on the right: "
    "an exported attention may give NaN for a token that can see no other"
)


class TokenSums(NamedTuple):
    """Over the places of a sample that are no padding. Divergences and losses are in nats."""

    places: float = 0
    agreed: float = 0
    kl: float = 0
    targets: float = 0  # Places whose next token is known.
    float_loss: float = 0
    loss: float = 0
    # Of the logits as plain values.
    values: float = 0
    signal: float = 0
    noise: float = 0
    product: float = 0  # Of the float model's values and the errors.
    error: float = 0
    largest_error: float = 0


def total(parts: Sequence[TokenSums]) -> TokenSums:
    *sums, largest = zip(TokenSums(), *parts, strict=True)
    return TokenSums._make([*map(math.fsum, sums), max(largest)])


class TokenScorer:
    """For one quantized model. The target of a decode step comes with the next one."""

    def __init__(self, inputs: Mapping[str | None, TextInputs], *, is_causal: bool) -> None:
        """`inputs` are those of the signatures with logits."""
        self._inputs, self._is_causal = inputs, is_causal
        self._awaited: tuple[int, int] | None = None  # A sequence and a step.
        self._last_rows: list[Array] = []

    def score(self, sample: Sample, wanted: Sequence[Array], got: Sequence[Array]) -> TokenSums | None:
        """Of two models' outputs. None for a signature without logits."""
        if (inputs := self._inputs.get(sample.entry.key)) is None or inputs.logits is None:
            return None
        tokens = np.atleast_2d(sample.arrays[inputs.tokens]).astype(np.int64)
        exact, own = wanted[inputs.logits], got[inputs.logits]
        is_same = own is exact
        exact = exact.reshape(len(tokens), -1, exact.shape[-1])
        own = own.reshape(exact.shape) if own.size == exact.size else np.zeros_like(exact)
        is_text = _is_text(sample, inputs, tokens)
        targets = np.full(tokens.shape, -1)
        if self._is_causal:
            targets[:, :-1] = np.where(is_text & (tokens < exact.shape[-1]), tokens, -1)[:, 1:]

        parts, step = [], max(_BLOCK // exact.shape[-1], 1)
        for row in range(sample.count if sample.is_batch else len(tokens)):
            places = np.flatnonzero(is_text[row, -exact.shape[1] :])
            for at in (places[start : start + step] for start in range(0, len(places), step)):
                if np.isnan((ours := exact[row, at])[:, 0]).any():
                    raise DataError(f"the float model's logits are NaN on {sample.label}, {_ABOUT_NAN}")
                following = targets[row, -exact.shape[1] :][at]
                parts.append(compare_rows(ours, ours if is_same else own[row, at], following))
        if moment := sample.moment:
            if self._awaited == (moment.sequence, moment.step):
                first = np.where(is_text & (tokens < exact.shape[-1]), tokens, -1)[:, 0]
                late = compare_rows(self._last_rows[0], self._last_rows[1], first)
                parts.append(TokenSums(targets=late.targets, float_loss=late.float_loss, loss=late.loss))
            self._awaited = (moment.sequence, moment.step + 1) if is_text[:, -1].all() else None
            self._last_rows = [exact[:, -1].copy(), own[:, -1].copy()]
        return total(parts)


def _is_text(sample: Sample, inputs: TextInputs, tokens: Array) -> Array:
    """False for padding. Without a mask, that is a run of one token at either end."""
    if inputs.mask is not None and np.isin(mask := sample.arrays[inputs.mask], (0, 1)).all():
        return np.asarray(mask.reshape(tokens.shape) != 0)
    is_text = np.ones(tokens.shape, bool)
    for ids, marks in (
        *zip(tokens, is_text, strict=True),
        *zip(tokens[:, ::-1], is_text[:, ::-1], strict=True),
    ):
        run = int(np.argmax(ids != ids[0]))
        if run >= (2 if ids[0] in (0, inputs.vocabulary - 1) else _SURE_PADDING):
            marks[:run] = False
    return is_text


def divergence(wanted: Array, got: Array) -> TokenSums:
    """Of all places, with no regard to their tokens."""
    wanted, got = (each.reshape(-1, wanted.shape[-1]) for each in (wanted, got))
    step = max(_BLOCK // wanted.shape[1], 1)
    blocks = (slice(start, start + step) for start in range(0, len(wanted), step))
    return total([compare_rows(wanted[rows], got[rows], np.full(len(got[rows]), -1)) for rows in blocks])


def compare_rows(wanted: Array, got: Array, targets: Array) -> TokenSums:
    """Each row holds the logits of one place. A target of -1 is not known."""
    with np.errstate(all="ignore"):
        sums = _compare(wanted.astype(np.float32, copy=False), got.astype(np.float32, copy=False), targets)
    if math.isfinite(sum(sums)):
        return sums
    wanted, got = (np.nan_to_num(each).clip(-_LARGEST, _LARGEST).astype(np.float32) for each in (wanted, got))
    return _compare(wanted, got, targets)


def _compare(wanted: Array, got: Array, targets: Array) -> TokenSums:
    float_choices, powers, float_sums, float_norms = _softmax(wanted)
    known = np.flatnonzero(targets >= 0)
    float_loss = float((float_norms[known] - wanted[known, targets[known]]).sum())
    signal = float(np.vdot(wanted, wanted))
    if got is wanted:
        return TokenSums(len(got), len(got), 0, len(known), float_loss, float_loss, got.size, signal)
    choices, _, _, norms = _softmax(got)
    errors = got - wanted
    divergences = norms - float_norms - np.vecdot(powers, errors) / float_sums
    noise, product = float(np.vdot(errors, errors)), float(np.vdot(wanted, errors))
    np.abs(errors, out=errors)
    return TokenSums(
        places=len(got),
        agreed=int((choices == float_choices).sum()),
        kl=float(np.maximum(divergences, 0).sum()),
        targets=len(known),
        float_loss=float_loss,
        loss=float((norms[known] - got[known, targets[known]]).sum()),
        values=got.size,
        signal=signal,
        noise=noise,
        product=product,
        error=float(errors.sum()),
        largest_error=float(errors.max()),
    )


def _softmax(logits: Array) -> tuple[Array, Array, Array, Array]:
    """For each row: its choice, its powers, their sum, and the logarithm of the softmax's denominator."""
    choices = logits.argmax(1)
    largest = logits[np.arange(len(logits)), choices]
    powers = logits - largest[:, None]
    sums = np.exp(powers, out=powers).sum(1).astype(np.float64)
    return choices, powers, sums, largest + np.log(sums)


def perplexity(mean_loss: Array | float) -> Array:
    """It stays finite, since JSON has no infinity."""
    return np.asarray(np.exp(np.minimum(mean_loss, 50)))
