"""Quantizes the corpus, and scores each file in LiteRT beside what other tools reached.

python benchmarks/accuracy.py ../shared [NAME ...]                 the efforts against the peers
python benchmarks/accuracy.py ../shared --left-out [NAME ...]      one row for each method left out
python benchmarks/accuracy.py ../shared --goal NAME                --max-drop 1 on half of the data
python benchmarks/accuracy.py ../shared --splits [NAME ...]        five choices of the held-out samples
"""

import argparse
import hashlib
import json
import runpy
import tempfile
import time
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

import quantizer
from quantizer._algorithms.catalog import ALGORITHMS
from quantizer._evaluation import keeping
from quantizer._pipeline import tuning

HARD = (
    "mobilenet_v1_025",
    "mobilenet_v3_small_cifar10",
    "mobilenet_v3_small_embedder",
    "dinov2_small_cifar10",
)


def best_result(*arguments: object, **options: object) -> quantizer.Result:
    """A ruined file is scored too."""
    try:
        return quantizer.quantize(*arguments, **options)
    except quantizer.AccuracyError as error:
        return error.result


class Corpus:
    def __init__(self, shared: Path) -> None:
        self.scorer = runpy.run_path(str(shared / "tools" / "score.py"))["score_corpus"].__globals__
        self.folder = shared / "corpus"
        self.names = list(json.loads((self.folder / "corpus.json").read_text())["models"])
        # The float model's outputs are the same for every file that is scored.
        run, floats = self.scorer["run_in_order"], {}

        def remembered(path: Path, samples: np.ndarray) -> list[np.ndarray]:
            if not path.is_relative_to(self.scorer["CORPUS"]):
                return run(path, samples)
            return floats.get(path) or floats.setdefault(path, run(path, samples))

        self.scorer["run_in_order"] = remembered
        self.default = cache(self.quantize)

    def quantize(self, name: str, **options: object) -> tuple[quantizer.Report, dict]:
        entry = self.scorer["corpus_entry"](name)
        started = time.perf_counter()
        result = best_result(
            self.folder / entry["file"],
            self.folder / "data" / entry["data"] / "calib",
            **{key: entry["preprocess"][key] for key in ("mean", "std")},
            **options,
        )
        seconds = time.perf_counter() - started
        with tempfile.TemporaryDirectory() as folder:
            result.save(path := Path(folder) / "model.tflite")
            return result.report, self.scorer["score_corpus"](name, path) | {"seconds": seconds}


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def sqnr(score: dict) -> str:
    return f"{score['sqnr_db'][0]:.2f}"


def against_peers(corpus: Corpus, names: list[str]) -> None:
    header(
        "Model",
        "Best peer",
        "`fast`",
        "Default",
        "Top-1: float, `fast`, default",
        "Agreement",
        "Cosine",
        "Above int8",
    )
    for name in names:
        (_, fast), (_, score) = corpus.quantize(name, effort="fast"), corpus.default(name)
        is_labelled = "top1" in score
        row(
            name,
            f"{score['best_peer_sqnr_db'][0]:.2f}",
            sqnr(fast),
            sqnr(score),
            f"{score['float_top1']:.1f}, {fast['top1']:.1f}, {score['top1']:.1f}" if is_labelled else "",
            f"{score['agreement']:.1f}" if is_labelled else "",
            f"{score['cosine']:.3f}",
            sum(count for kind in score["operators_above_int8"].values() for count in kind.values()),
        )


def methods_left_out(corpus: Corpus, names: list[str]) -> None:
    """A method that was not kept has changed nothing, so its cell is empty."""

    def without(method: str, name: str) -> str:
        report, _ = corpus.default(name)
        fits_anew = method == "bias correction"  # It also comes with every refit.
        if not fits_anew and not any(each.is_kept and method in each.name for each in report.methods):
            return ""
        with patch.object(tuning, "ALGORITHMS", [each for each in ALGORITHMS if each.name != method]):
            return sqnr(corpus.quantize(name, min_sqnr=-200)[1])  # The default goal would repair the loss.

    header("Left out", *names)
    row("nothing", *(sqnr(corpus.default(name)[1]) for name in names))
    for method in (each.name for each in ALGORITHMS):
        row(method, *(without(method, name) for name in names))


def other_splits(corpus: Corpus, names: list[str]) -> None:
    """The samples' hashes decide which are held out, so a salt makes another choice."""
    content_hash = keeping.content_hash

    def with_salt(name: str, salt: int) -> float:
        def salted(sample: object) -> int:
            return int.from_bytes(hashlib.sha256(f"{content_hash(sample)}{salt}".encode()).digest())

        with patch.object(keeping, "content_hash", salted if salt else content_hash):
            return corpus.quantize(name)[1]["sqnr_db"][0]

    header("Model", "Lowest", "Mean", "Highest")
    for name in names:
        figures = [with_salt(name, salt) for salt in range(5)]
        row(name, *(f"{each(figures):.2f}" for each in (min, np.mean, max)))


def goal(corpus: Corpus, names: list[str]) -> None:
    header("Model", "Drop on the half", "Drop on all", "Above int8", "Operators", "Seconds")
    for name in names:
        entry = corpus.scorer["corpus_entry"](name)
        samples, labels = corpus.scorer["load_split"](
            entry["data"], "eval", entry["preprocess"]["resize"], 0, 1
        )
        half = {"x": samples[: len(samples) // 2], "labels": labels[: len(samples) // 2]}
        report, score = corpus.quantize(
            name, fallback="float", max_drop=1, eval=half, label_offset=entry["label_offset"]
        )
        raised = report.int16_operators + report.float_operators
        drops = report.goal.reached, score["float_top1"] - score["top1"]
        row(
            name,
            *(f"{drop:.1f}" for drop in drops),
            raised,
            raised + report.int8_operators,
            round(score["seconds"]),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--left-out", action="store_true")
    parser.add_argument("--goal", action="store_true")
    parser.add_argument("--splits", action="store_true")
    arguments = parser.parse_intermixed_args()
    corpus = Corpus(arguments.shared.resolve())
    if arguments.goal:
        goal(corpus, arguments.names or [HARD[1]])
    elif arguments.splits:
        other_splits(corpus, arguments.names or ["resnet8", "kws_dscnn", "vww_mobilenet_v1"])
    elif arguments.left_out:
        methods_left_out(corpus, arguments.names or ["resnet8", *HARD[:3]])
    else:
        against_peers(corpus, arguments.names or corpus.names)
