"""Comparing quantized models with their float model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantizer._data import DataOptions, Sample
from quantizer._data.text_inputs import text_inputs
from quantizer._evaluation import Runner, SampleKeeper
from quantizer._evaluation.accuracy import AccuracyTally
from quantizer._evaluation.advice import advise
from quantizer._evaluation.detection.naming import TaskChoice
from quantizer._evaluation.drift import Drift
from quantizer._evaluation.judge import Judge
from quantizer._evaluation.layers import analyse_layers
from quantizer._evaluation.preprocessing import check_float_model
from quantizer._evaluation.results import ModelFigures, QuantizedFigures, WorstSample
from quantizer._evaluation.tasks.pictures import thumbnail
from quantizer._evaluation.tasks.tally import TaskTally
from quantizer._files import StrPath, check_destination, write_atomically
from quantizer._graph import entry_points
from quantizer._graph.state import StatePairs
from quantizer._notices import Notice, code_of, logged
from quantizer._numerics import Array
from quantizer._parallel.workers import Workers
from quantizer._passes import mark_dequantization
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.normalization import recorded_in
from quantizer._pipeline.progress import with_progress
from quantizer._pipeline.running_models import open_runners, run_models
from quantizer._pipeline.samples import open_samples
from quantizer._pipeline.state import by_names, encodings_of, recorded_state
from quantizer._planning import verify
from quantizer._reporting.comparison import Comparison
from quantizer._runtime.control import has_state, obstacle_to_stepping

Metric = Callable[[list[dict[str, Array]], list[Any]], float]

_SAMPLES_KEPT, _TEXTS_KEPT = 64, 4  # Each of the latter has many tokens, or a large cache.


def compare(
    job: "ComparisonJob", data: Any, reading: DataOptions, report: StrPath | None, profiles: Sequence[Path]
) -> Comparison:
    modules = [each.module for each in job.candidates]
    stream = open_samples(
        job.reference.module,
        data,
        job.reference.reading(reading),
        skip_nonfinite=True,
        with_labels=True,
        earlier=recorded_in(*modules),
        pairs=recorded_state(job.reference.module, *modules),
    )
    if report:
        sources = (file for model in (job.reference, *job.candidates) for file in model.sources)
        check_destination(report, [*sources, *stream.files, *profiles])
    with closing(with_progress(stream, "Comparing")) as feed:
        result = job.run((part for each in feed for part in each.cut_for(modules)), source=data)
    warnings = logged([*result.warnings, *stream.warnings(), *_split_states(job, stream.state.pairs)])
    result = replace(
        result,
        normalization=stream.preparation,
        warnings=warnings,
        warning_codes=list(map(code_of, warnings)),
    )
    if report:
        write_atomically(report, result.to_html().encode())
    return result


def default_device(reference: ModelFile) -> str:
    """XNNPACK rounds the activations of a weight-only file in its own way, which moves a perplexity."""
    inputs = filter(None, map(text_inputs, entry_points(reference.module)))
    is_language = any(each.logits is not None for each in inputs)
    return "litert" if is_language and reference.module.format == "tflite" else "cpu"


def _split_states(job: "ComparisonJob", pairs: StatePairs) -> Iterator[Notice]:
    for file in job.candidates if pairs else ():
        for ports in encodings_of(file.module, by_names(file.module, job.reference.module, pairs)).values():
            if len(ports) > 1:
                ends = " and ".join(f"{p.name!r} ({p.tensor.qparams or p.tensor.dtype})" for p in ports[:2])
                yield Notice(
                    "state-encodings-differ",
                    f"In {file.name or 'the quantized model'}, {ends} are one state. "
                    "It was converted at each step, and firmware that copies its bytes goes wrong.",
                )


@dataclass(frozen=True)
class ComparisonJob:
    reference: ModelFile
    candidates: Sequence[ModelFile]
    device: str
    label_offset: int = 0
    metric: Metric | None = None
    layers: bool = True
    workers: Workers = field(default_factory=Workers)
    task: TaskChoice = field(default_factory=TaskChoice)

    def run(
        self, samples: Iterable[Sample], reasons: Mapping[str, str] | None = None, source: Any = None
    ) -> Comparison:
        """`reasons` are those of the plan, by tensor name, if we made the file ourselves.

        `source` is what the user gave as data, near which there may be labels.
        """
        models = [self.reference, *self.candidates]
        runners = open_runners(models, self.device, self.task)
        module = runners[0].model
        tallies = [AccuracyTally(self.label_offset) for _ in runners]
        by_task = TaskTally(runners[0], len(runners), source, self.label_offset)
        judges = [Judge(runners[0], runner) for runner in runners[1:]]
        drifts = [Drift() for _ in judges]
        limit = _TEXTS_KEPT if runners[0].language else _SAMPLES_KEPT
        keeper = SampleKeeper(in_order=has_state(module), limit=limit)
        all_outputs: list[list[dict[str, Array]]] = [[] for _ in runners]
        labels = []
        for sample, results in run_models(models, runners, self.device, keeper.watch(samples), self.workers):
            by_task.add(sample, results)
            for tally, outputs, kept in zip(tallies, results, all_outputs, strict=True):
                if not by_task.task:
                    tally.add(sample, results[0], outputs)
                if self.metric:
                    kept += outputs_by_sample(sample, outputs)
            for judge, drift, outputs in zip(judges, drifts, results[1:], strict=True):
                judge.add(sample, results[0], outputs)
                drift.add(sample, results[0], outputs)
            labels += (list(sample.truths) or [None] * sample.count) if self.metric else []

        kept_samples = keeper.samples
        # A language model is timed and analysed where it has logits.
        first = next((s for s in kept_samples if s.entry.key in runners[0].language), kept_samples[0])
        figures = [
            {
                "name": model.name or default,
                "bytes": len(model.content),
                "latency_ms": runner.latency_ms(first),
                "metric": float(self.metric(outputs, labels)) if self.metric else None,
                "intervals": tally.intervals(),
                **tally.accuracy(),
            }
            for model, default, runner, tally, outputs in zip(
                models, self._default_names(), runners, tallies, all_outputs, strict=True
            )
        ]
        for own, drift in zip(figures[1:], drifts, strict=True):
            own["over_time"] = drift.curves()
        warnings = _add_task_figures(figures, by_task) if by_task.task else []
        for name in ("agreement", "kl"):  # They are against the float model.
            figures[0].pop(name, None)
            figures[0]["intervals"].pop(name, None)
        obstacle = (
            "the model keeps state between samples" if has_state(module) else obstacle_to_stepping(module)
        )
        if first.moment and runners[0].language:
            obstacle = "a decode step holds a single token"
        warnings += self._float_warnings(runners[0], tallies[0], kept_samples)
        warnings += (
            [Notice("layers-not-analysed", f"Layers were not analysed, since {obstacle}.")]
            if obstacle and self.layers
            else []
        )
        if self.workers.are_asked_for and (has_state(module) or kept_samples[0].moment):
            text = "The samples ran one after another, since the model keeps state between them."
            warnings.append(Notice("ran-in-one-thread", text))
        subset = [s for s in kept_samples if s.entry is first.entry] if self.layers and not obstacle else []
        return Comparison(
            device=self.device,
            samples=keeper.seen,
            normalization=[],
            warnings=warnings,
            task=by_task.task.name if by_task.task else None,
            truth=("labels" if by_task.has_labels else "float") if by_task.task else None,
            float_model=ModelFigures(**figures[0]),
            models=[
                _quantized_figures(own, runners[0], runner, tally, judge, subset, reasons or {})
                for own, runner, tally, judge in zip(
                    figures[1:], runners[1:], tallies[1:], judges, strict=True
                )
            ],
        )

    def _default_names(self) -> list[str]:
        count = len(self.candidates)
        return ["float", *(f"quantized {at + 1}" if count > 1 else "quantized" for at in range(count))]

    def _float_warnings(
        self, runner: Runner, tally: AccuracyTally, samples: Sequence[Sample]
    ) -> Iterator[str]:
        if tally.stray_label is not None:
            yield Notice(
                "labels-not-used",
                f"The labels were not used: there is a label {tally.stray_label}, and the first output has "
                f"{tally.classes} classes. If they are counted differently, give --label-offset.",
            )
        elif accuracy := tally.accuracy():
            text = check_float_model(runner, samples, accuracy["top1"], tally.classes, self.label_offset)
            yield from [Notice("float-model-looks-wrong", text)] if text else []


def _add_task_figures(figures: list[dict[str, Any]], tally: TaskTally) -> list[str]:
    """To the fields of each model, the float one first. Gives the warnings."""
    found = tally.figures()
    for at, (own, each) in enumerate(zip(figures, found, strict=True)):
        estimates = each.against_float | each.figures if at else each.figures
        own |= {name: estimate.value for name, estimate in estimates.items()}
        own["intervals"] = {
            name: estimate.interval for name, estimate in estimates.items() if estimate.interval
        }
        if at:
            own |= {"against_float": each.against_float, "worst_samples": tally.worst_samples(at)}
            own |= {"drop": each.drop.value, "drop_interval": each.drop.interval} if each.drop else {}
    return list(tally.warnings(found[0]))


def _quantized_figures(
    own: dict[str, Any],
    reference: Runner,
    runner: Runner,
    tally: AccuracyTally,
    judge: Judge,
    subset: list[Sample],
    reasons: Mapping[str, str],
) -> QuantizedFigures:
    mark_dequantization(runner.model)
    found: dict[str, Any] = {}
    if subset:
        graph = next(
            entry.graph for entry in entry_points(reference.model) if entry.key == subset[0].entry.key
        )
        inputs = reference.language.get(subset[0].entry.key)
        analysis = analyse_layers(graph, runner, subset, reasons, inputs.logits if inputs else None)
        found = {
            "layers": analysis.layers,
            "unmatched": analysis.unmatched,
            "layer_samples": analysis.samples,
        }
    outputs = [each.errors for each in judge.judgements()]
    if "worst_samples" not in own:  # A task has its own.
        found["worst_samples"] = [
            WorstSample(label=s.label, sqnr_db=round(db, 2), thumbnail=thumbnail(s.pixels))
            for db, s in judge.worst_samples
        ]
    return QuantizedFigures(
        outputs=outputs,
        advice=advise(
            reference.model,
            runner.model,
            outputs,
            found.get("layers", []),
            list(map(str, verify(runner.model))),
        ),
        **own,
        **tally.against_float(),
        **found,
    )


def outputs_by_sample(sample: Sample, outputs: Sequence[Array]) -> list[dict[str, Array]]:
    named = {port.name: value for port, value in zip(sample.entry.outputs, outputs, strict=False)}
    if not sample.is_batch:
        return [named]
    return [{name: value[row : row + 1] for name, value in named.items()} for row in range(sample.count)]
