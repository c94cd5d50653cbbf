"""The float model as the yardstick for quantized ones."""

from quantizer._api.model import Model
from quantizer._evaluation import Runner
from quantizer._formats import write_model
from quantizer._passes import mark_dequantization, prepare_as_reference


def reference_runner(model: Model, device: str = "litert") -> Runner:
    graphs = model._editable()
    content = write_model(graphs) if prepare_as_reference(graphs) else model._content
    mark_dequantization(graphs)
    return Runner(graphs, content, device)
