"""Calibrates kws_dscnn on poor data, and scores each file in LiteRT on the corpus's evaluation set.

python benchmarks/scarce_data.py ../shared rare    1,000 clips of silence and 10 words, against `fast`
python benchmarks/scarce_data.py ../shared few     from 1 to 20 samples
"""

import argparse
import runpy
import tempfile
from pathlib import Path

import numpy as np

import quantizer

SILENCE = 10  # Its class.


class Keywords:
    def __init__(self, shared: Path) -> None:
        self.scorer = runpy.run_path(str(shared / "tools" / "score.py"))
        self.model = shared / "corpus" / "models" / "kws_dscnn.tflite"
        self.x, self.y = self.scorer["load_split"]("kws", "calib", None, 0, 1)
        self.eval, self.labels = self.scorer["load_split"]("kws", "eval", None, 0, 1)
        (self.wanted,) = self.scorer["run_in_order"](self.model, self.eval)

    def score(self, samples: np.ndarray, **options: object) -> tuple[float, float, quantizer.Report]:
        """The SQNR and the drop in top-1."""
        try:
            result = quantizer.quantize(self.model, samples.astype(np.float32), **options)
        except quantizer.AccuracyError as error:
            result = error.result
        with tempfile.TemporaryDirectory() as folder:
            result.save(path := Path(folder) / "model.tflite")
            (got,) = self.scorer["run_in_order"](path, self.eval)
        drop = 100 * np.mean(self.wanted.argmax(1) == self.labels) - 100 * np.mean(
            got.argmax(1) == self.labels
        )
        return self.scorer["sqnr_db"](self.wanted, got), drop, result.report

    def silence(self, kind: str, generator: np.random.Generator) -> np.ndarray:
        """The corpus has 11 such clips, which are varied."""
        clips = self.x[self.y == SILENCE]
        if kind == "One recording":
            return clips[generator.integers(len(clips))] + generator.normal(0, 0.1, (1000, *clips.shape[1:]))
        frames = generator.integers(clips.shape[1], size=(1000, clips.shape[1]))
        return clips[generator.integers(len(clips), size=(1000, 1)), frames]


def rare(keywords: Keywords, draws: int) -> None:
    print(
        "| Silence | `fast`, dB | Default, dB | Least gain | Largest drop | Status 3 |"
        "\n|---|--:|--:|--:|--:|--:|"
    )
    for kind in ("One recording", "11 recordings"):
        rows = []
        for seed in range(draws):
            generator = np.random.default_rng(seed)
            words = generator.choice(keywords.x[keywords.y != SILENCE], 10, replace=False)
            samples = generator.permutation(np.concatenate([keywords.silence(kind, generator), words]))
            fast, (default, drop, report) = keywords.score(samples, effort="fast")[0], keywords.score(samples)
            rows.append((fast, default, drop, bool(report.problems)))
        fast, default, drops, refused = np.array(rows).T
        spans = (f"{each.min():.1f} to {each.max():.1f}" for each in (fast, default))
        worst = f"{(default - fast).min():.1f} | {drops.max():.1f} | {refused.sum():.0f}"
        print(f"| {kind} | {' | '.join(spans)} | {worst} |", flush=True)


def few(keywords: Keywords, draws: int) -> None:
    print("| Samples | Status 3 | SQNR of the others, dB | Their largest drop |\n|--:|--:|--:|--:|")
    for count in (1, 3, 5, 7, 10, 15, 20):
        draw = (np.random.default_rng(seed).choice(keywords.x, count, replace=False) for seed in range(draws))
        passed = [(db, drop) for db, drop, report in map(keywords.score, draw) if not report.problems]
        dbs, drops = np.array(passed).reshape(-1, 2).T
        figures = f"{dbs.min():.1f} to {dbs.max():.1f} | {drops.max():.1f}" if passed else " | "
        print(f"| {count} | {draws - len(passed)} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("table", choices=["rare", "few"])
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    {"rare": rare, "few": few}[arguments.table](Keywords(arguments.shared.resolve()), arguments.draws)
