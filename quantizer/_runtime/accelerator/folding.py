"""The work that an accelerator's compiler folds into a neighbour, so that it takes no time of its own."""

from collections.abc import Sequence

from quantizer._graph import Graph, Node, Tensor
from quantizer._ops import Trait, has_trait
from quantizer._targets import operands as of

PADS = ("PAD", "PADV2")
_PARTS = ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V")
_CHAINED = ("ADD", "SUB", "MUL")
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


class Folding:
    def __init__(self, graph: Graph, partition: Sequence[Node], *, chains: bool) -> None:
        self._graph, self._own, self._chains = graph, set(partition), chains

    def is_free(self, node: Node) -> bool:
        """A view of its input, an activation on its producer's way out, or a convolution's padding."""
        if node not in self._own:
            return False
        source, readers = of.source_of(node), node.output.consumers
        if has_trait(node, Trait.RESHAPES):
            return self._stays_inside(node.output) or source.producer in self._own
        if node.op in _PARTS:  # Its readers skip what lies between its rows, which a RESHAPE cannot.
            is_reshaped = any(
                has_trait(each, Trait.RESHAPES) for part in node.outputs for each in part.consumers
            )
            return all(map(self._stays_inside, node.outputs)) and not is_reshaped
        if node.op == "PAD":
            is_spatial = of.as_nhwc(source)[::3] == of.as_nhwc(node.output)[::3]
            is_convolved = all(reader.op in _CONVOLUTIONS for reader in readers)
            return self._stays_inside(node.output) and is_spatial and is_convolved
        if self._chains and node.op in _CHAINED:
            return any(t.shape == node.output.shape and self.is_redirectable(t) for t in node.present_inputs)
        if has_trait(node, Trait.CLAMPS) or node.op == "QUANTIZE":
            return self.is_redirectable(source)
        if has_trait(node, Trait.UNARY) and (producer := source.producer):
            has_activation = producer.options.get("fused_activation_function") or has_trait(
                producer, Trait.UNARY
            )
            return self._is_private(source) and not has_activation
        return False

    def is_redirectable(self, tensor: Tensor) -> bool:
        """Whether its producer can write it straight into a larger tensor, or in another scale."""
        producer = tensor.producer
        if producer is None or has_trait(producer, Trait.RESHAPES) or producer.op in _PARTS:
            return False
        return self._is_private(tensor)

    def comes_from_outside(self, tensor: Tensor) -> bool:
        return tensor.producer not in self._own

    def _is_private(self, tensor: Tensor) -> bool:
        return tensor.producer in self._own and len(tensor.uses) == 1 and tensor not in self._graph.outputs

    def _stays_inside(self, tensor: Tensor) -> bool:
        return tensor not in self._graph.outputs and self._own.issuperset(tensor.consumers)
