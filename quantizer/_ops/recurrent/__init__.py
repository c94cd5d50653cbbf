"""The fused recurrent operators, which keep their state in variable tensors.

LSTM and SVDF have integer kernels. `_passes/recurrent` turns the others into operators that have one.
"""

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import DType
from quantizer._ops.definition import Compute, Constraint, Kernel, Operator, UnsupportedError, Versions
from quantizer._ops.recurrent import floats, integer_lstm, integer_svdf, rules
from quantizer._ops.recurrent.operands import SEQUENCE_LSTM, SEQUENCE_RNN, step_count
from quantizer._ops.traits import Trait


def _kernel(on_floats: Kernel, on_codes: Kernel) -> Kernel:
    def kernel(node: Node) -> Compute:
        if all(tensor.dtype is DType.FLOAT32 for tensor in node.present_inputs):
            if misfit := rules.form_misfit(node):
                raise UnsupportedError(misfit)
            return np.errstate(all="ignore")(on_floats(node))
        if misfit := rules.integer_misfit(node) or next(rules.encoding_faults(node), None):
            raise UnsupportedError(misfit)
        return on_codes(node)

    return kernel


def _weights(node: Node) -> dict[int, int]:
    return dict.fromkeys(range(1, len(node.inputs)), 0)


def _quantized(name: str, table: str, versions: Versions, kernel: Kernel) -> Operator:
    return Operator(
        name,
        Constraint.RECURRENT,
        versions,
        kernel,
        options_table=table,
        traits=Trait.RECURRENT,
        matrix_axes=_weights,
    )


def _rewritten(name: str, table: str | None = None) -> Operator:
    reason = "it has no int8 kernel, and could not be unrolled"
    return Operator(
        name, options_table=table, stays_float=reason, traits=Trait.RECURRENT, matrix_axes=_weights
    )


_LSTM_KERNEL = _kernel(floats.lstm, integer_lstm.lstm)

OPERATORS = [
    _quantized("LSTM", "LSTMOptions", Versions(uint8=None), _LSTM_KERNEL),
    _quantized(SEQUENCE_LSTM, "UnidirectionalSequenceLSTMOptions", Versions(1, 1, uint8=None), _LSTM_KERNEL),
    _quantized(
        "SVDF",
        "SVDFOptions",
        Versions(3, uint8=None, runtimes={3: "2.2.0"}),
        _kernel(floats.svdf, integer_svdf.svdf),
    ),
    _rewritten("RNN"),
    _rewritten(SEQUENCE_RNN, "SequenceRNNOptions"),
    _rewritten("BIDIRECTIONAL_SEQUENCE_RNN"),
    _rewritten("BIDIRECTIONAL_SEQUENCE_LSTM"),
]

_NAMES = frozenset(operator.name for operator in OPERATORS)


def inner_tensors(node: Node) -> list[Tensor]:
    """Its states and intermediates. Only its float kernel can show their values."""
    return [*rules.states_of(node), *node.intermediates] if node.op in _NAMES else []


def takes_one_step(node: Node) -> bool:
    """Such an operator is of use only if its state lasts from call to call."""
    return node.op in _NAMES and bool(rules.states_of(node)) and step_count(node) == 1
