"""The `quantize` command. Each action imports what it needs when it runs, so that help is quick."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from quantizer._cli import calibrate, compare, compile, graphs, quantize, running, simulate
from quantizer._cli.output import say_error
from quantizer._cli.supervisor import supervised
from quantizer._errors import OptionError, QuantizerError


class _Actions(click.Group):
    """Without the name of an action, the words are those of the default one."""

    def main(self, args: Sequence[str], *_: Any, **__: Any) -> Any:  # type: ignore[override]
        if args and args[0] in self.commands:
            return super().main(args, "quantize")
        return quantize.command.main(args, "quantize")


_ACTIONS = _Actions(
    commands={
        "calibrate": calibrate.command,
        "compare": compare.command,
        "compile": compile.command,
        "optimize": graphs.optimize,
        "convert": graphs.convert,
        "inspect": graphs.inspect,
        "run": running.run,
        "bench": running.bench,
        "simulate": simulate.command,
    }
)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is not None:
        _dispatch(list(arguments))
        return
    words = sys.argv[1:]
    supervised(lambda: _dispatch(words), as_json="--json" in words, debug="--debug" in words)


def _dispatch(words: list[str]) -> None:
    try:
        _ACTIONS.main(words)
    except Exception as error:
        if "--debug" in words:
            raise
        if isinstance(error, QuantizerError):
            message = str(error)
        elif isinstance(error, MemoryError):
            message = "there is not enough memory for this model and data"
        else:
            message = f"unexpected {type(error).__name__}: {error} (--debug shows where)"
        say_error(message, as_json="--json" in words)
        sys.exit(2 if isinstance(error, OptionError) else 1)
