"""Cutting a kernel's work into bands, which fit the cache and can go to different threads."""

from quantizer._runtime.codegen.ir import Emitter, Index
from quantizer._runtime.codegen.ir.emitter import tile_start
from quantizer._runtime.schedule.arena import round_up

# Work is counted in multiply-adds. Handing a task to another core costs about as much as this with AVX2.
_WORK_WORTH_SHARING = 150_000
ELEMENT_WORK = 12  # What one element of a simple loop counts as.


def band_size(emit: Emitter, count: int, largest: int, work: int, multiple: int = 1, repeats: int = 1) -> int:
    """Even bands of at most about `largest` items, for `work` in all, done for each of `repeats` images."""
    bands = -(-count // max(largest, 1))
    pace = emit.isa.lanes // 8 * (2 if emit.isa.has_vnni else 1)  # Against AVX2.
    sharers = min(emit.threads, work // (_WORK_WORTH_SHARING * pace))
    if sharers > 1 and (bands * repeats) % sharers and repeats < 4 * sharers:
        bands = round_up(bands, sharers)
    return min(round_up(-(-count // bands), multiple), count)


def band_of_task(emit: Emitter, count: int, size: int, repeats: int = 1) -> tuple[Index, Index]:
    """The image, and the first item of the band. The last band overlaps the one before."""
    bands = -(-count // size)
    task = emit.task(repeats * bands)
    if repeats == 1 or bands == 1:
        return (0, tile_start(task, count, size)) if repeats == 1 else (task, 0)
    return task // bands, tile_start(task % bands, count, size)
