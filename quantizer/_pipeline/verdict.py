"""What is said of the finished file: its figures, and why it cannot be trusted, if it cannot."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from quantizer._data import Sample
from quantizer._data.suspicion import samples_in
from quantizer._data.text_inputs import text_inputs
from quantizer._errors import ModelError
from quantizer._evaluation import Runner
from quantizer._evaluation.judge import Judgement, judge
from quantizer._evaluation.made_up import made_up_samples
from quantizer._graph import entry_points
from quantizer._notices import Notice
from quantizer._numerics import DType
from quantizer._pipeline.checking import Check, as_background, ruins
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.remedies import Cause, explained, interface_causes, option_causes
from quantizer._pipeline.tuning import Tuning
from quantizer._text import counted
from quantizer._tuning.holdout import FEWEST_FOR_A_FIGURE, FEWEST_SAMPLES, split

_MOST_BYTES_TO_PROBE = 2**30
_MORE_SAMPLES = "Calibrate on 100 or more typical samples"
_UNCHECKED = Notice(
    "unchecked-int4",
    "nothing measured this file on real data, and 4 bits can cost a compact network much: "
    "give --calib, or check it with quantize compare",
)


@dataclass(frozen=True)
class Verdict:
    # From samples that set no range, and from the unusual ones.
    figures: list[Judgement] = field(default_factory=list)
    samples: int = 0
    is_conclusive: bool = False
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def verdict_on(tuning: Tuning, check: Check, effort: str, *, has_ranges: bool, are_all_kept: bool) -> Verdict:
    parts, found, plan = check.parts, tuning.judgements, tuning.file.plan
    file, samples = tuning.unseen or (None, [])
    is_checked = file is tuning.file and list(map(id, samples)) == list(map(id, parts.typical(check.samples)))
    if found and is_checked and not (parts.unusual or parts.warm_up):
        figures = list(found)  # A large model takes minutes for them.
    else:
        figures = judge(check.open_reference(), file.runner(), samples, parts.warm_up) if file else []
    count = sum(map(_rows, samples))

    problems = []
    if found and ruins(found):
        causes = interface_causes(check, tuning.file.runner(), found)
        causes += option_causes(plan, effort, has_ranges=has_ranges)
        problems.append(explained(ruins(found), causes))
    elif found and plan.needs_data:
        problems += _too_few(check, figures, are_all_kept)
    on_unusual = found or judge(check.open_reference(), tuning.file.runner(), parts.unusual)
    figures += [replace(each, is_of_unusual=True) for each in on_unusual if each.is_of_unusual or not found]
    return Verdict(figures, count, count >= FEWEST_FOR_A_FIGURE, problems)


def verdict_without_data(tuning: Tuning, check: Check, original: ModelFile) -> Verdict:
    """Only 4 bits ruin a model often enough to be worth running it on made-up inputs."""
    plan = tuning.file.plan
    if not any(read.params.dtype is DType.INT4 for read in plan.reads.values()):
        return Verdict()
    if len(original.content) > _MOST_BYTES_TO_PROBE or not all(
        t.dtype.has_numpy for t in original.module.graphs[0].inputs
    ):
        return Verdict(warnings=[_UNCHECKED])
    if tuning.file.model.states and any(map(text_inputs, entry_points(original.module))):
        return Verdict(warnings=[_UNCHECKED])  # A made-up KV cache fits neither the tokens nor the mask.
    samples = made_up_samples(original.module)
    probing = replace(check, parts=split(samples, has_state=True))
    if not _can_run(check.open_reference, samples):
        return Verdict(warnings=[_UNCHECKED])
    found = map(as_background, probing(tuning.file.runner()))
    if losses := ruins(each for each in found if each.losses[0].is_ruin):
        causes = [Cause("4 bits are too few for these weights", "--scheme w8")]
        return Verdict(problems=[f"on made-up inputs, {explained(losses, causes)}"])
    return Verdict(warnings=[_UNCHECKED])


def _can_run(open_reference: Callable[[], Runner], samples: list[Sample]) -> bool:
    """A function of its own, so that this copy of the float model is gone before the next is opened."""
    try:
        reference = open_reference()
        for sample in samples:
            reference.run(sample)
    except ModelError:  # The model needs inputs that fit each other, such as a shape and its data.
        return False
    return True


def _rows(sample: Sample) -> int:
    return sample.count * samples_in(sample.entry, sample.arrays)


def _too_few(check: Check, figures: list[Judgement], are_all_kept: bool) -> list[str]:
    """Statistics may hold only a few of the samples that set their ranges."""
    parts = check.parts
    counts = Counter(sample.entry.key for sample in parts.samples for _ in range(_rows(sample)))
    key, count = counts.most_common()[-1]
    if count < FEWEST_SAMPLES and are_all_kept:
        few = counted(count, "different sample") + f" of signature {key!r}" * (len(counts) > 1)
        return [f"{few} cannot tell what other inputs need. {_MORE_SAMPLES}"]
    if not (parts.is_ample or parts.unusual or parts.saw_more) and (
        losses := ruins(each for each in figures if each.losses[0].is_ruin)
    ):
        return [f"with the ranges of the other samples, {'; '.join(losses)}. {_MORE_SAMPLES}"]
    return []
