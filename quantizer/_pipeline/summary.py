"""What is told about a finished quantization: the report, and the HTML page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from quantizer import _graph
from quantizer._algorithms.candidate import Built
from quantizer._data import Sample
from quantizer._evaluation.detection.naming import TaskChoice
from quantizer._evaluation.judge import Judgement
from quantizer._evaluation.results import JudgedOutput
from quantizer._notices import code_of
from quantizer._numerics import DType
from quantizer._ops import Trait, has_trait
from quantizer._ops.conversions import CONVERSIONS
from quantizer._pipeline.compare import ComparisonJob
from quantizer._pipeline.gathering import SeenData
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.tuning import Tuning
from quantizer._pipeline.verdict import Verdict
from quantizer._planning import Plan
from quantizer._planning.precision import computes_in_float
from quantizer._reporting import FallbackOperator, OutputFidelity, Report
from quantizer._reporting.report import Goal, MethodGain, SkippedLayer, StateEncoding


def report_on(
    original: ModelFile,
    data: SeenData,
    tuning: Tuning,
    verdict: Verdict,
    effort: str,
    ranges: str | None,
    goal: Goal | None,
    warnings: list[str],
) -> Report:
    file = tuning.file
    return Report(
        scheme=file.plan.settings.scheme.name,
        ranges=ranges or "minmax",
        effort=effort,
        samples=data.seen,
        ignored_files=data.ignored_files,
        normalization=data.normalization,
        float_bytes=len(original.content),
        quantized_bytes=len(file.content),
        **_type_counts(file.model, file.plan),
        methods=[
            MethodGain(
                name=each.method,
                gain_db=round(each.gain_db, 2),
                is_kept=each.is_kept,
                objection=each.objection,
                skipped=[
                    SkippedLayer(operator=node.op, output=node.name, reason=why)
                    for node, why in each.skipped.items()
                ],
            )
            for each in tuning.methods
        ],
        goal=goal,
        states=_states(file.model),
        checked_samples=verdict.samples,
        is_conclusive=verdict.is_conclusive,
        outputs=_output_figures(verdict.figures),
        problems=verdict.problems,
        repairs=file.plan.repairs,
        warnings=list(map(str, warnings)),
        warning_codes=list(map(code_of, warnings)),
    )


def _states(model: _graph.Model) -> list[StateEncoding]:
    return [
        StateEncoding(
            signature=entry.key,
            output=None if out is None else entry.outputs[out].name,
            input=None if at is None else entry.inputs[at].name,
            output_position=out,
            input_position=at,
            type=str(tensor.dtype),
            scale=tensor.params.scale if tensor.is_quantized else None,
            zero_point=tensor.params.zero_point if tensor.is_quantized else None,
        )
        for entry in _graph.entry_points(model)
        for _, out, at in model.states.get(entry.key, ())
        for tensor in [entry.graph.inputs[at or 0] if out is None else entry.graph.outputs[out]]
    ]


def _output_figures(judgements: Sequence[Judgement]) -> list[OutputFidelity]:
    unusual = {each.key: each.errors.sqnr_db for each in judgements if each.is_of_unusual}
    shared = [field.name for field in fields(JudgedOutput)]
    return [
        OutputFidelity(
            **{name: getattr(each.errors, name) for name in shared}, unusual_sqnr_db=unusual.get(each.key)
        )
        for each in judgements
        if not each.is_of_unusual
    ]


def _type_counts(model: _graph.Model, plan: Plan) -> dict[str, Any]:
    """The report's fields on the types in a model that has been built."""
    types = {node: kind for node in model.nodes() if (kind := _type_of(node))}
    counts, base = Counter(types.values()), str(plan.settings.scheme.activations)
    compressed = {
        tensor.buffer: str(tensor.dtype)
        for node in model.nodes()
        if any(tensor.dtype is DType.FLOAT32 for tensor in node.outputs)
        for tensor in node.present_inputs
        if tensor.is_constant and (tensor.is_quantized or tensor.dtype is DType.FLOAT16)
    }
    return {
        **{f"{kind}_operators": counts[kind] for kind in ("int8", "uint8", "int16", "float")},
        "compressed_weights": dict(sorted(Counter(compressed.values()).items())),
        "fallbacks": [
            FallbackOperator(operator=node.op, output=node.name, type=kind, reason=str(plan.reasons[node]))
            for node, kind in types.items()
            if kind != base and node in plan.reasons
        ],
    }


def _type_of(node: _graph.Node) -> str | None:
    if computes_in_float(node):
        return "float"
    if has_trait(node, Trait.RECURRENT) and node.output.is_quantized:  # Its state has 16 bits in any case.
        return str(node.output.dtype)
    # A SOFTMAX that reads int8 and writes int16 is an int8 kernel.
    types = {t.dtype for t in node.present_inputs if t.is_quantized} or {
        t.dtype for t in node.outputs if t.is_quantized
    }
    if not types or node.op in CONVERSIONS:
        return None
    return next((str(dtype) for dtype in (DType.INT16, DType.UINT8) if dtype in types), "int8")


def page(
    reference: ModelFile, file: Built, samples: Sequence[Sample], report: Report, task: TaskChoice
) -> str:
    plan = file.plan
    reasons = {node.input(at).name: choice.reason for (node, at), choice in plan.reads.items()}
    reasons |= {tensor.name: choice.reason for tensor, choice in plan.stored.items()}
    reasons |= {node.name: str(reason) for node, reason in plan.reasons.items()}
    comparison = ComparisonJob(reference, [ModelFile(file.content)], "litert", task=task).run(
        samples, reasons
    )
    warnings = [
        "These figures are from calibration samples, so they are a check and not an evaluation.",
        *report.problems,
        *comparison.warnings,
        *report.warnings,
        *(f"repaired: {each}" for each in report.repairs),
    ]
    return replace(comparison, normalization=report.normalization, warnings=warnings).to_html()
