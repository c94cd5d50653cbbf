"""Our runtime beside XNNPACK, both in this process, with the copies of input and output.

python benchmarks/runtime.py ../shared/corpus/int8/*.tfconv.tflite
python benchmarks/runtime.py --threads 2 ../shared/corpus/int8/*.tfconv.tflite
python benchmarks/runtime.py ../shared/corpus/models/*.tflite
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import quantizer

ROUNDS = 7
ROUND_SECONDS = 0.1
SETTLING_SECONDS = 0.05  # The other side's threads spin for a while before they sleep.


def litert(path: Path, resolver: OpResolverType, threads: int) -> tuple[Callable, list[dict]]:
    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    details = interpreter.get_input_details()
    sources = [detail["index"] for detail in details]
    targets = [detail["index"] for detail in interpreter.get_output_details()]

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        for position, index in enumerate(sources):
            interpreter.set_tensor(index, inputs[position])
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in targets]

    return run, details


def random_inputs(details: list[dict]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [
        (rng.random(d["shape"]) if d["dtype"] == np.float32 else rng.integers(-128, 128, d["shape"])).astype(
            d["dtype"]
        )
        for d in details
    ]


def median_seconds(run: Callable, inputs: list[np.ndarray]) -> float:
    time.sleep(SETTLING_SECONDS)
    run(inputs)
    times, deadline = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def difference(
    path: Path, ours: list[np.ndarray], xnnpack: list[np.ndarray], inputs: list[np.ndarray]
) -> str:
    """Integer models must equal the reference kernels. Float ones can only be close to XNNPACK."""
    tensors = Interpreter(str(path)).get_tensor_details()
    if sum(tensor["dtype"] == np.int8 for tensor in tensors) > len(tensors) / 3:
        quantizer.Runtime(path, strict=True)  # Refuses a model of which LiteRT would run any part.
        expected = litert(path, OpResolverType.BUILTIN_REF, 1)[0](inputs)
        return f"{sum(int((a != b).sum()) for a, b in zip(ours, expected, strict=True))} values"
    return f"{max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours, xnnpack, strict=True)):.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()

    print("| Model | XNNPACK, ms | Ours, ms | Ratio | Difference |\n|---|--:|--:|--:|--:|")
    ratios = []
    for path in arguments.models:
        xnnpack, details = litert(path, OpResolverType.AUTO, arguments.threads)
        ours, inputs = quantizer.Runtime(path, threads=arguments.threads).run, random_inputs(details)
        differs = difference(path, list(ours(inputs).values()), xnnpack(inputs), inputs)
        # The sides take turns, and each keeps its best round, so that a noisy spell hurts neither.
        rounds = [(median_seconds(xnnpack, inputs), median_seconds(ours, inputs)) for _ in range(ROUNDS)]
        theirs, mine = np.min(rounds, axis=0)
        ratios.append(theirs / mine)
        cells = (
            path.name.split(".")[0],
            f"{1e3 * theirs:.3f}",
            f"{1e3 * mine:.3f}",
            f"{ratios[-1]:.2f}",
            differs,
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} | |")


if __name__ == "__main__":
    main()
