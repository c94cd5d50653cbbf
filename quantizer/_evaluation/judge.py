"""The one judge of a quantized model against its float model: for the summary, the search and `compare`."""

import heapq
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from quantizer._data import Sample
from quantizer._data.sequences import are_sequences, state_outputs
from quantizer._evaluation.detection.detectors import Detector
from quantizer._evaluation.detection.tally import BoxTally, box_loss
from quantizer._evaluation.errors import MAX_SQNR_DB, comparable, decibels
from quantizer._evaluation.heads import Head, heads_of
from quantizer._evaluation.kinds import KINDS, Loss
from quantizer._evaluation.language_judge import LanguageTally
from quantizer._evaluation.results import BoxFigures, OutputErrors, WeakSlice
from quantizer._evaluation.runner import Runner
from quantizer._evaluation.sums import TensorSums
from quantizer._evaluation.uncertainty import SqnrSpread
from quantizer._graph import entry_points
from quantizer._numerics import Array, DType
from quantizer._text import shorten

_WORST_SAMPLES, _SLICES_SHOWN = 8, 3


@dataclass(frozen=True)
class Judgement:
    """On one head."""

    errors: OutputErrors
    losses: list[Loss]
    is_of_unusual: bool = False  # Of the unusual samples alone.

    @property
    def key(self) -> tuple[str | None, str]:
        return self.errors.signature, self.errors.name

    @property
    def margin_db(self) -> float:
        """How far it is from needing a repair. Negative if it does."""
        return min(loss.margin_db for loss in self.losses)


class _HeadTally:
    def __init__(self, head: Head) -> None:
        self.head, self._sums, self._kinds = head, TensorSums(), [kind(head) for kind in KINDS]
        self.samples, self._cosines, self._worst = 0, 0.0, (-1.0, 0.0, "")
        self._spread = SqnrSpread()

    def add(self, sample: Sample, wanted: Array, got: Array) -> float:
        """Gives this sample's SQNR."""
        if sample.is_batch and wanted.shape[:1] == got.shape[:1] == sample.arrays[0].shape[:1]:
            wanted, got = wanted[: sample.count], got[: sample.count]  # The rest only fills the batch.
        if wanted.size and np.isnan(wanted.flat[0]) and np.isnan(wanted).all():
            return MAX_SQNR_DB  # It would count as a perfect match.
        wanted, got = comparable(np.atleast_1d(wanted), got)
        own = self._sums.add(wanted, got)
        self._spread.add(float(own.signal[0]), float(own.noise[0]))
        for kind in self._kinds:
            kind.add(wanted, got)
        self.samples, self._cosines = self.samples + 1, self._cosines + own.cosine
        self._worst = max(self._worst, (float(own.noise[0]), float(own.signal[0]), sample.label))
        return own.sqnr_db

    def judgement(self, signature: str | None, boxes: BoxFigures | None, holds_more: bool) -> Judgement:
        """Given `boxes`, these count, and the values only if the head `holds_more` than boxes."""
        finding = next(filter(None, (kind.finding(self._sums) for kind in self._kinds)))
        parts = [loss.part for loss in finding.losses if loss.part]
        losses = [box_loss(boxes), *finding.losses * holds_more] if boxes else finding.losses
        # The largest share of an axis comes first, since it is the likeliest to be a quantity of its own.
        weak = sorted((loss for loss in losses if loss.margin_db < 0), key=self._share, reverse=True)
        noise, signal, label = self._worst
        name, selection = self.head.name, self.head.in_front_of
        errors = OutputErrors(
            name=name,
            signature=signature,
            kind=finding.kind,
            in_front_of=selection.op.removeprefix("CUSTOM:") if selection else None,
            agreement=finding.agreement,
            kl=finding.kl,
            sqnr_interval=self._spread.interval(),
            boxes=boxes,
            tokens=None,
            weak_slices=[
                WeakSlice(axis=part.axis, start=part.start, stop=part.stop, **part.sums.figures())
                for part in [loss.part for loss in weak if loss.part][:_SLICES_SHOWN]
            ],
            worst_sample=label,
            # A quiet sample has little signal, which is no fault of the file.
            worst_sqnr_db=round(decibels(max(signal, self._sums.whole.signal[0] / self.samples), noise), 2),
            least_sqnr_db=round(
                min(each.sqnr_db for each in (self._sums.whole, *(p.sums for p in parts))), 2
            ),
            ruin=next((f"{shorten(name)!r} {loss.text}" for loss in weak if loss.is_ruin), None),
            **self._sums.whole.figures() | {"cosine": round(self._cosines / self.samples, 6)},
        )
        return Judgement(errors, losses)

    def _share(self, loss: Loss) -> float:
        return len(loss.part.sums) / len(self._sums.axes[loss.part.axis]) if loss.part else 1.0


class Judge:
    """Takes samples one by one, in memory that does not grow with them."""

    def __init__(self, reference: Runner, candidate: Runner) -> None:
        inside = reference.pairs_inside_with(candidate)
        entries = entry_points(reference.model)
        logits = {key: inputs.logits for key, inputs in reference.language.items()}
        self._tallies = {
            entry.key: [
                _HeadTally(head)
                for head in heads_of(entry, looks_inside=inside)
                if head.position != logits.get(entry.key)
            ]
            for entry in entries
        }
        self._scorer = reference.token_scorer() if logits else None
        has_int4 = any(t.dtype is DType.INT4 for graph in candidate.model.graphs for t in graph.tensors)
        self._language = {
            entry.key: LanguageTally(entry.outputs[at].name, entry.key, has_int4=has_int4)
            for entry in entries
            if (at := logits.get(entry.key)) is not None
        }
        self._boxes = BoxTally(reference.detector) if reference.detector else None
        self._worst: list[tuple[float, int, Sample]] = []
        self._count = 0
        self._states: set[tuple[str | None, int]] = (
            set()
        )  # Outputs that were fed back, and so need no figure.

    def add(self, sample: Sample, wanted: Sequence[Array], got: Sequence[Array]) -> None:
        """The arrays are those of `Runner.run_to_judge`."""
        if are_sequences([sample]):
            self._states |= {(sample.entry.key, at) for at in state_outputs(sample)}
        if self._scorer and sample.moment:  # A prefill's cache shows in the logits of the steps after it.
            self._states |= {
                (sample.entry.key, p.output) for p in sample.moment.pairs if p.output is not None
            }
        sqnrs = [
            tally.add(sample, wanted[tally.head.position], got[tally.head.position])
            for tally in self._tallies[sample.entry.key]
            if (sample.entry.key, tally.head.position) not in self._states
            and all(np.array_equal(wanted[at], got[at]) for at in tally.head.indices)
        ]
        if self._scorer and (sums := self._scorer.score(sample, wanted, got)):
            sqnrs.append(self._language[sample.entry.key].add(sample.label, sums))
        if self._boxes:
            self._boxes.add(sample, wanted, got)
        self._count += 1
        heapq.heappush(self._worst, (-min(sqnrs, default=0), -self._count, replace(sample, arrays=[])))
        if len(self._worst) > _WORST_SAMPLES:
            heapq.heappop(self._worst)

    def judgements(self) -> list[Judgement]:
        boxes = self._boxes.figures() if self._boxes else None
        detector = self._boxes.detector if self._boxes else None
        return [Judgement(*tally.findings()) for tally in self._language.values() if tally.samples] + [
            tally.judgement(key, *_with_boxes(tally.head, detector, boxes))
            for key, tallies in self._tallies.items()
            for tally in tallies
            if tally.samples and (key, tally.head.position) not in self._states
        ]

    @property
    def worst_samples(self) -> list[tuple[float, Sample]]:
        """Each without its arrays, and with the SQNR of its worst head."""
        return [(-score, sample) for score, _, sample in sorted(self._worst, reverse=True)]


def _with_boxes(
    head: Head, detector: Detector | None, boxes: BoxFigures | None
) -> tuple[BoxFigures | None, bool]:
    """The boxes, if they come from this head, and whether it holds more than them."""
    if detector is None:
        return None, True
    if head.in_front_of:  # The detector reads what is selected from it.
        return boxes, not set(detector.reads) <= set(detector.positions)
    return boxes if head.position in detector.reads else None, head.position not in detector.positions


def judge(
    reference: Runner, candidate: Runner, samples: Iterable[Sample], warm_up: Iterable[Sample] = ()
) -> list[Judgement]:
    """A model with state first runs on `warm_up`."""
    tally = Judge(reference, candidate)
    for sample in warm_up:
        reference.run(sample)
        candidate.run(sample)
    with ThreadPoolExecutor(1) as thread:  # The two models run side by side.
        for sample in samples:
            wanted, got = thread.submit(reference.run_to_judge, sample), candidate.run_to_judge(sample)
            tally.add(sample, wanted.result(), got)
    return tally.judgements()
