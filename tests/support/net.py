"""Builds TFLite files with LiteRT's own bindings, and asks LiteRT for each operator's shapes."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb
from ai_edge_litert.interpreter import Interpreter, OpResolverType

SAME, VALID = fb.Padding.SAME, fb.Padding.VALID
RELU, RELU_N1_TO_1, RELU6, FUSED_TANH = 1, 2, 3, 4

_TABLES = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    "L2_NORMALIZATION": "L2Norm",
    "STABLEHLO_COMPOSITE": "StableHLOComposite",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    **{f"BIDIRECTIONAL_SEQUENCE_{cell}": f"BidirectionalSequence{cell}" for cell in ("LSTM", "RNN")},
    **{name: name for name in ("LSTM", "RNN", "SVDF")},
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
}


@dataclass(eq=False)
class Ref:
    index: int
    name: str
    shape: tuple
    dtype: str
    value: np.ndarray | None = None


def quantization(scale, zero_point=0, axis=0):
    scales = np.atleast_1d(np.float32(scale))
    zero_points = np.broadcast_to(zero_point, scales.shape).astype(np.int64)
    return fb.QuantizationParametersT(scale=scales, zeroPoint=zero_points, quantizedDimension=axis)


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpack(content):
    return fb.ModelT.InitFromPackedBuf(content, 0)


class Net:
    """One subgraph. `body()` starts another in the same file."""

    def __init__(self, seed=0, model=None):
        self.rng = np.random.default_rng(seed)
        self.model = model or fb.ModelT(3, [], [], buffers=[fb.BufferT()], metadata=[], signatureDefs=[])
        self.graph = fb.SubGraphT([], [], [], [])
        self.index = len(self.model.subgraphs)
        self.model.subgraphs.append(self.graph)
        self.inputs = []

    def body(self):
        return Net(self.rng.integers(2**31), self.model)

    def tensor(self, shape, dtype="float32", name=None, q=None, **fields):
        """A -1 in `shape` makes that size dynamic."""
        name = name or f"t{self.index}_{len(self.graph.tensors)}"
        stored = tuple(1 if size == -1 else int(size) for size in shape)
        table = fb.TensorT(
            list(stored), getattr(fb.TensorType, dtype.upper()), name=name, hasRank=True, **fields
        )
        table.shapeSignature = list(shape) if -1 in shape else None
        table.quantization = quantization(*q) if q else None
        self.graph.tensors.append(table)
        return Ref(len(self.graph.tensors) - 1, name, stored, dtype)

    def input(self, *shape, dtype="float32", name=None, q=None):
        self.inputs.append(self.tensor(shape, dtype, name, q))
        self.graph.inputs.append(self.inputs[-1].index)
        return self.inputs[-1]

    def buffer(self, content):
        self.model.buffers.append(fb.BufferT(np.frombuffer(content, np.uint8)))
        return len(self.model.buffers) - 1

    def const(self, value, dtype=None, name=None, q=None):
        value = np.asarray(value)
        dtype = dtype or {"f": "float32", "i": "int32"}.get(value.dtype.kind, value.dtype.name)
        if dtype == "int4":
            nibbles = np.append(value.ravel(), [0] * (value.size % 2)).astype(np.uint8) & 15
            content = (nibbles[0::2] | nibbles[1::2] << 4).tobytes()
        else:
            content = value.astype(dtype).tobytes()
        ref = self.tensor(value.shape, dtype, name, q, buffer=self.buffer(content))
        ref.value = value
        return ref

    def random(self, *shape, scale=1.0, name=None):
        return self.const(self.rng.normal(0, scale, shape), name=name)

    def op(self, code, *operands, shape=None, dtype=None, count=1, name=None, q=None, **options):
        """Operands that are not tensors become constants. Options are named as in the bindings."""
        operands = [x if x is None or isinstance(x, Ref) else self.const(x) for x in operands]
        present = [x for x in operands if x]
        if dtype is None:
            dtype = (
                "float32"
                if any(x.dtype == "float32" for x in present)
                else present[0].dtype
                if present
                else ""
            )
        dtypes = [dtype] * count if isinstance(dtype, str) else dtype
        outputs = [
            self.tensor(shape or (), each, name and name + "'" * at, q) for at, each in enumerate(dtypes)
        ]
        self._append(code, operands, outputs, options)
        if shape is None and outputs:
            self._infer_shapes(present, outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def call(self, code, operands, like, **options):
        """An operator with bodies, whose outputs look like the given tensors."""
        outputs = [self.tensor(ref.shape, ref.dtype) for ref in like]
        self._append(code, [x if isinstance(x, Ref) else self.const(x) for x in operands], outputs, options)
        return outputs

    def _append(self, code, operands, outputs, options):
        number = code if isinstance(code, int) else getattr(fb.BuiltinOperator, code.partition(":")[0])
        custom = code.partition(":")[2] if number == fb.BuiltinOperator.CUSTOM else None
        version = 2 if code == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(fb.OperatorCodeT(min(number, 127), custom, version, number))
        inputs = [x.index if x else -1 for x in operands]
        operator = fb.OperatorT(len(self.model.operatorCodes) - 1, inputs, [x.index for x in outputs])
        if options:
            table = _TABLES.get(code, code.title().replace("_", "")) + "Options"
            union = "builtinOptions" if hasattr(fb.BuiltinOptions, table) else "builtinOptions2"
            setattr(operator, f"{union}Type", getattr(getattr(fb, f"B{union[1:]}"), table))
            setattr(operator, union, getattr(fb, f"{table}T")(**options))
        self.graph.operators.append(operator)

    def _infer_shapes(self, operands, outputs):
        free = list(dict.fromkeys(x for x in operands if x.value is None))
        operator = self.graph.operators[-1]
        alone = fb.OperatorT(**{**vars(operator), "opcodeIndex": 0})
        graph = fb.SubGraphT(self.graph.tensors, [x.index for x in free], operator.outputs, [alone])
        model = fb.ModelT(3, self.model.operatorCodes[-1:], [graph], buffers=self.model.buffers)
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(model_content=pack(model), experimental_op_resolver_type=plain)
        interpreter.allocate_tensors()
        for ref in free:
            interpreter.set_tensor(ref.index, np.zeros(ref.shape, ref.dtype))
        if not any(ref.dtype == "int4" for ref in operands):
            interpreter.invoke()
        for ref, detail in zip(outputs, interpreter.get_output_details(), strict=True):
            ref.shape = tuple(detail["shape"].tolist())
            self.graph.tensors[ref.index].shape = list(ref.shape)

    def conv(self, x, channels, size=3, scale=1.0, bias=True, **options):
        spread = scale / np.sqrt(size * size * x.shape[3])
        operands = (
            self.random(channels, size, size, x.shape[3], scale=spread),
            self.random(channels, scale=0.1 * scale),
        )
        options = {"padding": SAME, "strideW": 1, "strideH": 1} | options
        return self.op("CONV_2D", x, operands[0], operands[1] if bias else None, **options)

    def dense(self, x, channels, scale=1.0, **options):
        weights = self.random(channels, x.shape[-1], scale=scale / np.sqrt(x.shape[-1]))
        bias = self.random(channels, scale=0.1 * scale)
        return self.op("FULLY_CONNECTED", x, weights, bias, **{"keepNumDims": True} | options)

    def pool(self, code, x, size=2, stride=2, **options):
        window = {"filterWidth": size, "filterHeight": size, "strideW": stride, "strideH": stride}
        return self.op(code, x, **{"padding": VALID} | window | options)

    def softmax(self, x, **more):
        return self.op("SOFTMAX", x, beta=1.0, **more)

    def concat(self, *parts, axis=-1, **options):
        return self.op("CONCATENATION", *parts, axis=axis, **options)

    def layer_norm(self, x, epsilon=1e-5):
        mean = self.op("MEAN", x, [-1], keepDims=True)
        variance = self.op("MEAN", self.op("SQUARED_DIFFERENCE", x, mean), [-1], keepDims=True)
        factor = self.op("RSQRT", self.op("ADD", variance, epsilon))
        return self.op("MUL", self.op("SUB", x, mean), factor)

    def returns(self, *outputs, signature=None):
        self.graph.outputs = [ref.index for ref in outputs]
        if signature:
            sides = (
                [fb.TensorMapT(f"{ref.name}_key", ref.index) for ref in side]
                for side in (self.inputs, outputs)
            )
            self.model.signatureDefs.append(fb.SignatureDefT(*sides, signature, self.index))
        return self.index

    def build(self, *outputs, signature=None):
        if outputs:
            self.returns(*outputs, signature=signature)
        return pack(self.model)

    def samples(self, count=24, seed=1):
        """Normal floats, booleans, and integers below 2, as a list of lists in input order."""
        rng = np.random.default_rng(seed)

        def draw(ref):
            values = rng.normal(size=ref.shape) if ref.dtype == "float32" else rng.integers(2, size=ref.shape)
            return np.asarray(values).astype(ref.dtype)

        return [[draw(ref) for ref in self.inputs] for _ in range(count)]
