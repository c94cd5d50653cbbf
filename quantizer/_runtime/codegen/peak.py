"""How many multiply-adds one core can do in a second, with the instructions that our kernels use."""

import ctypes
import time

import numpy as np

from quantizer._graph import Tensor
from quantizer._numerics import DType, QParams
from quantizer._runtime.codegen.ir import Emitter
from quantizer._runtime.codegen.jit import Library
from quantizer._runtime.codegen.kernels.products import product_for
from quantizer._runtime.codegen.kernels.rescale import LANES
from quantizer._runtime.codegen.processors import Processor
from quantizer._runtime.schedule.arena import aligned_zeros

_TURNS, _REPEATS = 20_000, 30


def measure_peak(dtype: DType, processor: Processor) -> float:
    """The inner loop of a matrix product, with all its operands in the first cache."""
    product = product_for(Tensor("", dtype, (), qparams=QParams.of(dtype, 1)), processor)
    rows, vectors, step = product.registers // 2 - 1, 2, LANES * product.group
    emit = Emitter({}, processor, threads=1)
    memory = emit.scratch(product.staged, 64 * step)
    sums = [
        [emit.variable(emit.constant(product.sums, 0, LANES)) for _ in range(vectors)] for _ in range(rows)
    ]
    for turn in emit.loop(_TURNS):
        operands = memory + (turn % 32) * step
        columns = [(operands + vector * step).load(step) for vector in range(vectors)]
        for row, totals in enumerate(sums):
            word = product.word(operands + (vectors * step + row * product.group))
            for total, column in zip(totals, columns, strict=True):
                total.value = product.add(total.value, word, column)
    for at, total in enumerate(total for totals in sums for total in totals):
        (memory.view(product.sums) + at * LANES).store(total.value)

    kernel = emit.finish()
    library, scratch = Library({kernel.name: kernel.source}, processor), aligned_zeros(kernel.scratch_bytes)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(
        library.address(kernel.name)
    )
    best = np.inf
    for _ in range(_REPEATS):
        start = time.perf_counter()
        run(None, scratch.ctypes.data, 0)
        best = min(best, time.perf_counter() - start)
    return _TURNS * rows * vectors * step / best
