"""Scores candidates, quantized and run for real, on the samples that no method is fitted on.

It looks at the judge's heads, by a figure that is steadier than the judge's own.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from quantizer._algorithms.analysis.boxes import BoxObjective, detector_arrays, detector_tensors
from quantizer._algorithms.analysis.objective import Scored, scored_heads, scored_tensors
from quantizer._algorithms.candidate import Candidate, build
from quantizer._algorithms.context import FOR_DETECTORS, Caution, Context
from quantizer._data.sequences import are_sequences, state_outputs
from quantizer._evaluation import Runner
from quantizer._evaluation.detection.detectors import Detector
from quantizer._evaluation.errors import Energy, decibels
from quantizer._evaluation.heads import add_outputs
from quantizer._evaluation.judge import Judgement
from quantizer._evaluation.sums import Slice
from quantizer._graph import Model, entry_points
from quantizer._interpreter.floats import bytes_of, is_activation, trace
from quantizer._numerics import Array
from quantizer._planning import Plan
from quantizer._tuning.holdout import Split


@dataclass(frozen=True)
class Score:
    noise: Array  # For each sample and output, as a share of that output's energy.
    is_unusual: Array  # For each sample.

    @property
    def sqnr_db(self) -> float:
        """The mean over the outputs."""
        means = self.noise.mean(0)
        return float(np.mean([decibels(1, mean) for mean in means[means > 0]] or [decibels(1, 0)]))

    def loses_to(self, other: "Score") -> bool:
        """In an output, by more than the choice of samples explains, or on the unusual samples."""
        alone = (
            (replace(self, noise=self.noise[:, [at]]), replace(other, noise=other.noise[:, [at]]))
            for at in range(self.noise.shape[1])
        )
        return any(sum(ours.gain_over(theirs)) < 0 for ours, theirs in alone) or (
            bool(self.is_unusual.any()) and self.on_unusual.sqnr_db < other.on_unusual.sqnr_db
        )

    @property
    def on_unusual(self) -> "Score":
        return Score(self.noise[self.is_unusual], self.is_unusual[self.is_unusual])

    def gain_over(self, other: "Score") -> tuple[float, float]:
        """In dB, and the standard error of that figure over the choice of samples."""
        before, after = other.noise.mean(0), self.noise.mean(0)
        counts = (before > 0) & (after > 0)
        if not counts.any() or len(self.noise) < 2:
            return self.sqnr_db - other.sqnr_db, 0.0
        shares = other.noise[:, counts] / before[counts] - self.noise[:, counts] / after[counts]
        spread = shares.mean(1).std(ddof=1) / np.sqrt(len(shares))
        return self.sqnr_db - other.sqnr_db, float(10 / np.log(10) * spread)


class HoldoutScorer:
    def __init__(self, model: Model, parts: Split, detector: Detector | None = None) -> None:
        self._warm_up, self.samples = parts.warm_up, parts.held_out
        self._parts = parts
        self._is_unusual = np.isin(list(map(id, self.samples)), list(map(id, parts.unusual)))
        tensors = {entry.key: scored_tensors(entry) for entry in entry_points(model)}
        watched = {tensor for each in tensors.values() for tensor in each if is_activation(tensor)}
        main = entry_points(model)[0]
        watched.update(detector_tensors(main.graph) if detector else ())
        traced = list(trace(model, [*self._warm_up, *self.samples], watched))[len(self._warm_up) :]
        self._wanted = [
            [values.get(tensor) for tensor in tensors[sample.entry.key]]
            for sample, values in zip(self.samples, traced, strict=True)
        ]
        unscored = (
            {s.entry.key: state_outputs(s) for s in self.samples} if are_sequences(self.samples) else {}
        )
        self.heads: dict[str | None, list[Scored]] = {}
        for entry in entry_points(model):
            own = [values for s, values in zip(self.samples, traced, strict=True) if s.entry.key == entry.key]
            self.heads[entry.key] = [
                Scored.of(head, [values[tensor] for values in own if tensor in values])
                if head.position not in unscored.get(entry.key, ())
                else Scored(head.name)
                for head, tensor in zip(scored_heads(entry), tensors[entry.key], strict=True)
            ]
        self._detected = [detector_arrays(main.graph, values) for values in traced if detector]
        self._boxes = BoxObjective.of(detector, self.samples, self._detected) if detector else None
        activations = (t for node in model.nodes() for t in node.outputs if detector and is_activation(t))
        self._sample_bytes = sum(map(bytes_of, activations))
        if self._boxes:
            self.heads[main.key] = [
                replace(scored, holds_boxes=head.position in self._boxes.detector.positions)
                for head, scored in zip(scored_heads(main), self.heads[main.key], strict=True)
            ]

    def context(self, backward_passes: int = 16) -> Context:
        """What the methods may know, which leaves out the held-out samples."""
        return Context(
            self._parts.fitted,
            self.heads,
            len(self._parts.unusual),
            backward_passes,
            FOR_DETECTORS if self._boxes else Caution(),
            saw_more=self._parts.saw_more,
            boxes=self._boxes,
            sample_bytes=self._sample_bytes,
        )

    def emphasize(self, judgements: Iterable[Judgement]) -> None:
        """Has the gradients tell what the slices lose that the judge singled out."""
        parts = {each.key: [loss.part for loss in each.losses if loss.part] for each in judgements}

        def factor(part: Slice, head: Scored) -> float:
            return math.sqrt(head.energy * len(self.samples) / float(part.sums.variation.sum()))

        for key, heads in self.heads.items():
            heads[:] = [
                replace(
                    head,
                    emphasis=tuple((part, factor(part, head)) for part in parts.get((key, head.name), ())),
                )
                for head in heads
            ]

    def score(self, candidate: Candidate) -> Score:
        file = build(candidate, _return_scored_tensors)
        runner = Runner(file.model, file.content)
        for sample in self._warm_up:
            runner.results(sample)
        columns = [(key, at) for key, heads in self.heads.items() for at in range(len(heads))]
        noise = np.zeros((len(self.samples), len(columns) + bool(self._boxes)))
        for row, (sample, wanted) in enumerate(zip(self.samples, self._wanted, strict=True)):
            results, count = runner.results(sample), len(sample.entry.outputs)
            outputs, results, inner = results[:count], results[count:], results[count + len(wanted) :]
            if self._boxes:
                noise[row, -1] = self._boxes.noise(sample, self._detected[row], outputs + inner)
            for at, head in enumerate(self.heads[sample.entry.key]):
                if head.energy and not head.holds_boxes and (expected := wanted[at]) is not None:
                    error = Energy().add(head.visible(expected), head.visible(results[at])).noise
                    noise[row, columns.index((sample.entry.key, at))] = error / head.energy
        return Score(noise, self._is_unusual)


def _return_scored_tensors(model: Model, plan: Plan) -> None:
    """They follow the outputs."""
    for graph, entry in {entry.graph: entry for entry in entry_points(model)}.items():
        tensors = scored_tensors(entry)
        for at, tensor in enumerate(tensors, len(graph.outputs)):
            if tensor in graph.outputs and (choice := plan.returns.get((graph, graph.outputs.index(tensor)))):
                plan.returns[graph, at] = choice
        add_outputs(model, graph, tensors)
