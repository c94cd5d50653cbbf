"""A model's layers, with their types, sizes, parameters and marks, and the rules that it breaks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from quantizer._graph import Model, Node, Tensor, entry_points
from quantizer._passes import mark_dequantization
from quantizer._passes.sensitivity import find_sensitive
from quantizer._planning import verify
from quantizer._text import printable, shorten, size_text, table


@dataclass(frozen=True)
class TensorView:
    name: str
    type: str
    shape: list[int]  # -1 where the size varies.
    bytes: int  # In the file.
    scale: list[float | None]  # None where the file holds NaN or infinity.
    zero_point: list[int]
    axis: int | None
    marks: list[str]

    @classmethod
    def of(cls, tensor: Tensor, name: str | None = None) -> "TensorView":
        params = tensor.qparams
        return cls(
            tensor.name if name is None else name,
            str(tensor.dtype),
            list(tensor.dimensions),
            tensor.buffer.bytes.size if tensor.buffer else 0,
            [scale if abs(scale) < float("inf") else None for scale in params.scales] if params else [],
            list(params.zero_points) if params else [],
            params.axis if params and params.is_per_axis else None,
            sorted(mark.value for mark in tensor.marks),
        )

    @property
    def form(self) -> str:
        return f"{self.type}[{','.join(map(str, self.shape))}]"

    @property
    def parameters(self) -> str:
        if len(self.scale) > 1:
            return f"{len(self.scale)} scales"
        return f"{self.scale[0] or 0:.3g} {self.zero_point[0]:+d}" if self.scale else ""


@dataclass(frozen=True)
class InspectedNode:
    subgraph: int
    operator: str
    version: int | None
    inputs: list[TensorView]
    outputs: list[TensorView]
    marks: list[str]
    sensitive_because: str | None


@dataclass(frozen=True)
class Interface:
    signature: str | None
    inputs: list[TensorView]
    outputs: list[TensorView]


@dataclass(frozen=True)
class Inspection:
    bytes: int
    interfaces: list[Interface]
    layers: list[InspectedNode]
    violations: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"{size_text(self.bytes)}, {len(self.layers)} operators"]
        for interface in self.interfaces:
            lines += [
                "",
                "No signature"
                if interface.signature is None
                else f"Signature {shorten(interface.signature)}",
            ]
            sides = (("  input", interface.inputs), ("  output", interface.outputs))
            lines += table(
                [(side, shorten(t.name), t.form, t.parameters) for side, views in sides for t in views]
            )
        for subgraph, layers in groupby(self.layers, lambda layer: layer.subgraph):
            header = ("operator", "output", "type", "scale, zero", "constants", "marks")
            lines += ["", f"Subgraph {subgraph}", *table([header, *map(_row, layers)])]
        lines += [
            "",
            "Broken rules" if self.violations else "No rule is broken.",
            *(f"  {v}" for v in self.violations),
        ]
        return printable("\n".join(lines))


def _row(layer: InspectedNode) -> tuple[str, ...]:
    constants = [view for view in layer.inputs if view.bytes]
    largest = max(constants, key=lambda view: view.bytes, default=None)
    stored = f"{size_text(sum(view.bytes for view in constants))} {largest.type}" if largest else ""
    if largest and largest.axis is not None:
        stored += f"/axis {largest.axis}"
    marks = dict.fromkeys([*layer.marks, *(mark for view in constants for mark in view.marks)])
    output = [(shorten(view.name, 24), view.form, view.parameters) for view in layer.outputs[:1]] or [
        ("", "", "")
    ]
    return shorten(layer.operator, 24), *output[0], stored, " ".join(marks)


def inspect_model(model: Model, size: int, breaches: Sequence[str] = ()) -> Inspection:
    """`breaches` are the broken rules of a target, which follow those of the format."""
    mark_dequantization(model)
    sensitive = {node: str(reason) for node, reason in find_sensitive(model).items()}

    def layer(subgraph: int, node: Node) -> InspectedNode:
        inputs, outputs = (
            list(map(TensorView.of, tensors)) for tensors in (node.present_inputs, node.outputs)
        )
        marks = sorted(mark.value for mark in node.marks) + ["sensitive"] * (node in sensitive)
        return InspectedNode(subgraph, node.op, node.version, inputs, outputs, marks, sensitive.get(node))

    return Inspection(
        size,
        [
            Interface(
                entry.key,
                *([TensorView.of(p.tensor, p.name) for p in side] for side in (entry.inputs, entry.outputs)),
            )
            for entry in entry_points(model)
        ],
        [layer(index, node) for index, graph in enumerate(model.graphs) for node in graph.nodes],
        [*map(str, verify(model)), *breaches],
    )
