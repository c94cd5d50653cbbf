"""The LLVM module of a whole model: its kernels, its constants, and the four functions of its header."""

from collections.abc import Sequence

from quantizer._firmware.flatten import Listing
from quantizer._firmware.memory import Layout
from quantizer._firmware.routine import ATTRIBUTES, OVERREAD, Operand, Scratch
from quantizer._firmware.steps import Call, Phase, Step
from quantizer._graph import Node, Tensor
from quantizer._numerics import Array
from quantizer._runtime.codegen.ir.values import Text

_ESCAPES = [f"\\{byte:02x}" for byte in range(256)]


class _Constants:
    """One block of read-only memory, which holds equal tables once."""

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._offsets: dict[bytes, int] = {}

    def offset(self, table: Array) -> int:
        content = table.tobytes()
        if content not in self._offsets:
            self._bytes += bytes(-len(self._bytes) % 8)
            self._offsets[content] = len(self._bytes)
            self._bytes += content
        return self._offsets[content]

    def definition(self) -> str:
        content = self._bytes + bytes(OVERREAD)
        text = "".join(map(_ESCAPES.__getitem__, content))
        return f'@constants = internal constant [{len(content)} x i8] c"{text}", align 16'


class _Function:
    def __init__(self, layout: Layout, constants: _Constants) -> None:
        self._layout, self._constants = layout, constants
        self._text = Text()
        self._label("%start")

    def _label(self, name: str) -> None:
        self._block = name
        self._text.lines.append(f"{name[1:]}:")

    def body(self, steps: Sequence[Step]) -> str:
        for step in steps:
            if step.nodes[0].op in ("LABEL", "JUMP"):
                self._control(step.nodes[0])
            for phase in step.phases:
                self._phase(step, phase)
        return "\n".join(self._text.lines)

    def _control(self, node: Node) -> None:
        label, following = f"%label{node.options['label']}", self._text.name()
        if node.options["is_conditional"]:
            place = self._text.assign(
                f"getelementptr i8, ptr %arena, i32 {self._layout.offsets[node.input(0)]}"
            )
            is_true = self._text.assign(f"icmp ne i8 {self._text.assign(f'load i8, ptr {place}')}, 0")
            self._text.lines.append(f"br i1 {is_true}, label {following}, label {label}")
        else:
            self._text.lines.append(f"br label {label}")
        self._label(label if node.op == "LABEL" else following)

    def _phase(self, step: Step, phase: Phase) -> None:
        if phase.turns == 1:
            for call in phase.calls:
                self._call(step, call, [str(number) for number in self._numbers(step, call)])
            return
        text, before = self._text, self._block
        body, after, following = text.name(), text.name(), text.name()
        text.lines.append(f"br label {body}")
        self._label(body)
        turn = text.assign(f"phi i32 [0, {before}], [{following}, {body}]")
        for call, strides in zip(phase.calls, phase.strides, strict=True):
            numbers = [
                text.assign(f"add i32 {text.assign(f'mul i32 {turn}, {stride}')}, {number}")
                for number, stride in zip(self._numbers(step, call), strides, strict=True)
            ]
            self._call(step, call, numbers)
        text.lines.append(f"{following} = add i32 {turn}, 1")
        again = text.assign(f"icmp ne i32 {following}, {phase.turns}")
        text.lines.append(f"br i1 {again}, label {body}, label {after}")
        self._label(after)

    def _numbers(self, step: Step, call: Call) -> list[int]:
        starts = [self._start(step, operand) for operand in call.operands]
        return [number + start for number, start in zip(call.numbers, [*starts, 0, 0], strict=False)]

    def _start(self, step: Step, operand: Operand) -> int:
        if isinstance(operand, Scratch):
            return self._layout.offsets.get(step, 0)
        return (
            self._layout.offsets[operand] if isinstance(operand, Tensor) else self._constants.offset(operand)
        )

    def _call(self, step: Step, call: Call, numbers: list[str]) -> None:
        text, arguments = self._text, []
        for operand, offset in zip(call.operands, numbers, strict=False):
            base = "%arena" if isinstance(operand, Tensor | Scratch) else "@constants"
            arguments.append("ptr " + text.assign(f"getelementptr i8, ptr {base}, i32 {offset}"))
        arguments += [f"i32 {row}" for row in numbers[len(call.operands) :]]
        called = f"@{call.routine.name}({', '.join(arguments)})"
        if not call.routine.can_fail:
            text.lines.append(f"call void {called}")
            return
        failed, following = text.assign(f"icmp ne i32 {text.assign(f'call i32 {called}')}, 0"), text.name()
        text.lines.append(f"br i1 {failed}, label %failure, label {following}")
        self._label(following)


def _locator(name: str, offsets: list[int]) -> str:
    """A function from an index to a tensor's place, or to NULL."""
    lines, found = [], "null"
    for index, offset in enumerate(offsets):
        lines += [
            f"%at{index} = getelementptr i8, ptr %arena, i32 {offset}",
            f"%is{index} = icmp eq i32 %index, {index}",
            f"%found{index} = select i1 %is{index}, ptr %at{index}, ptr {found}",
        ]
        found = f"%found{index}"
    return "\n".join(
        [f"define ptr @{name}(ptr %arena, i32 %index) {ATTRIBUTES} {{", *lines, f"ret ptr {found}", "}"]
    )


def module_source(name: str, listing: Listing, steps: list[Step], reset: list[Step], layout: Layout) -> str:
    constants, routines = _Constants(), [routine for step in (*steps, *reset) for routine in step.routines]
    run, start = (_Function(layout, constants).body(each) for each in (steps, reset))
    parts = [
        *{routine.name: routine.source for routine in routines}.values(),
        *{key: line for routine in routines for key, line in routine.declarations.items()}.values(),
        f"define i32 @{name}_run(ptr %arena) optsize {ATTRIBUTES} {{\n{run}",
        "ret i32 0\nfailure:\nret i32 1\n}",
        f"define void @{name}_reset(ptr %arena) optsize {ATTRIBUTES} {{\n{start}\nret void\n}}",
        _locator(f"{name}_input", [layout.offsets[tensor] for tensor in listing.inputs]),
        _locator(f"{name}_output", [layout.offsets[tensor] for tensor in listing.outputs]),
        constants.definition(),
    ]
    return "\n".join(parts)
