"""Whether the float model itself fits the data. Wrong preprocessing is the most common silent failure."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from quantizer._data import Sample
from quantizer._evaluation.accuracy import class_numbers, class_scores
from quantizer._evaluation.runner import Runner
from quantizer._numerics import Array

_FAR_BETTER = 15  # Points of top-1.
_COMMON = (
    ((0,), (255,)),
    ((127.5,), (127.5,)),
    ((0,), (1,)),
    ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    ((123.68, 116.779, 103.939), (1,)),
)


def check_float_model(
    runner: Runner, samples: Sequence[Sample], top1: float, classes: int, offset: int
) -> str | None:
    """`top1` is over all the data. Alternatives are tried on the few `samples`."""
    samples = [sample for sample in samples if class_numbers(sample, offset) and not sample.is_batch]
    if top1 > 100 - _FAR_BETTER or not samples:
        return None
    labels = np.concatenate([class_numbers(sample, offset) or [] for sample in samples])
    choices = _choices(runner, samples)
    trials = {f"--label-offset {offset + shift}": choices == labels + shift for shift in (1, -1)}
    trials |= {remedy: _choices(runner, changed) == labels for remedy, changed in _alternatives(samples)}

    right = choices == labels
    remedy, better = max(trials.items(), key=lambda trial: int(trial[1].sum()))
    gain, discordant = int(better.sum() - right.sum()), int((better != right).sum())
    if gain >= max(len(samples) * _FAR_BETTER / 100, 2.5 * math.sqrt(discordant)):
        return (
            f"The float model looks wrong on this data: on {len(samples)} samples its top-1 is "
            f"{right.mean():.0%}, but {better.mean():.0%} with {remedy}. "
            "Mend that first, and calibrate again with it."
        )
    if top1 <= 100 / classes + min(100 / classes, 10):
        return (
            f"The float model is at chance on this data ({top1:.1f}% with {classes} classes). "
            "Check the normalization, the channel order and the labels first."
        )
    return None


def _choices(runner: Runner, samples: Sequence[Sample]) -> Array:
    scores = (class_scores(sample, runner.run(sample)) for sample in samples)
    return np.array([-1 if each is None else each.argmax() for each in scores])


def _alternatives(samples: Sequence[Sample]) -> Iterator[tuple[str, list[Sample]]]:
    """Other common ways to feed an image."""
    if not all(len(sample.arrays) == 1 and sample.pixels is not None for sample in samples):
        return
    images = [np.asarray(sample.pixels, np.float32) for sample in samples]
    unit = 255 if max(image.max() for image in images) <= 1 else 1  # Arrays may already be in 0..1.
    channels = images[0].shape[-1]
    for mean, std in (pair for pair in _COMMON if len(pair[0]) in (1, channels)):
        mean_array, std_array = (np.array(numbers, np.float32) / unit for numbers in (mean, std))
        flags = " ".join(
            f"--{name} {','.join(f'{n:g}' for n in numbers)}"
            for name, numbers in (("mean", mean_array), ("std", std_array))
        )
        for step in (1, -1) if channels == 3 else (1,):
            changed = [
                replace(
                    sample,
                    arrays=[_in_layout(((image - mean_array) / std_array)[..., ::step], sample.arrays[0])],
                )
                for sample, image in zip(samples, images, strict=True)
            ]
            yield flags + " --bgr" * (step < 0), changed


def _in_layout(image: Array, like: Array) -> Array:
    is_channels_last = like.shape[-3:] == image.shape
    return np.ascontiguousarray(image if is_channels_last else np.moveaxis(image, -1, 0), like.dtype).reshape(
        like.shape
    )
