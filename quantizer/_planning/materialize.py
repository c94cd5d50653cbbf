"""The one place where a plan becomes edits of the graph.

x -> CONV_2D -> SIN    =>    x -> QUANTIZE -> CONV_2D(int8) -> DEQUANTIZE -> SIN
w -> CONV_2D           =>    w(int4) -> DEQUANTIZE -> CONV_2D
"""

import numpy as np

from quantizer._graph import Buffer, Graph, Model, Node, ScaleTensors, Tensor, Use
from quantizer._numerics import DType, QParams, Shape
from quantizer._ops import definition_of
from quantizer._planning.plan import Choice, Plan
from quantizer._planning.recurrent import bound_cell
from quantizer._planning.safe_forms import apply_safe_form

_Buffers = dict[tuple[Buffer | None, Shape, QParams], Buffer]


def materialize(model: Model, plan: Plan) -> None:
    buffers: _Buffers = {}  # Constants that are quantized alike are stored once, across all graphs.
    for graph in model.graphs:
        _Editor(graph, plan, buffers).run()


def _params(choice: Choice | None) -> QParams | None:
    return choice.params if choice else None


def _faulty_type(node: Node) -> DType | None:
    """For a node that came to us quantized, in a form that some kernel gets wrong."""
    source = node.optional_input(0)
    has_scales = source and source.is_quantized and node.outputs and node.output.is_quantized
    return source.dtype if source and has_scales and definition_of(node).fault(node, source.dtype) else None


class _Editor:
    def __init__(self, graph: Graph, plan: Plan, buffers: _Buffers) -> None:
        self._graph, self._plan, self._buffers = graph, plan, buffers
        self._floats = {tensor for tensor in graph.tensors if tensor.dtype is DType.FLOAT32}
        self._names = {tensor.name for tensor in graph.tensors}
        # Each float tensor in each encoding that it exists in. None is float.
        self._forms: dict[tuple[Tensor, QParams | None], Tensor] = {}
        self._expansions: dict[Tensor, Tensor] = {}  # From compressed weights to their DEQUANTIZE's output.

    def run(self) -> None:
        graph, plan = self._graph, self._plan
        for tensor in self._floats:
            params = _params(plan.stored.get(tensor))
            self._forms[tensor, params] = tensor
            if params:
                _encode(tensor, params)
        for node in graph.nodes:
            graph.rewire(node, inputs=[self._operand(Use(node, at)) for at in range(len(node.inputs))])
            definition = definition_of(node)
            if node in plan.types:
                node.version = None
                bound_cell(node)
                if plan.types[node] is DType.INT16:
                    node.options |= definition.int16_options
            elif (
                definition.constraint and (use := Use(node, 1)) in plan.reads and use not in plan.dequantized
            ):
                node.version = None
                node.options |= definition.hybrid_options
        originals = graph.outputs
        graph.outputs = [
            self._form(tensor, _params(plan.returns.get((graph, position))), None)
            for position, tensor in enumerate(originals)
        ]
        self._hand_over_names(originals)
        for node in graph.nodes:
            if node not in plan.uncounted and (dtype := plan.types.get(node) or _faulty_type(node)):
                apply_safe_form(graph, node, dtype, plan.settings.target)

    def _operand(self, use: Use) -> Tensor | None:
        tensor = use.node.inputs[use.position]
        if tensor is None:
            return None
        form = self._form(tensor, _params(self._plan.reads.get(use)), use.node)
        if use not in self._plan.dequantized:
            return form
        if form not in self._expansions:
            expanded = Tensor(self._fresh_name(tensor.name, DType.FLOAT32), DType.FLOAT32, tensor.shape)
            self._graph.add(Node("DEQUANTIZE", (form,), (expanded,)), before=use.node)
            self._expansions[form] = expanded
        return self._expansions[form]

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
                if params and self._needs_detour(tensor.dtype, params.dtype):
                    unsigned = params if params.dtype is DType.UINT8 else tensor.params
                    source = self._form(tensor, unsigned.as_type(DType.INT8), reader)
                self._graph.add(
                    Node("QUANTIZE" if params else "DEQUANTIZE", (source,), (form,)), before=reader
                )
            self._forms[tensor, params] = form
        return self._forms[tensor, params]

    def _needs_detour(self, *types: DType) -> bool:
        """LiteRT has no kernel between these two."""
        return set(types) == {DType.UINT8, DType.INT16} and self._plan.settings.target.kernels.like_litert

    def _fill(self, form: Tensor, constant: Tensor, params: QParams) -> None:
        if params.dtype.bits > 16:  # A bias, which may have been stored with further axes of 1.
            form.shape, form.signature = (constant.value.size,), None
        key = constant.buffer, form.shape, params
        if key not in self._buffers:
            codes = params.quantize_in_slabs(constant.value.reshape(form.shape))
            self._buffers[key] = Buffer.of(codes, params.dtype)
        form.buffer, form.sparsity = self._buffers[key], None
        if params.block:
            grid = np.reshape(params.scales, (form.shape[0], -1))
            scales = Tensor.constant(
                self._fresh_name(f"{constant.name}/scales", DType.FLOAT16), grid, DType.FLOAT16
            )
            form.scale_tensors = ScaleTensors(
                "BlockwiseQuantization", scales, None, {"blockSize": params.block}
            )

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
    tensor.dtype = params.dtype if params else DType.FLOAT32
    tensor.qparams = params if params and params.dtype.is_integer and not params.block else None
    tensor.extras.pop("quantization", None)
