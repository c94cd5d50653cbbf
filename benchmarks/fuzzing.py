"""Damages small models of both formats at random, and counts what becomes of them.

    python -m benchmarks.fuzzing                    100,000 files through the readers and writers
    python -m benchmarks.fuzzing --commands 1000    files that still load, through every command

A fault is an error that is not our own, a crash that is not LiteRT's, over 2 s of CPU time, or over 1 GB.
"""

import argparse
import contextlib
import gc
import io
import itertools
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import quantizer
from quantizer._cli import main as command_line
from quantizer._formats import write_model
from quantizer._graph import entry_points
from tests.support.mutation import intact_models, mutated

MAX_SECONDS, MAX_MEGABYTES = 2, 1000
COMMANDS = (
    "{model} --calib {data} --effort fast -o {out}",
    "{model} --scheme w8 -o {out}",
    "optimize {model} -o {out}",
    "convert {model} -o {out}",
    "calibrate {model} --calib {data} -o {out}",
    "inspect {model}",
    "run {model} --data {data}",
    "run {model} --data {data} --device litert",
    "compare {intact} {model} --data {data}",
    "simulate {model} --target ethos-u55",
)


def damaged_files(first_seed):
    models = intact_models()
    for seed in itertools.count(first_seed):
        intact = models[seed % len(models)]
        yield seed, intact, mutated(intact, np.random.default_rng(seed))


def through_readers(count, first_seed):
    slowest = 0.0
    for seed, _, content in itertools.islice(damaged_files(first_seed), count):
        start, outcome = time.process_time(), "refused"
        try:
            graphs = quantizer.load(content)._file.module
            outcome = "loaded"
            write_model(graphs, ("tflite", "circle")[seed % 2])
        except quantizer.ModelError:
            pass
        except Exception as error:
            outcome = f"fault: {error!r}"
        slowest = max(slowest, seconds := time.process_time() - start)
        yield seed, "fault: slow" if seconds > MAX_SECONDS else outcome
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"slowest {1000 * slowest:.0f} ms, peak memory {peak:.0f} MB")


def still_loading(files):
    for seed, intact, content in files:
        with contextlib.suppress(quantizer.ModelError):
            quantizer.load(content)
            yield seed, intact, content


def through_commands(count, first_seed):
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name) for name in ("model", "intact", "data.npz", "out")}
        names = {name.removesuffix(".npz"): path for name, path in paths.items()}
        files = itertools.islice(still_loading(damaged_files(first_seed)), count)
        for turn, (seed, intact, content) in enumerate(files):
            paths["model"].write_bytes(content)
            paths["intact"].write_bytes(intact)
            ports = entry_points(quantizer.load(intact)._file.module)[0].inputs
            ones = {port.name: np.ones((2, *port.tensor.shape), port.tensor.dtype.numpy) for port in ports}
            np.savez(paths["data.npz"], **ones)
            if turn == 0:
                warm_up(names)
                gc.freeze()  # A collection in a child would copy every page.
            for line in COMMANDS:
                outcome = in_child([word.format(**names) for word in line.split()], Path(folder, "log"))
                yield seed, f"{outcome}, in {line}" if outcome.startswith("fault") else outcome


def warm_up(names):
    """The children then need not import everything again."""
    for line in COMMANDS:
        quiet = io.StringIO()
        with (
            contextlib.redirect_stdout(quiet),
            contextlib.redirect_stderr(quiet),
            contextlib.suppress(SystemExit),
        ):
            command_line([word.format(**names | {"model": names["intact"]}) for word in line.split()])


def in_child(words, log):
    sys.stdout.flush()
    if not (child := os.fork()):
        try:
            with log.open("w") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            # Only so that a fault cannot take the machine with it.
            resource.setrlimit(resource.RLIMIT_CPU, (2 * MAX_SECONDS, 2 * MAX_SECONDS))
            resource.setrlimit(resource.RLIMIT_DATA, (4 * MAX_MEGABYTES * 10**6,) * 2)
            sys.argv[1:] = words
            command_line()
        except SystemExit as done:
            sys.stdout.flush()
            os._exit(done.code or 0)
        finally:
            os._exit(99)
    _, status, usage = os.wait4(child, 0)
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    if usage.ru_utime + usage.ru_stime > MAX_SECONDS or usage.ru_maxrss > 1000 * MAX_MEGABYTES:
        return f"fault: slow or large ({last_line[:80]})"
    if os.waitstatus_to_exitcode(status) in (0, 3):  # A damaged model may well be judged ruined.
        return "done"
    if os.waitstatus_to_exitcode(status) != 1 or "unexpected" in last_line or "native code" in last_line:
        return f"fault: {last_line[:120]}"
    return "LiteRT crashed, and that was reported" if "LiteRT crashed" in last_line else "refused"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int, nargs="?", default=100_000)
    parser.add_argument("--commands", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="Of the first file. Each has its own.")
    options = parser.parse_args()
    counts, seeds = Counter(), {}
    for seed, outcome in (through_commands if options.commands else through_readers)(
        options.count, options.seed
    ):
        counts[outcome] += 1
        seeds.setdefault(outcome, seed)
    for outcome, count in counts.most_common():
        print(f"{count:7} {outcome} (first with seed {seeds[outcome]})")
    sys.exit(any(outcome.startswith("fault") for outcome in counts))


if __name__ == "__main__":
    main()
