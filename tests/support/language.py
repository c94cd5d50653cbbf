"""Tiny language models that know their own text, and their perplexity by the textbook."""

import numpy as np

from tests.support.judges import LiteRT
from tests.support.net import Net

WORDS, WIDTH, LENGTH = 96, 32, 12
_TABLE, _HEAD = np.random.default_rng(0).normal(size=(2, WORDS, WIDTH)).astype(np.float32) * [[[1]], [[0.6]]]


def head(noise=0.0):
    return np.float32(_HEAD + noise * np.random.default_rng(1).normal(size=_HEAD.shape))


def embedded(net, tokens):
    return net.op("GATHER", _TABLE, tokens, axis=0)


def language_model(noise=0.0, *, batch=1, mask=None, offset=0.0, looks_ahead=False):
    """Each token alone decides the odds of the next. `mask` names an input for an attention mask."""
    net = Net()
    hidden = embedded(net, net.input(batch, LENGTH, dtype="int32", name="args_0"))
    if mask:
        kept = net.op("CAST", net.input(batch, LENGTH, dtype="int32", name=mask), dtype="float32")
        hidden = net.op("MUL", hidden, net.op("RESHAPE", kept, [batch, LENGTH, 1]))
    if looks_ahead:
        hidden = net.op("ADD", hidden, net.op("MEAN", hidden, [1], keepDims=True))
    bias = np.broadcast_to(np.float32(offset), WORDS)
    return net.build(net.op("FULLY_CONNECTED", hidden, head(noise), bias, keepNumDims=True, name="logits"))


def log_softmax(logits):
    logits = np.float64(logits)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def text(count=40, length=LENGTH, seed=0):
    """Drawn from the model itself. It has neither the first word nor the last, which may be padding."""
    rng, odds = np.random.default_rng(seed), np.exp(log_softmax(_TABLE @ _HEAD.T)[:, 1:-1])
    rows = [[rng.integers(1, WORDS - 1)] for _ in range(count)]
    for row in rows:
        while len(row) < length:
            row.append(1 + rng.choice(WORDS - 2, p=odds[row[-1]] / odds[row[-1]].sum()))
    return np.int32(rows)


def textbook_figures(original, changed, tokens, mask=None):
    """In LiteRT: both perplexities, the KL divergence and the agreement."""
    arrays = [tokens] if mask is None else [tokens, mask]
    p, q = (
        log_softmax([judge.real([each[[at]] for each in arrays])[0][0] for at in range(len(tokens))])
        for judge in map(LiteRT, (original, changed))
    )
    kept = np.ones(tokens.shape, bool) if mask is None else mask > 0
    losses = (-np.take_along_axis(each[:, :-1], tokens[:, 1:, None], 2)[..., 0] for each in (p, q))
    return [
        *(np.exp(each[kept[:, :-1] & kept[:, 1:]].mean()) for each in losses),
        (np.exp(p) * (p - q)).sum(-1)[kept].mean(),
        100 * (p.argmax(-1) == q.argmax(-1))[kept].mean(),
    ]
