"""The native loop that runs a program's kernels, and the threads that help it.

A job is the address of its steps, their count, scratch memory, the size of each thread's share of
it, and the board. A step is a kernel, its operands, its task count, and whether to share it.
A step without a kernel is a jump: the address of a condition, and the step that follows unless it holds.

The board is where the caller offers a step's tasks. It takes them from the front and the helpers
from the back, so each tends to get the part of an image that is already in its cache. Nobody waits
for a helper to arrive: one that is asleep, or lost in a fork, only leaves more to the caller.
"""

import ctypes
import os
import threading
import weakref
from functools import cache
from typing import Any

import numpy as np

from quantizer._numerics import Array
from quantizer._runtime.codegen.isa import host_isa
from quantizer._runtime.codegen.jit import Library
from quantizer._runtime.schedule.arena import aligned_zeros

_IDLE_SPINS = 20_000  # About half a millisecond, which bridges the gap between inferences in a loop.

_SOURCE = """
%Step = type {ptr, ptr, i64, i64}
%Job = type {ptr, i64, ptr, i64, ptr}
; On separate cache lines: the first and the end of the free tasks, the unfinished ones, step, job.
%Board = type {i64, [7 x i64], i64, [7 x i64], ptr, ptr}

define internal void @perform(ptr %step, ptr %job, i64 %thread, i64 %task) {
  %s = load %Step, ptr %step
  %j = load %Job, ptr %job
  %kernel = extractvalue %Step %s, 0
  %operands = extractvalue %Step %s, 1
  %base = extractvalue %Job %j, 2
  %share = extractvalue %Job %j, 3
  %offset = mul i64 %share, %thread
  %scratch = getelementptr i8, ptr %base, i64 %offset
  call void %kernel(ptr %operands, ptr %scratch, i64 %task)
  ret void
}

; Runs one free task. False if there is none.
define internal i1 @take(ptr %board, i64 %thread) {
entry:
  br label %look
look:
  %free = load atomic i64, ptr %board monotonic, align 8
  %first = and i64 %free, 4294967295
  %end = lshr i64 %free, 32
  %any = icmp ult i64 %first, %end
  br i1 %any, label %claim, label %none
claim:
  %is_caller = icmp eq i64 %thread, 0
  %change = select i1 %is_caller, i64 1, i64 -4294967296
  %left = add i64 %free, %change
  %swap = cmpxchg ptr %board, i64 %free, i64 %left acquire monotonic
  %won = extractvalue {i64, i1} %swap, 1
  br i1 %won, label %work, label %look
work:
  %last = sub i64 %end, 1
  %task = select i1 %is_caller, i64 %first, i64 %last
  %step_at = getelementptr %Board, ptr %board, i64 0, i32 4
  %job_at = getelementptr %Board, ptr %board, i64 0, i32 5
  %step = load ptr, ptr %step_at
  %job = load atomic ptr, ptr %job_at monotonic, align 8
  call void @perform(ptr %step, ptr %job, i64 %thread, i64 %task)
  %unfinished = getelementptr %Board, ptr %board, i64 0, i32 2
  atomicrmw sub ptr %unfinished, i64 1 release
  ret i1 true
none:
  ret i1 false
}

define void @run(ptr %job) {
entry:
  %j = load %Job, ptr %job
  %steps = extractvalue %Job %j, 0
  %count = extractvalue %Job %j, 1
  %board = extractvalue %Job %j, 4
  %unfinished = getelementptr %Board, ptr %board, i64 0, i32 2
  %step_at = getelementptr %Board, ptr %board, i64 0, i32 4
  %job_at = getelementptr %Board, ptr %board, i64 0, i32 5
  store atomic ptr %job, ptr %job_at monotonic, align 8
  br label %next
next:
  %index = phi i64 [0, %entry], [%following, %alone], [%following, %wait], [%chosen, %jump]
  %more = icmp ult i64 %index, %count
  br i1 %more, label %start, label %done
start:
  %following = add i64 %index, 1
  %step = getelementptr %Step, ptr %steps, i64 %index
  %s = load %Step, ptr %step
  %tasks = extractvalue %Step %s, 2
  %kernel = extractvalue %Step %s, 0
  %is_jump = icmp eq ptr %kernel, null
  br i1 %is_jump, label %jump, label %call
jump:
  %condition_at = extractvalue %Step %s, 1
  %condition = load i8, ptr %condition_at
  %holds = icmp ne i8 %condition, 0
  %chosen = select i1 %holds, i64 %following, i64 %tasks
  br label %next
call:
  %shared = extractvalue %Step %s, 3
  %is_shared = icmp ne i64 %shared, 0
  br i1 %is_shared, label %offer, label %alone
alone:
  %task = phi i64 [0, %call], [%later, %alone]
  call void @perform(ptr %step, ptr %job, i64 0, i64 %task)
  %later = add i64 %task, 1
  %again = icmp ult i64 %later, %tasks
  br i1 %again, label %alone, label %next
offer:
  store ptr %step, ptr %step_at
  store atomic i64 %tasks, ptr %unfinished monotonic, align 8
  %free = shl i64 %tasks, 32
  store atomic i64 %free, ptr %board release, align 8
  br label %share
share:
  %took = call i1 @take(ptr %board, i64 0)
  br i1 %took, label %share, label %wait
wait:
  %open = load atomic i64, ptr %unfinished acquire, align 8
  %finished = icmp eq i64 %open, 0
  br i1 %finished, label %next, label %rest
rest:
  PAUSE
  br label %wait
done:
  store atomic ptr null, ptr %job_at monotonic, align 8
  ret void
}

; Returns once no job has been running for a while.
define void @help(ptr %board, i64 %thread) {
entry:
  %job_at = getelementptr %Board, ptr %board, i64 0, i32 5
  br label %look
look:
  %idle = phi i64 [0, %entry], [0, %look], [%longer, %rest]
  %took = call i1 @take(ptr %board, i64 %thread)
  br i1 %took, label %look, label %rest
rest:
  PAUSE
  %job = load atomic ptr, ptr %job_at monotonic, align 8
  %is_running = icmp ne ptr %job, null
  %counted = add i64 %idle, 1
  %longer = select i1 %is_running, i64 0, i64 %counted
  %stay = icmp ult i64 %longer, IDLE_SPINS
  br i1 %stay, label %look, label %done
done:
  ret void
}
"""


@cache
def _functions() -> tuple[Any, Any, Library]:
    isa = host_isa()
    pause = 'call void asm sideeffect "{}", ""()'.format(
        "pause" if isa.is_x86 else "yield" if isa.is_arm else ""
    )
    library = Library({"run": _SOURCE.replace("PAUSE", pause).replace("IDLE_SPINS", str(_IDLE_SPINS))}, isa)
    # ctypes releases the GIL for the length of each call.
    run = ctypes.CFUNCTYPE(None)(library.address("run"))
    run.argtypes = None  # type: ignore[assignment]  # It takes a `byref`, which is quickest unchecked.
    help_out = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("help"))
    return run, help_out, library


class _Helper:
    def __init__(self, board: Array, number: int) -> None:
        self._board, self._number = board, number
        self._bell = threading.Lock()
        self._bell.acquire()
        self._is_asleep, self._is_dismissed = True, False
        threading.Thread(target=self._serve, name=f"quantizer-helper-{number}", daemon=True).start()

    def wake(self) -> None:
        if self._is_asleep:
            self._is_asleep = False
            self._bell.release()

    def dismiss(self) -> None:
        self._is_dismissed = True
        self.wake()

    def _serve(self) -> None:
        help_out = _functions()[1]
        while not self._is_dismissed and self._bell.acquire():
            help_out(self._board.ctypes.data, self._number)
            self._is_asleep = True


def _dismiss(helpers: list[_Helper]) -> None:
    for helper in helpers:
        helper.dismiss()


class Team:
    """The threads of one runtime. Helpers start when there is first something to share."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.board = aligned_zeros(3 * 64)
        self.run = _functions()[0]
        self._helpers: list[_Helper] = []
        self._process: int | None = None
        weakref.finalize(self, _dismiss, self._helpers)

    def wake(self) -> None:
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._process = os.getpid()
            self._helpers[:] = [_Helper(self.board, number) for number in range(1, self.threads)]
        for helper in self._helpers:
            helper.wake()

    def job(self, steps: Array, scratch: Array) -> Array:
        fields = (
            steps.ctypes.data,
            len(steps),
            scratch.ctypes.data,
            scratch.size // self.threads,
            self.board.ctypes.data,
        )
        return np.array(fields, np.uint64)
