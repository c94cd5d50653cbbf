"""Whether axis 0 is a batch. It might be time, which no file says, so the model is tried."""

from collections.abc import Sequence

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import Model, Port, entry_points
from quantizer._numerics import Array
from quantizer._runtime import Executor, LiteRTBackend

_ROWS_TRIED = 4
_TOLERANCE = 1e-3  # Of an output's largest value. Kernels may sum a batch in another order.


def keeps_rows_apart(model: Model, ports: Sequence[Port], arrays: Sequence[Array]) -> bool:
    """Whether some rows of these arrays give the same outputs one by one as they do together."""
    position = [entry.inputs for entry in entry_points(model)].index(tuple(ports))
    if (size := ports[0].tensor.dimensions[0]) != -1:  # It cannot be tried, but a batch reaches the outputs.
        outputs = entry_points(model)[position].outputs
        return any(port.tensor.dimensions[:1] == (size,) for port in outputs)
    rows = np.unique(np.linspace(0, len(arrays[0]) - 1, _ROWS_TRIED).astype(int))
    copy = model.copy()  # Running a model rewrites its marks.
    try:
        run = Executor(copy, [LiteRTBackend(forgetful=True)]).runner(entry_points(copy)[position])
        together = run([array[rows] for array in arrays])
        alone = [run([array[[row]] for array in arrays]) for row in rows]
    except ModelError:
        return False
    return all(map(_is_made_of, together, zip(*alone, strict=True)))


def _is_made_of(whole: Array, parts: Sequence[Array]) -> bool:
    wanted, joined = whole.ravel().astype(np.float64), np.concatenate([part.ravel() for part in parts])
    slack = _TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return wanted.shape == joined.shape and np.allclose(joined, wanted, rtol=0, atol=slack, equal_nan=True)
