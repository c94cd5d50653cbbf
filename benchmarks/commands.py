"""What the benchmarks that run whole commands share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def output_of(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 3:  # A ruined file is written all the same, and is scored too.
        done.check_returncode()
    return done.stdout


def peer_sqnr(record: dict, tool: str) -> str:
    """The last int8 run that worked. Earlier ones failed, or left the weights in float."""
    runs = [
        run for run in record["results"] if (run["tool"], run["mode"]) == (tool, "int8") and "sqnr_db" in run
    ]
    return f"{runs[-1]['sqnr_db'][0]:.2f}" if runs else "fails"


def measured(*command: object) -> tuple[float, float] | None:
    """CPU seconds and peak GB, with those of its children. None if it fails."""
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    return (usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6) if child.returncode in (0, 3) else None


def time_over_float(model: Path, result: Path) -> float:
    """On one thread, taking turns."""
    interpreters, seconds = (
        [Interpreter(str(each), num_threads=1) for each in (model, result)],
        np.zeros((15, 2)),
    )
    for interpreter in interpreters:
        interpreter.allocate_tensors()
        for detail in interpreter.get_input_details():
            interpreter.set_tensor(detail["index"], np.ones(detail["shape"], detail["dtype"]))
    for row, side in np.ndindex(seconds.shape):
        started = time.process_time()
        interpreters[side].invoke()
        seconds[row, side] = time.process_time() - started
    first, second = np.median(seconds, 0)
    return second / first
