"""From a folder of recordings to a streaming int8 model, which is then run as firmware would run it.

    python examples/stream_audio.py model.tflite clips/ model.int8.tflite

The model takes one frame of a magnitude spectrum at each call, beside its state. The first stage of the DTLN
denoiser does. For other features, change `spectra`. The command line takes that function too:

    quantize model.tflite --calib clips/ --sample-rate 16000 --preprocess examples/stream_audio.py:spectra
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
from ai_edge_litert.interpreter import Interpreter

import quantizer

RATE, FRAME, HOP = 16000, 512, 128


def spectra(waveform: np.ndarray) -> np.ndarray:
    """From one recording to one sequence, with a row for each call of the model."""
    mono = waveform.mean(axis=1) if waveform.ndim > 1 else waveform
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(mono, (FRAME - HOP, HOP)), FRAME)[::HOP]
    return np.abs(np.fft.rfft(frames)).astype(np.float32)


def stream(model: Path, pairs: dict[int, int], frames: np.ndarray) -> np.ndarray:
    """The first result for each frame. `pairs` goes from the position of an input to that of its output."""
    interpreter = Interpreter(str(model))
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    data = next(port for at, port in enumerate(inputs) if at not in pairs)
    result = next(port for at, port in enumerate(outputs) if at not in pairs.values())

    # A state starts at the real value zero, which in an integer tensor is the zero point.
    state = {at: encoded(np.zeros(inputs[at]["shape"]), inputs[at]) for at in pairs}
    results = []
    for frame in frames:
        interpreter.set_tensor(data["index"], encoded(frame.reshape(data["shape"]), data))
        for at, values in state.items():
            interpreter.set_tensor(inputs[at]["index"], values)
        interpreter.invoke()
        state = {at: interpreter.get_tensor(outputs[out]["index"]) for at, out in pairs.items()}  # A memcpy.
        scale, zero_point = result["quantization"]
        results.append((interpreter.get_tensor(result["index"]).astype(float) - zero_point) * (scale or 1))
    return np.stack(results)


def encoded(values: np.ndarray, port: dict) -> np.ndarray:
    scale, zero_point = port["quantization"]
    if scale:
        limits = np.iinfo(port["dtype"])
        values = np.clip(np.round(values / scale) + zero_point, limits.min, limits.max)
    return values.astype(port["dtype"])


def main(model: Path, recordings: Path, output: Path) -> None:
    result = quantizer.quantize(model, recordings, target="micro", sample_rate=RATE, preprocess=spectra)
    result.save(output)
    print(result.report)

    pairs = {state.input_position: state.output_position for state in result.report.states}
    recording = min(path for path in recordings.rglob("*") if path.suffix.lower() in (".wav", ".flac"))
    waveform, rate = soundfile.read(recording, dtype="float32")
    frames = spectra(soxr.resample(waveform, rate, RATE))
    wanted, got = stream(model, pairs, frames), stream(output, pairs, frames)
    sqnr = 10 * np.log10(np.square(wanted).sum() / np.square(wanted - got).sum())
    print(f"{recording.name}, streamed with the state's bytes copied: {sqnr:.1f} dB")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
