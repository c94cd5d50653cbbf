"""Our runtime beside XNNPACK, both in this process, with the copies of input and output.

python benchmarks/runtime.py ../shared/corpus/int8/*.tfconv.tflite
python benchmarks/runtime.py --threads 2 ../shared/corpus/int8/*.tfconv.tflite
python benchmarks/runtime.py ../shared/corpus/models/*.tflite
python benchmarks/runtime.py ../shared/corpus/models/resnet8.tflite:dynamic,uint8,int16x8

A model with schemes after a colon is quantized in each of them first, on random inputs.
"""

import argparse
import platform
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import quantizer
from quantizer._runtime.codegen import GeneratedBackend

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

    def draw(shape: np.ndarray, dtype: type) -> np.ndarray:
        if dtype == np.float32:
            return rng.random(shape)
        return rng.integers(-128 if dtype in (np.int8, np.uint8, np.int16) else 0, 128, shape)  # Or tokens.

    return [draw(each["shape"], each["dtype"]).astype(each["dtype"]) for each in details]


def cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    isa = GeneratedBackend().isa
    return f"{found[1] if found else platform.processor()} ({isa.name}), with our {isa.path} kernels"


def quantized(path: str, scheme: str) -> bytes:
    """Only its speed matters, so one sample is enough."""
    needs_data = scheme in ("int8", "uint8", "int16x8")
    samples = [random_inputs(Interpreter(path).get_input_details())] if needs_data else None
    with warnings.catch_warnings(action="ignore"):
        try:
            return quantizer.quantize(path, samples, scheme=scheme, effort="fast").to_bytes()
        except quantizer.AccuracyError as error:
            return error.result.to_bytes()


def files(models: list[str], folder: Path) -> Iterator[tuple[str, Path]]:
    for model in models:
        path, _, schemes = model.partition(".tflite:")
        name = Path(path).name.split(".")[0]
        if not schemes:
            yield name, Path(model)
        for scheme in filter(None, schemes.split(",")):
            target = folder / f"{name}.{scheme}.tflite"
            target.write_bytes(quantized(f"{path}.tflite", scheme))
            yield f"{name}, `{scheme}`", target


def median_seconds(run: Callable, inputs: list[np.ndarray], threads: int) -> float:
    time.sleep(SETTLING_SECONDS)
    start = time.thread_time()
    run(inputs)
    # Another process can interrupt a long call. The thread's own clock leaves that out, but is slow to read.
    clock = time.thread_time if threads == 1 and time.thread_time() - start > 5e-4 else time.perf_counter
    times, deadline = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        start = clock()
        run(inputs)
        times.append(clock() - start)
    return statistics.median(times)


def difference(
    path: Path, ours: list[np.ndarray], xnnpack: list[np.ndarray], inputs: list[np.ndarray]
) -> str:
    """Integer models must equal the reference kernels. Others can only be close to XNNPACK."""
    tensors = Interpreter(str(path)).get_tensor_details()
    # Beyond the inputs, the outputs and a last SOFTMAX, a float region can move the integers after it.
    if sum(tensor["dtype"] == np.float32 for tensor in tensors) <= len(inputs) + 2 * len(ours):
        quantizer.Runtime(path, strict=True)  # Refuses a model of which LiteRT would run any part.
        expected = litert(path, OpResolverType.BUILTIN_REF, 1)[0](inputs)
        return f"{sum(int((a != b).sum()) for a, b in zip(ours, expected, strict=True))} values"
    return f"{max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours, xnnpack, strict=True)):.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()

    print(f"{cpu_name()}\n")
    print("| Model | XNNPACK, ms | Ours, ms | Ratio | Difference |\n|---|--:|--:|--:|--:|")
    ratios, folder = [], tempfile.TemporaryDirectory()
    for name, path in files(arguments.models, Path(folder.name)):
        xnnpack, details = litert(path, OpResolverType.AUTO, arguments.threads)
        ours, inputs = quantizer.Runtime(path, threads=arguments.threads).run, random_inputs(details)
        differs = difference(path, list(ours(inputs).values()), xnnpack(inputs), inputs)
        # The sides take turns, and each keeps its best round, so that a noisy spell hurts neither.
        rounds = [
            [median_seconds(run, inputs, arguments.threads) for run in (xnnpack, ours)] for _ in range(ROUNDS)
        ]
        theirs, mine = np.min(rounds, axis=0)
        ratios.append(theirs / mine)
        cells = (
            name,
            f"{1e3 * theirs:.4g}",
            f"{1e3 * mine:.4g}",
            f"{ratios[-1]:.2f}",
            differs,
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} | |")


if __name__ == "__main__":
    main()
