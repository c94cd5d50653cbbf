"""LiteRT runs the files, and the `tflite` package reads them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tflite
from ai_edge_litert.interpreter import Interpreter, OpResolverType

REFERENCE = OpResolverType.BUILTIN_REF
BUILTIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
XNNPACK = OpResolverType.AUTO

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the model corpus is not in ../shared")


class LiteRT:
    def __init__(self, content, resolver=BUILTIN, in_place=True):
        """Working in place, LiteRT can overwrite a tensor that a chain of RESHAPEs still shares."""
        self.interpreter = Interpreter(
            model_content=content,
            experimental_op_resolver_type=resolver,
            experimental_preserve_all_tensors=not in_place,
        )
        self.interpreter.allocate_tensors()

    def raw(self, inputs):
        interpreter = self.interpreter
        for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
            if tuple(detail["shape"]) != value.shape:
                interpreter.resize_tensor_input(detail["index"], value.shape)
        interpreter.allocate_tensors()
        for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
            if value.size:
                interpreter.set_tensor(detail["index"], value)
        interpreter.invoke()
        return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]

    def encoded(self, position, value):
        return encode(value, self.interpreter.get_input_details()[position])

    def real(self, inputs):
        """Float values in and out, whatever the interface."""
        sources, targets = self.interpreter.get_input_details(), self.interpreter.get_output_details()
        outputs = self.raw([encode(value, detail) for value, detail in zip(inputs, sources, strict=True)])
        return [decode(value, detail) for value, detail in zip(outputs, targets, strict=True)]


def encode(value, detail):
    scale, zero_point = detail["quantization"]
    if not scale or value.dtype.kind != "f":
        return value
    limits = np.iinfo(detail["dtype"])
    return np.clip(np.round(value / scale) + zero_point, limits.min, limits.max).astype(detail["dtype"])


def decode(value, detail):
    scale, zero_point = detail["quantization"]
    return (value.astype(np.float32) - zero_point) * scale if scale else value


def outputs_of(content, samples, resolver=BUILTIN, in_place=True):
    """For each output, its values over all samples, flat."""
    judge = LiteRT(content, resolver, in_place)
    columns = zip(*(judge.real(sample) for sample in samples), strict=True)
    return [np.concatenate([value.ravel() for value in column]) for column in columns]


def sqnr(expected, actual):
    expected = np.asarray(expected, np.float64)
    noise = np.sum((expected - actual) ** 2)
    return np.inf if noise == 0 else 10 * np.log10(np.sum(expected**2) / noise)


def worst_sqnr(original, changed, samples, resolvers=(BUILTIN, XNNPACK)):
    expected = outputs_of(original, samples)
    runs = (outputs_of(changed, samples, resolver) for resolver in resolvers)
    return np.min([sqnr(*pair) for run in runs for pair in zip(expected, run, strict=True)])


_OPERATORS = {code: name for name, code in vars(tflite.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}


@dataclass(eq=False)
class ParsedTensor:
    name: str
    type: str
    shape: tuple
    signature: tuple
    scales: tuple
    zero_points: tuple
    axis: int
    buffer: int
    data: bytes

    @property
    def params(self):
        return (*self.scales, *self.zero_points)

    @property
    def value(self):
        return np.frombuffer(self.data, self.type).reshape(self.shape)


@dataclass(eq=False)
class ParsedOperator:
    name: str
    version: int
    inputs: list
    outputs: list

    @property
    def output(self):
        return self.outputs[0]


def _vector(table, field):
    return (
        tuple(getattr(table, field)(at) for at in range(getattr(table, f"{field}Length")())) if table else ()
    )


class Parsed:
    """One subgraph of a file."""

    def __init__(self, content, subgraph=0):
        self.model = model = tflite.Model.GetRootAs(content, 0)
        graph = model.Subgraphs(subgraph)
        self.tensors = [self._tensor(table) for table in _vector(graph, "Tensors")]
        self.inputs, self.outputs = self._pick(graph, "Inputs"), self._pick(graph, "Outputs")
        self.operators = []
        for table in _vector(graph, "Operators"):
            code = model.OperatorCodes(table.OpcodeIndex())
            name = _OPERATORS.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()))
            operands = self._pick(table, "Inputs"), self._pick(table, "Outputs")
            self.operators.append(ParsedOperator(name, code.Version(), *operands))

    def _pick(self, table, field):
        return [self.tensors[index] if index >= 0 else None for index in _vector(table, field)]

    def _tensor(self, table):
        params, buffer = table.Quantization(), self.model.Buffers(table.Buffer())
        return ParsedTensor(
            (table.Name() or b"").decode(errors="replace"),
            _TYPES[table.Type()],
            _vector(table, "Shape"),
            _vector(table, "ShapeSignature"),
            _vector(params, "Scale"),
            _vector(params, "ZeroPoint"),
            params.QuantizedDimension() if params else 0,
            table.Buffer(),
            buffer.DataAsNumpy().tobytes() if buffer.DataLength() else b"",
        )

    @property
    def names(self):
        return [operator.name for operator in self.operators]

    def all(self, name):
        return [operator for operator in self.operators if operator.name == name]

    def one(self, name):
        (operator,) = self.all(name)
        return operator

    def producer(self, tensor):
        return next((operator for operator in self.operators if tensor in operator.outputs), None)

    def reading(self, dtype):
        """The names of the operators, conversions aside, with an input of this type."""
        return [
            operator.name
            for operator in self.operators
            if "QUANTIZE" not in operator.name and any(t and t.type == dtype for t in operator.inputs)
        ]

    @property
    def requantizations(self):
        return [operator for operator in self.all("QUANTIZE") if operator.inputs[0].type != "float32"]


def subgraphs(content):
    return [Parsed(content, index) for index in range(tflite.Model.GetRootAs(content, 0).SubgraphsLength())]
