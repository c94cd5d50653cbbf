"""Text that a language model writes itself, as in LLM-QAT (Liu et al., 2023), for want of samples."""

import logging
import math
from dataclasses import replace

import numpy as np

from quantizer._data import Sample
from quantizer._data.text_inputs import text_inputs
from quantizer._evaluation.made_up import made_up_sample
from quantizer._evaluation.runner import Runner
from quantizer._graph import Model, entry_points

_log = logging.getLogger(__name__)
_PHRASE = 6  # Tokens. Each takes a run of the model.
_FEWEST_SAMPLES = 10


def own_text(model: Model, reference: Runner, tokens: int) -> list[Sample]:
    """Empty unless the model takes a window of tokens, with or without a mask, and predicts all of them.

    Token by token would take too long, so each run draws one more token of every phrase in a window.
    """
    entry, *others = entry_points(model)
    if others or not (inputs := text_inputs(entry)) or inputs.logits is None:
        return []
    shape = entry.inputs[inputs.tokens].tensor.dimensions
    predicts_all = entry.outputs[inputs.logits].tensor.dimensions[:-1] == shape
    if not predicts_all or 0 <= shape[-1] < _PHRASE or len(entry.inputs) > 1 + (inputs.mask is not None):
        return []
    generator = np.random.default_rng(0)
    per_sample = made_up_sample(entry, generator).arrays[inputs.tokens].size
    count = max(math.ceil(tokens / per_sample), _FEWEST_SAMPLES)
    samples = [replace(made_up_sample(entry, generator), label=f"its own text {at}") for at in range(count)]
    for done, sample in enumerate(samples):
        bar = "Writing text to calibrate on", done, count, "samples"
        _log.debug("%s: %d of %d %s", *bar, extra={"bar": bar})
        window = sample.arrays[inputs.tokens]
        for place in range(_PHRASE):
            logits = reference.run(sample)[inputs.logits][..., place:-1:_PHRASE, :]
            window[..., place + 1 :: _PHRASE] = (logits + generator.gumbel(size=logits.shape)).argmax(-1)
    return samples
