"""What the benchmarks that run whole commands share."""

import subprocess
import sys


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
