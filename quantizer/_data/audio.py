"""Recordings: decoding them, bringing them to the model's sample rate, and cutting them to its length."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantizer._data.fitting import sample_shape
from quantizer._errors import DataError
from quantizer._graph import Port
from quantizer._numerics import Array
from quantizer._text import size_text

_MOST_BYTES = 256_000_000
_MOST_VALUES = 256_000_000
_MOST_CHANNELS = 2  # A longer axis beside that of time holds features.
_SPEECH_RATE = 16000
_OTHER_RATES = (8000, 11025, 22050, 24000, 32000, 44100, 48000)


def load_recording(path: Path, wanted_rate: int | None) -> tuple[Array, int]:
    """Frames by channels, from -1 to 1, at `wanted_rate` if there is one. Also the file's own rate."""
    import soundfile
    import soxr

    if path.stat().st_size > _MOST_BYTES:
        raise DataError(f"it is larger than the limit of {size_text(_MOST_BYTES)} for one recording")
    name = bytes(path) if os.name == "posix" else path  # soundfile cannot encode a name that is not UTF-8.
    try:
        with soundfile.SoundFile(name) as file:
            rate = file.samplerate
            if file.frames * file.channels * max((wanted_rate or rate) / rate, 1) > _MOST_VALUES:
                raise DataError(f"it is longer than the limit of {_MOST_VALUES:,} values for one recording")
            frames = file.read(file.frames, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise DataError(f"it is not a valid {path.suffix[1:].upper()} file: {error.error_string}") from error
    if len(frames) * (wanted_rate or rate) < rate:
        raise DataError("it holds no sound")
    if wanted_rate not in (None, rate):
        frames = soxr.resample(frames, rate, wanted_rate)
    return frames, rate


def check_unstated_rate(rate: int, frame_count: int, ports: Sequence[Port]) -> None:
    """Where nobody has stated the model's rate, refuse a recording that shows no sign of having it.

    The signs are a clip that was cut to the model's length, a length of one second, and 16 kHz. That is
    the rate of most small models and the default of no recorder, so somebody has chosen it.
    """
    time = _time_axis(ports)
    length = -1 if time is None else sample_shape(ports[0])[time]
    if length in (frame_count, rate) or (rate == _SPEECH_RATE and length not in _OTHER_RATES):
        return
    is_one_second = length in (_SPEECH_RATE, *_OTHER_RATES)
    clue = f" (its {length} values would be one second at {length} Hz)" if is_one_second else ""
    raise DataError(
        f"it was recorded at {rate} Hz, and the model does not say which rate it takes{clue}: "
        f"give the rate that it was trained at, as in --sample-rate {length if clue else _SPEECH_RATE}"
    )


def _time_axis(ports: Sequence[Port]) -> int | None:
    """None if the model takes no waveform."""
    shape = sample_shape(ports[0]) if len(ports) == 1 else ()
    long_axes = [axis for axis, size in enumerate(shape) if not 0 < size <= _MOST_CHANNELS]
    return long_axes[0] if len(long_axes) == 1 else None


def as_windows(frames: Array, ports: Sequence[Port]) -> Array:
    """A stack of samples. A short clip is padded with silence, and a long one gives each whole window."""
    if (time := _time_axis(ports)) is None:
        shapes = ", ".join(str(list(port.tensor.dimensions)) for port in ports)
        raise DataError(f"the model takes {shapes}, not a waveform: compute its features with --preprocess")
    shape = sample_shape(ports[0])
    length = shape[time] if shape[time] > 0 else len(frames)
    others = shape[:time] + shape[time + 1 :]
    if frames.shape[1] != math.prod(others):
        frames = frames.mean(axis=1, keepdims=True).repeat(math.prod(others), axis=1)
    frames = np.pad(frames, [(0, max(length - len(frames), 0)), (0, 0)])
    windows = frames[: len(frames) // length * length].reshape(-1, length, *others)
    if ports[0].tensor.dtype.numpy == np.int16 and not ports[0].tensor.is_quantized:
        windows = np.clip(np.round(windows * 32768), -32768, 32767)
    return np.moveaxis(windows, 1, time + 1)
