"""Runs the command in a child process, so that a crash in native code ends in a message like any failure.

LiteRT aborts on some valid models, and trusts what damaged ones say. Python can catch neither.
"""

import ctypes
import faulthandler
import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from types import FrameType

from quantizer._cli.output import say_aside, say_error
from quantizer._files import discard_drafts

_PATIENCE_SECONDS = 5  # Native code does not look for Ctrl-C, so a child that is stuck there is killed.
_SET_PARENT_DEATH_SIGNAL = 1


def supervised(work: Callable[[], None], *, as_json: bool, debug: bool) -> None:
    """Exits with the child's status."""
    if "fork" not in multiprocessing.get_all_start_methods():
        work()
        return
    stops = {
        number
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN  # As under nohup.
    }
    reading, writing = os.pipe()
    os.set_blocking(reading, False)  # The child's own children may outlive it, and keep the pipe open.
    os.set_blocking(writing, False)
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # Until each process has its handlers.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Inherited as "ignore", it would hide the child's status.

    def in_child() -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        faulthandler.enable(writing)
        _handle(stops, _stop)
        work()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    sys.exit(_watch(child, stops, reading, as_json=as_json, debug=debug))


def _stop(number: int, frame: FrameType | None) -> None:
    """A KeyboardInterrupt would be lost in a finalizer, and become another error in an import."""
    discard_drafts()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _handle(numbers: set[signal.Signals], handler: Callable[[int, FrameType | None], None]) -> None:
    for number in numbers:
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _watch(child: BaseProcess, stops: set[signal.Signals], stacks: int, *, as_json: bool, debug: bool) -> int:
    was_stopped, pid = False, child.pid
    assert pid

    def send(number: int) -> None:
        with suppress(ProcessLookupError):  # A terminal's Ctrl-C reaches the child too, and may end it first.
            os.kill(pid, number)

    def pass_on(number: int, frame: FrameType | None) -> None:
        nonlocal was_stopped
        if not was_stopped:
            was_stopped = True
            send(number)
            signal.alarm(_PATIENCE_SECONDS)

    signal.signal(signal.SIGALRM, lambda *_: child.kill())
    _handle(stops, pass_on)
    child.join()
    status = child.exitcode or 0
    signal.pthread_sigmask(signal.SIG_BLOCK, {*stops, signal.SIGALRM})  # There is no child left to signal.
    if status >= 0:
        return status
    if sys.stderr.isatty():
        say_aside("")  # Leaves the line of progress.
    if was_stopped or -status in stops:
        say_error("interrupted", as_json=as_json)
        return 1
    try:
        stack = os.read(stacks, 2**16).decode(errors="replace")
    except BlockingIOError:
        stack = ""
    if debug and stack:
        say_aside(stack)
    say_error(_cause(-status, stack), as_json=as_json)
    return 1


def _cause(number: int, stack: str) -> str:
    if number == signal.SIGKILL:
        return "the system killed the process, most likely for lack of memory"
    how = signal.strsignal(number)
    innermost = re.findall(r'most recent call first\):\s+File "([^"]*)"', stack)
    if any("ai_edge_litert" in file for file in innermost):
        return f"LiteRT crashed on this model ({how}): the file is damaged, or LiteRT has a fault"
    return f"the process crashed in native code ({how}); --debug shows where"
