"""One module for each kind of kernel."""

from collections.abc import Callable, Iterator

from quantizer._runtime.codegen.ir import Emitter, Kernel
from quantizer._runtime.codegen.isa import Isa
from quantizer._runtime.codegen.kernels import (
    dense,
    depthwise,
    encoding,
    loops,
    matmul,
    movement,
    pooling,
    reductions,
    rows,
)
from quantizer._runtime.reference import blamed_on
from quantizer._runtime.schedule import Group, Schedule
from quantizer._runtime.schedule.windows import START_POSITIONS

_BY_HEAD: dict[str | None, Callable[[Emitter, Group], None]] = {
    None: rows.standalone,
    "CONV_2D": dense.convolution,
    "FULLY_CONNECTED": dense.pointwise,
    "DEPTHWISE_CONV_2D": depthwise.convolution,
    "BATCH_MATMUL": matmul.batch_matmul,
    "COUNT": loops.count,
    **dict.fromkeys(START_POSITIONS, movement.window),
    "ENCODE": encoding.encode,
    "RESIZE_BILINEAR": pooling.resize_unsigned,
    "INTERPOLATE": pooling.interpolate,
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), pooling.pool),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), reductions.reduce),
    **dict.fromkeys(("GATHER", "EMBEDDING_LOOKUP"), movement.look_up),
}


def kernels_for(group: Group, schedule: Schedule, isa: Isa, threads: int) -> Iterator[Kernel]:
    if group.moves_data:
        for copy in group.copies:
            emit = Emitter(schedule.shapes, isa, threads)
            movement.copy(emit, copy)
            yield emit.finish()
    elif group.outputs:
        emit = Emitter(schedule.shapes, isa, threads)
        with blamed_on(group.head or group.nodes[0]):
            _BY_HEAD[group.head.op if group.head else None](emit, group)
        yield emit.finish()
