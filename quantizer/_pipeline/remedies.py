"""Why a file is ruined, and the flags that would give a good one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantizer._data import Sample
from quantizer._data.sequences import state_outputs
from quantizer._evaluation import Runner
from quantizer._evaluation.detection.detectors import DenseDetector, Detector
from quantizer._evaluation.judge import Judge, Judgement
from quantizer._evaluation.runner import encoded, real_values
from quantizer._graph import Port
from quantizer._numerics import Array, DType
from quantizer._pipeline.checking import Check, repair_margin
from quantizer._planning import Plan

_COLUMNS_NAMED = 6


@dataclass(frozen=True)
class Cause:
    text: str
    remedy: str
    is_ruin_alone: bool = False  # No change inside the model could make up for it.


def interface_causes(check: Check, file: Runner, found: Sequence[Judgement]) -> list[Cause]:
    """Rounds the float model's inputs, and then its outputs, as the file does, and nothing else."""
    samples = [*check.warm_up, *check.samples]
    entries = {file.entry_for(sample) for sample in samples}
    causes = []
    for side in ("input", "output"):
        ports = [port for entry in entries for port in getattr(entry, f"{side}s") if port.tensor.is_quantized]
        rounded = _rounding_alone(check, file, samples, side) if ports else []
        if repair_margin(rounded, found) < 0:
            lost = _lost_columns(file, samples) if side == "input" else ""
            text = f"one {ports[0].tensor.dtype} scale is too coarse for {lost or f'the {side}'}"
            remedy = f"--{side}-type float32"
            if side == "output" and _shares_an_output(check.open_reference().detector):
                remedy += " (or quantize what `quantize optimize --split-outputs` makes of the model)"
            causes.append(Cause(text, remedy, any(each.margin_db < 0 for each in rounded)))
    return causes


def _shares_an_output(detector: Detector | None) -> bool:
    return isinstance(detector, DenseDetector) and len(set(detector.reads)) == 1


def option_causes(plan: Plan, effort: str, *, has_ranges: bool) -> Iterator[Cause]:
    """What kept the repair from doing more."""
    settings = plan.settings
    if effort == "fast":
        yield Cause("--effort fast repairs nothing", "--effort default")
    if settings.widest is not DType.FLOAT32:
        yield Cause(f"the fallback allows nothing above {settings.widest}", "--fallback float")
    if has_ranges:
        yield Cause("the range method may cut off what matters", "no --ranges")
    if plan.choices.types or plan.choices.pins:
        yield Cause("what the recipe sets cannot be changed", "a recipe with fewer rules")


def explained(losses: Sequence[str], causes: Sequence[Cause]) -> str:
    causes = causes or [Cause("no layer that the target can raise mends it", "a scheme with more bits")]
    remedies = [cause.remedy for cause in causes]
    together = " " if all(remedy.startswith("--") for remedy in remedies) else ", and "
    texts = ", and ".join(cause.text for cause in causes)
    return f"{'; '.join(losses)}. The cause: {texts}. Use {together.join(remedies)}"


def _rounding_alone(check: Check, file: Runner, samples: Sequence[Sample], side: str) -> list[Judgement]:
    exact, other = check.open_reference(), check.open_reference()
    tally = Judge(exact, other)
    for sample in samples:
        entry, wanted = file.entry_for(sample), exact.run_to_judge(sample)
        pairs = sample.moment.pairs if sample.moment else ()  # A repair can widen those.
        if side == "input":
            arrays = list(map(_rounded, sample.arrays, entry.inputs))
            for at in (pair.input for pair in pairs if pair.input is not None):
                arrays[at] = sample.arrays[at]
            got = other.run_to_judge(replace(sample, arrays=arrays))
        else:
            got = [*map(_rounded, wanted, entry.outputs), *wanted[len(entry.outputs) :]]
            for at in state_outputs(sample):
                got[at] = wanted[at]
        tally.add(sample, wanted, got)
    return tally.judgements()


def _rounded(values: Array, port: Port) -> Array:
    return real_values(encoded(values, port.tensor), port.tensor) if values.dtype.kind == "f" else values


def _lost_columns(file: Runner, samples: Sequence[Sample]) -> str:
    """Of the first input that has columns which vary by less than a step."""
    entry = file.entry_for(samples[0])
    for at, port in enumerate(entry.inputs):
        arrays = [np.atleast_1d(s.arrays[at]) for s in samples if file.entry_for(s) is entry]
        if port.tensor.is_quantized and len({array.shape[-1] for array in arrays}) == 1 and arrays[0].size:
            spreads = np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays]).std(0)
            if lost := np.flatnonzero((spreads > 0) & (spreads < port.tensor.params.scale)).tolist():
                more = f" and {len(lost) - _COLUMNS_NAMED} more" * (len(lost) > _COLUMNS_NAMED)
                named = ", ".join(map(str, lost[:_COLUMNS_NAMED]))
                return f"input {port.name!r}, which loses the columns {named}{more}"
    return ""
