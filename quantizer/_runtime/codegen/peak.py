"""How many multiply-adds one core can do in a second, with the instructions that our kernels use."""

import ctypes
import time

import numpy as np

from quantizer._graph import Tensor
from quantizer._numerics import DType, QParams
from quantizer._runtime.codegen.ir import Emitter
from quantizer._runtime.codegen.isa import Isa
from quantizer._runtime.codegen.jit import Library
from quantizer._runtime.codegen.kernels.products import layer_product
from quantizer._runtime.codegen.kernels.tiles import assign, values_of
from quantizer._runtime.schedule.arena import aligned_zeros

_TURNS, _REPEATS = 20_000, 30


def measure_peak(dtype: DType, isa: Isa) -> float:
    """The inner loop of a matrix product, with all its operands in the first cache."""
    source = Tensor("", dtype, (), qparams=QParams.of(dtype, 1))
    product = layer_product(source, Tensor.constant("", np.ones((1, 1)), DType.INT8), isa, pixels=2)
    rows, vectors, step = (product.registers - 2) // 4 * 2, 2, product.lanes * product.group
    emit = Emitter({}, isa, threads=1)
    memory, zero = emit.scratch(product.staged, 64 * step), emit.constant(product.sums, 0, product.lanes)
    sums = [[emit.variable(zero) for _ in range(vectors)] for _ in range(rows)]
    for turn in emit.loop(_TURNS):
        operands = memory + (turn % 32) * step
        columns = [(operands + vector * step).load(step) for vector in range(vectors)]
        words = [operands + (vectors * step + row * product.group) for row in range(rows)]
        assign(sums, product.add_to_tile(values_of(sums), words, columns))
    for at, total in enumerate(total for totals in sums for total in totals):
        (memory.view(product.sums) + at * product.lanes).store(total.value)

    kernel = emit.finish()
    library, scratch = Library({kernel.name: kernel.source}, isa), aligned_zeros(kernel.scratch_bytes)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(
        library.address(kernel.name)
    )
    best = np.inf
    for _ in range(_REPEATS):
        start = time.perf_counter()
        run(None, scratch.ctypes.data, 0)
        best = min(best, time.perf_counter() - start)
    return _TURNS * rows * vectors * step / best
