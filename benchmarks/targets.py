"""The simulator's placement and cycles against those of Vela, Arm's compiler for Ethos-U.

    python benchmarks/targets.py CORPUS [limits] [corpus] [own] [generated] [landmarks]

Nothing is timed. The cost model's constants were chosen on `corpus` and `landmarks` alone.
"""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import quantizer
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.simulate import simulate
from quantizer._text import table
from tests.support.ethos_cases import CASES
from tests.support.mobile_nets import mobile_net
from tests.support.planning import best_result
from tests.support.single import Single
from tests.support.vela import CONFIGURATIONS, VelaError, compile_with_vela

Models = Iterator[tuple[str, bytes]]

# Float models with no int8 file in the corpus, or with one that Vela leaves to the CPU.
OWN = (
    "face_detection_short_range",
    "hand_landmark_lite",
    "selfie_segmentation",
    "mobilenet_v3_small_embedder",
)
OWN_INT16 = ("resnet8", "kws_dscnn", "vww_mobilenet_v1")
GENERATED = 30


def corpus_files(corpus: Path) -> Models:
    return ((path.stem, path.read_bytes()) for path in sorted((corpus / "int8").glob("*.tflite")))


def own_results(corpus: Path) -> Models:
    """Cycles do not depend on the ranges, so noise will do for calibration."""
    for name, scheme in [*((name, "int8") for name in OWN), *((name, "int16x8") for name in OWN_INT16)]:
        model = quantizer.load(corpus / "models" / f"{name}.tflite")
        (source,) = model._file.module.graphs[0].inputs
        samples = np.random.default_rng(0).random((4, *source.shape[1:]), np.float32)
        target = "litert" if name == "selfie_segmentation" else "ethos-u55"  # It has a custom operator.
        options = {"target": target, "scheme": scheme, "fallback": "float", "effort": "fast"}
        yield f"{name} {scheme}", best_result(model, samples, **options).to_bytes()


def landmark_nets(corpus: Path) -> Models:
    """The float models are in the wheel of mediapipe 0.10.14. Put them in CORPUS/landmarks."""
    for path in sorted((corpus / "landmarks").glob("*.tflite")):
        (source,) = quantizer.load(path)._file.module.graphs[0].inputs
        samples = np.random.default_rng(0).random((3, *source.shape[1:]), np.float32)
        yield (
            path.stem,
            best_result(path, samples, target="ethos-u55", fallback="float", effort="fast").to_bytes(),
        )


def generated_nets(corpus: Path) -> Models:
    for seed in range(GENERATED):
        yield (
            f"net {seed}",
            best_result(*mobile_net(seed), target="ethos-u55", effort="fast").to_bytes(),
        )


def compare_cycles(models: Models) -> None:
    rows = [
        (
            "model",
            *(f"{target} {title}" for target in CONFIGURATIONS for title in ("Vela", "ours")),
            "placement",
        )
    ]
    errors: dict[str, list[float]] = {target: [] for target in CONFIGURATIONS}
    for name, content in models:
        cells, agrees = [], True
        for target in CONFIGURATIONS:
            judged, ours = compile_with_vela(content, target), simulate(ModelFile(content), target)
            errors[target].append(100 * (ours.cycles / judged.cycles - 1))
            cells += [f"{judged.cycles:,.0f}", f"{errors[target][-1]:+.1f}%"]
            agrees &= {each.output for each in ours.fallbacks} == judged.on_cpu
        rows.append((name, *cells, "same" if agrees else "DIFFERS"))
    print(*table(rows), sep="\n")
    for target, signed in errors.items():
        sizes = list(map(abs, signed))
        within = f"{sum(size <= 30 for size in sizes)} of {len(sizes)} within 30%"
        print(f"{target}: median error {statistics.median(sizes):.1f}%, largest {max(sizes):.1f}%, {within}")


def compare_limits(target: str) -> None:
    counts = dict.fromkeys(("both on the NPU", "both on the CPU", "differ", "Vela fails"), 0)
    for name, (dtype, make) in CASES.items():
        content = (single := Single(dtype)).build(make(single))
        falls_back = bool(simulate(ModelFile(content), target).fallbacks)
        try:
            agrees = falls_back == bool(compile_with_vela(content, target).on_cpu)
            outcome = f"both on the {'CPU' if falls_back else 'NPU'}" if agrees else "differ"
        except VelaError:
            outcome = "Vela fails"
        counts[outcome] += 1
        if not outcome.startswith("both"):
            print(f"{outcome}: {name}, which we put on the {'CPU' if falls_back else 'NPU'}")
    print(
        f"{target}, {len(CASES)} one-operator models:",
        ", ".join(f"{count} {key}" for key, count in counts.items()),
    )


if __name__ == "__main__":
    sets = {"corpus": corpus_files, "own": own_results, "generated": generated_nets}
    parts = sys.argv[2:] or ["limits", *sets]
    sets["landmarks"] = landmark_nets
    for part in parts:
        print(f"\n{part}")
        if part == "limits":
            compare_limits("ethos-u55")
            compare_limits("ethos-u85")
        else:
            compare_cycles(sets[part](Path(sys.argv[1])))
