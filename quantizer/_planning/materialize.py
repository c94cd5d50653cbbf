"""The one place where a plan becomes edits of the graph.

x -> CONV_2D -> SIN    =>    x -> QUANTIZE -> CONV_2D(int8) -> DEQUANTIZE -> SIN
"""

from dataclasses import replace

from quantizer._graph import Buffer, Graph, Model, Node, Tensor, Use
from quantizer._numerics import DType, QParams, Shape
from quantizer._ops import definition_of
from quantizer._planning.plan import Choice, Plan

_Buffers = dict[tuple[Buffer | None, Shape, QParams], Buffer]


def materialize(model: Model, plan: Plan) -> None:
    buffers: _Buffers = {}  # Constants that are quantized alike are stored once, across all graphs.
    for graph in model.graphs:
        _Editor(graph, plan, buffers).run()


def _params(choice: Choice | None) -> QParams | None:
    return choice.params if choice else None


class _Editor:
    def __init__(self, graph: Graph, plan: Plan, buffers: _Buffers) -> None:
        self._graph, self._plan, self._buffers = graph, plan, buffers
        self._floats = {tensor for tensor in graph.tensors if tensor.dtype is DType.FLOAT32}
        self._names = {tensor.name for tensor in graph.tensors}
        # Each float tensor in each encoding that it exists in. None is float.
        self._forms: dict[tuple[Tensor, QParams | None], Tensor] = {}

    def run(self) -> None:
        graph, plan = self._graph, self._plan
        for tensor in self._floats:
            params = _params(plan.stored.get(tensor))
            self._forms[tensor, params] = tensor
            if params:
                _encode(tensor, params)
        for node in graph.nodes:
            wanted = [_params(plan.reads.get(Use(node, position))) for position in range(len(node.inputs))]
            pairs = zip(node.inputs, wanted, strict=True)
            graph.rewire(
                node, inputs=[tensor and self._form(tensor, params, node) for tensor, params in pairs]
            )
            if node in plan.types:
                node.version = None
                if plan.types[node] is DType.INT16:
                    node.options |= definition_of(node).int16_options
        originals = graph.outputs
        graph.outputs = [
            self._form(tensor, _params(plan.returns.get((graph, position))), None)
            for position, tensor in enumerate(originals)
        ]
        self._hand_over_names(originals)

    def _form(self, tensor: Tensor, params: QParams | None, reader: Node | None) -> Tensor:
        if tensor not in self._floats:
            return tensor
        if (tensor, params) not in self._forms:
            form = tensor.clone(name=self._fresh_name(tensor.name, params.dtype if params else DType.FLOAT32))
            _encode(form, params)
            if tensor.is_constant and params:
                self._fill(form, tensor, params)
            else:
                source = tensor
                if params and {tensor.dtype, params.dtype} == {
                    DType.UINT8,
                    DType.INT16,
                }:  # No kernel does this.
                    source = self._form(
                        tensor, _as_int8(params if params.dtype is DType.UINT8 else tensor.params), reader
                    )
                self._graph.add(
                    Node("QUANTIZE" if params else "DEQUANTIZE", (source,), (form,)), before=reader
                )
            self._forms[tensor, params] = form
        return self._forms[tensor, params]

    def _fill(self, form: Tensor, constant: Tensor, params: QParams) -> None:
        if params.dtype.bits > 16:  # A bias, which may have been stored with further axes of 1.
            form.shape, form.signature = (constant.value.size,), None
        key = constant.buffer, form.shape, params
        if key not in self._buffers:
            self._buffers[key] = Buffer.of(params.quantize(constant.value.reshape(form.shape)), params.dtype)
        form.buffer, form.sparsity = self._buffers[key], None

    def _fresh_name(self, name: str, dtype: DType) -> str:
        candidate, count = f"{name}_{dtype}", 1
        while candidate in self._names:
            count += 1
            candidate = f"{name}_{dtype}_{count}"
        self._names.add(candidate)
        return candidate

    def _hand_over_names(self, original_outputs: list[Tensor]) -> None:
        """Outputs keep their names, and so does a constant whose float form is gone."""
        graph = self._graph
        names = [tensor.name for tensor in original_outputs]
        for original, output, name in zip(original_outputs, graph.outputs, names, strict=True):
            if original.name == name and original not in graph.outputs and original not in graph.inputs:
                original.name = self._fresh_name(name, original.dtype)
            output.name = name
        heirs = {t: form for (t, _), form in reversed(self._forms.items()) if t.is_constant and form is not t}
        for constant, heir in heirs.items():
            if not graph.consumer_count(constant) and heir not in graph.outputs:
                heir.name = constant.name


def _encode(tensor: Tensor, params: QParams | None) -> None:
    tensor.dtype, tensor.qparams = params.dtype if params else DType.FLOAT32, params
    tensor.extras.pop("quantization", None)


def _as_int8(params: QParams) -> QParams:
    return replace(params, dtype=DType.INT8, zero_points=(params.zero_point - 128,))
