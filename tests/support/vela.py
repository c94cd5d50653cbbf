"""Arm's compiler, as the judge of placement and cycles on Ethos-U."""

import csv
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.judges import Parsed

CONFIGURATIONS = {"ethos-u55": "ethos-u55-128", "ethos-u65": "ethos-u65-256", "ethos-u85": "ethos-u85-256"}


class VelaError(Exception):
    pass


@dataclass(frozen=True)
class Compiled:
    on_cpu: set  # The name of the first output of each operator that is left to the CPU.
    cycles: float
    sram_bytes: float
    layers: list
    log: str


def compile_with_vela(content, target="ethos-u55", flags=()):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "m.tflite").write_bytes(content)
        options = [
            "--accelerator-config",
            CONFIGURATIONS[target],
            "--output-dir",
            ".",
            "--verbose-performance",
        ]
        run = subprocess.run(
            [sys.executable, "-m", "ethosu.vela", "m.tflite", *options, *flags],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )
        if run.returncode or not (folder / "m_vela.tflite").exists():
            raise VelaError((run.stdout + run.stderr)[-300:])
        operators = Parsed((folder / "m_vela.tflite").read_bytes()).operators
        (summary,) = _rows(folder, "*summary*.csv")
        return Compiled(
            {op.output.name if op.outputs else op.name for op in operators if not _is_offloaded(op)},
            float(summary["cycles_total"]),
            1024 * float(summary["sram_memory_used"]),
            _rows(folder, "*per-layer.csv"),
            run.stdout,
        )


def _is_offloaded(operator):
    return operator.name == "CUSTOM" and "command_stream" in operator.inputs[0].name


def _rows(folder, pattern):
    return [row for path in folder.glob(pattern) for row in csv.DictReader(path.read_text().splitlines())]
