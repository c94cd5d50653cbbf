"""One module for each kind of kernel."""

from collections.abc import Callable

from quantizer._firmware.flatten import refusing
from quantizer._firmware.isa import Isa
from quantizer._firmware.kernels import (
    dense,
    depthwise,
    elementwise,
    functions,
    indexing,
    matmul,
    movement,
    pooling,
    recurrent,
    reductions,
    resize,
    softmax,
)
from quantizer._firmware.routine import Routine, RoutineBuilder
from quantizer._graph import Node
from quantizer._ops import UnsupportedError
from quantizer._runtime.schedule.support import KINDS, Kind

KERNELS: dict[str, Callable[[RoutineBuilder, Node], None]] = {
    **{op: movement.move for op, kind in KINDS.items() if kind in (Kind.MOVEMENT, Kind.RESHAPE)},
    **dict.fromkeys(functions.OPERATORS, elementwise.elementwise),
    **dict.fromkeys(("CONV_2D", "FULLY_CONNECTED"), dense.convolution),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), pooling.pool),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), reductions.reduce),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), reductions.position),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"), softmax.normalize),
    **dict.fromkeys(("GATHER", "EMBEDDING_LOOKUP"), indexing.look_up),
    "BATCH_MATMUL": matmul.batch_matmul,
    "CONCATENATION": movement.concatenation,
    "COPY": movement.copy,
    "DEPTHWISE_CONV_2D": depthwise.convolution,
    "DYNAMIC_UPDATE_SLICE": indexing.update_slice,
    "GATHER_ND": indexing.gather_nd,
    "RESIZE_BILINEAR": resize.bilinear,
    "SLICE": indexing.slice_,
    "SVDF": recurrent.svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": recurrent.lstm,
}


def routine_for(node: Node, isa: Isa, *, is_compact: bool, in_strips: bool = False) -> Routine:
    emit = RoutineBuilder(isa, is_compact=is_compact, in_strips=in_strips)
    with refusing(node):
        if node.op not in KERNELS:
            raise UnsupportedError("no kernel for this operator")
        KERNELS[node.op](emit, node)
    return emit.finish()
