"""Models whose caller hands the state on, quantized by default and scored with its bytes copied.

    python benchmarks/streaming.py CORPUS [denoiser] [lstm] [llm]

Nothing is timed. No calibration data holds a state, but for the cache of the language model.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from commands import output_of

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import quantizer
from tests.support.judges import decode, encode, sqnr
from tests.support.vela import compile_with_vela

PROMPT, DECODED, VOCABULARY = 16, 32, 512


def denoiser(corpus: Path, folder: Path) -> None:
    tool = corpus / "tools" / "tasks.py"
    for stage in (1, 2):
        output_of(tool, "calib", f"dtln_{stage}", folder / f"{stage}.npz")
    for target in ("litert", "ethos-u55"):
        for stage in (1, 2):
            model = corpus / "tasks" / "models" / f"dtln_{stage}.tflite"
            result = quantizer.quantize(model, folder / f"{stage}.npz", target=target)
            result.save(folder / f"{stage}.tflite")
            report = result.report
            floats = sum(
                each.type == "float" and each.operator == "FULLY_CONNECTED" for each in report.fallbacks
            )
            print(
                f"{target}, stage {stage}: {report.quantized_bytes / report.float_bytes:.2f} of the size,",
                end=" ",
            )
            print(
                f"{report.int8_operators}/{report.int16_operators}/{report.float_operators} operators,",
                end=" ",
            )
            print(f"{floats} float FULLY_CONNECTED", *report.repairs, sep="; ")
            if target == "ethos-u55":
                print(
                    f"  Vela leaves {len(compile_with_vela(result.to_bytes()).on_cpu)} operators to the CPU"
                )
        print(target, output_of(tool, "denoise", folder / "1.tflite", folder / "2.tflite"), flush=True)


def lstm(corpus: Path, folder: Path) -> None:
    source = corpus / "keras" / "streaming_lstm"
    quantizer.quantize(source / "model.tflite", source / "calib.npz", target="micro").save(
        folder / "lstm.tflite"
    )
    print(
        "streaming_lstm", json.loads(output_of(corpus / "tools" / "micro.py", source, folder / "lstm.tflite"))
    )


def rollout(content: bytes, tokens: np.ndarray) -> tuple[list, np.ndarray]:
    """The calls of a prefill and the decodes behind it, and their logits."""
    interpreter = Interpreter(model_content=content)
    prefill, step = (interpreter.get_signature_runner(key) for key in ("prefill_16", "decode"))
    ports = {name: port for name, port in prefill.get_input_details().items() if name.startswith("kv_cache")}
    cache = {name: encode(np.zeros(port["shape"], np.float32), port) for name, port in ports.items()}
    calls, logits = [], []
    for start, stop in [(0, PROMPT), *((at, at + 1) for at in range(PROMPT, len(tokens)))]:
        inputs = {
            "tokens": tokens[None, start:stop],
            "input_pos": np.arange(start, stop, dtype=np.int32),
        } | cache
        calls.append(("decode" if start else "prefill_16", inputs))
        cache = (step if start else prefill)(**inputs)
        logits += [decode(cache.pop("logits"), step.get_output_details()["logits"])] if start else []
    return calls, np.stack(logits)


def llm(corpus: Path, folder: Path) -> None:
    model = (corpus / "tasks" / "models" / "tiny_llm.tflite").read_bytes()
    texts = np.random.default_rng(0).integers(VOCABULARY, size=(16, PROMPT + DECODED), dtype=np.int32)
    calls = [call for text in texts[:8] for call in rollout(model, text)[0]]
    for io_type in ("int8", "float32"):
        file = quantizer.quantize(model, calls, io_type=io_type).to_bytes()
        figures = [sqnr(rollout(model, text)[1], rollout(file, text)[1]) for text in texts[8:]]
        print(f"tiny_llm, {io_type}:", *(f"{each:.1f}" for each in sorted(figures)), "dB", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for part in (denoiser, lstm, llm):
            if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
                part(Path(sys.argv[1]), Path(scratch))
