"""Working out which normalization a model was trained for, where neither flags nor metadata say."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from quantizer._calibration.misfit import Misfits, misfits
from quantizer._calibration.responses import Response, ResponseMeter
from quantizer._data.conventions import (
    CAFFE,
    CONVENTIONS,
    MNIST,
    RAW,
    SIGNED,
    TORCHVISION,
    UNIT,
    Choice,
    Convention,
    conventions_for,
)
from quantizer._data.normalization import Question
from quantizer._errors import DataError
from quantizer._formats import convert_model
from quantizer._graph import Buffer, EntryPoint, Model, Tensor, entry_points
from quantizer._numerics import Array
from quantizer._ops import definition_of
from quantizer._passes import legalize, prepare_for_quantizing
from quantizer._pipeline.feedback import state_for
from quantizer._pipeline.optimize import evaluate_constant

_METADATA = "image_normalization"  # In a quantized file: the flags of the convention that was worked out.

# All of these are natural logarithms of odds, as misfits are.
_RARITY = {UNIT: 0.0, SIGNED: 0.4, RAW: 0.7, TORCHVISION: 0.7, MNIST: 1.2, CAFFE: 1.7}
_RARITY_IN_GREY = _RARITY | {SIGNED: 1.0}
_WORTH_COVERING = math.log(10)
_RULED_OUT = math.log(20)
# Whoever made arrays may have known that the model takes 0..255, so it takes this much to change them.
_AGAINST_ARRAYS, _AGAINST_ARRAYS_IF_WEAK = 1.5, 6.0

# The samples of each round, and how far behind the best a convention may then be to stay in the next.
_ROUNDS = ((slice(3), 10.0), (slice(3, 12), 4.0), (slice(12, None), 0.0))
_PIXELS_FIT = 16  # A quantized input that reaches this high may be meant for arrays of bytes as they are.
_FARTHEST_RANGE = 0.7  # From a convention's span, for the range of a quantized input.


def choose_normalization(model: Model, earlier: Sequence[Convention], question: Question) -> Choice | None:
    """None leaves arrays as they are. `earlier` were chosen for this model on other data, best first."""
    candidates = conventions_for(question.channels)
    if known := [each for each in earlier or recorded_in(model) if each in candidates]:
        choice = Choice(known[0], "as in calibration", tuple(known[1:]))
    elif encoded := _quantized_form(question.port.tensor):
        if not question.are_files and encoded.params.span.high > _PIXELS_FIT:
            return None
        choice = _by_range(encoded, candidates, question)
    elif any(definition_of(node).weights for node in model.nodes()):
        choice = _by_trial(model, candidates, question)
    elif question.are_files:
        choice = Choice(UNIT, "the default, since the model has no layers that could tell")
    else:
        return None
    return choice if question.are_files or choice.best != RAW else None


def record_in(model: Model, convention: Convention) -> None:
    model.metadata = [entry for entry in model.metadata if entry[0] != _METADATA]
    model.metadata.append((_METADATA, Buffer(convention.flags.encode())))


def recorded_in(*models: Model) -> list[Convention]:
    """The convention that these files were quantized for, if they name one and the same."""
    flags = {model.find_metadata(_METADATA) for model in models} - {None}
    return [each for each in CONVENTIONS if flags == {each.flags.encode()}]


def _quantized_form(tensor: Tensor) -> Tensor | None:
    """The input, or what a float input is first turned into."""
    forms = [tensor, *(node.output for node in tensor.consumers if node.op == "QUANTIZE")]
    return next((each for each in forms if each.is_quantized), None)


def _by_range(tensor: Tensor, candidates: Sequence[Convention], question: Question) -> Choice:
    low, high = tensor.params.span.low, tensor.params.span.high
    if tensor.dtype.bits > 8:  # Symmetric, whether or not calibration saw negative values.
        distances = {each: abs(math.log(high / np.abs(each.span).max())) for each in candidates}
    else:
        distances = {each: each.distance_to(low, high) for each in candidates}
    nearest, second, *_ = sorted(candidates, key=distances.__getitem__)
    found = f"the input is quantized for {low:.3g} to {high:.3g}"
    if distances[nearest] > _FARTHEST_RANGE:
        raise _undecided(f"{found}, which fits no usual one", candidates, question)
    if math.isclose(distances[nearest], distances[second]):
        raise _undecided(f"{found}, which fits several", [nearest, second], question)
    return Choice(nearest, found)


def _by_trial(model: Model, candidates: Sequence[Convention], question: Question) -> Choice:
    gaps, found = _ranked(model, candidates, question)
    if not gaps:
        raise _undecided("the model overflows in each usual one", candidates, question)
    best, *rivals = gaps
    reason = f"of the usual ones, it fits the model's {found.evidence} best"
    needed = _AGAINST_ARRAYS_IF_WEAK if found.is_weak else _AGAINST_ARRAYS
    if not question.are_files and gaps.get(RAW, math.inf) < needed:
        return Choice(RAW, reason)
    plausible = [each for each in gaps if gaps[each] < _RULED_OUT]
    if not all(map(best.is_near, plausible)):
        raise _undecided(f"the model's {found.evidence} fit several", plausible, question)
    return Choice(best, reason, tuple(each for each in rivals if gaps[each] < _WORTH_COVERING))


def _ranked(
    model: Model, candidates: Sequence[Convention], question: Question
) -> tuple[dict[Convention, float], Misfits]:
    """How much less likely each candidate is than the best, which comes first, and what told."""
    meter = _meter_for(model, question)
    entry = next(each for each in entry_points(model) if each.key == question.entry.key)
    responses: dict[Convention, list[Response]] = {each: [] for each in candidates}
    dropped: dict[Convention, float] = {}
    for part, limit in _ROUNDS:
        for each, own in responses.items():
            own += [
                meter.response_to(_filled(row, question, entry)) for row in question.inputs_with(each, part)
            ]
        found = misfits(meter, responses)
        gaps = _gaps(found.by_convention, question)
        dropped |= {each: gap for each, gap in gaps.items() if gap > limit}
        responses = {each: responses[each] for each in gaps if each not in dropped}
        if len(responses) < 2:
            break
    return gaps | dropped, found


def _gaps(found: Mapping[Convention, float], question: Question) -> dict[Convention, float]:
    rarity = _RARITY_IN_GREY if question.channels == 1 else _RARITY
    totals = {each: misfit + rarity[each] for each, misfit in found.items()}
    return {each: totals[each] - min(totals.values()) for each in sorted(totals, key=totals.__getitem__)}


def _meter_for(model: Model, question: Question) -> ResponseMeter:
    """On a simplified copy, so that every command sees the same layers."""
    copy = model.copy()
    convert_model(copy, "tflite", to_run=True)
    legalize(copy)
    prepare_for_quantizing(copy, evaluate_constant, for_int16=False)
    return ResponseMeter(copy, next(each for each in entry_points(copy) if each.key == question.entry.key))


def _filled(arrays: Sequence[Array], question: Question, entry: EntryPoint) -> list[Array]:
    """One sample is repeated to fill a fixed batch. Inputs that the data lacks are state, and zero."""
    given = {
        port.name: array if port.accepts(array.shape) else np.repeat(array, port.tensor.shape[0], axis=0)
        for array, port in zip(arrays, question.entry.inputs, strict=True)
    }
    return [given[port.name] if port.name in given else state_for(port) for port in entry.inputs]


def _undecided(cause: str, candidates: Sequence[Convention], question: Question) -> DataError:
    options = "".join(f"\n  {each.flags}  ({each.name})" for each in candidates)
    return DataError(
        f"cannot tell which normalization input {question.port.name!r} needs for pixels from 0 to 255: "
        f"{cause}. Give the one that it was trained with, such as{options}"
    )
