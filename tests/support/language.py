"""Tiny language models that know their own text, and their perplexity by the textbook."""

import json

import numpy as np

from tests.support.judges import XNNPACK, LiteRT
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
        for judge in (LiteRT(content, XNNPACK) for content in (original, changed))
    )
    kept = np.ones(tokens.shape, bool) if mask is None else mask > 0
    losses = (-np.take_along_axis(each[:, :-1], tokens[:, 1:, None], 2)[..., 0] for each in (p, q))
    return [
        *(np.exp(each[kept[:, :-1] & kept[:, 1:]].mean()) for each in losses),
        (np.exp(p) * (p - q)).sum(-1)[kept].mean(),
        100 * (p.argmax(-1) == q.argmax(-1))[kept].mean(),
    ]


CACHE = 20


def cached_model(noise=0.0, *, prefills=(4,), mask="float32"):
    """With the signatures of litert-torch. A little of the mean of all tokens so far goes into the logits."""
    first = Net()
    for at, length in enumerate((*prefills, 1)):
        net = first.body() if at else first
        hidden = embedded(net, net.input(1, length, dtype="int32", name="tokens"))
        positions = net.input(length, dtype="int32", name="input_pos")
        scores = net.input(1, 1, length, CACHE, dtype=mask, name="mask")
        start = net.concat([0], net.op("SLICE", positions, [0], [1]), [0])
        cache = net.input(1, CACHE, WIDTH, name="kv_cache_0")
        cache = net.op("DYNAMIC_UPDATE_SLICE", cache, hidden, start, name="kv_cache_0_out")
        if length > 1:
            net.returns(cache, signature=f"prefill_{length}")
            continue
        scores = net.op("SELECT_V2", scores, 0.0, -100.0) if mask == "bool" else scores
        mean = net.op("BATCH_MATMUL", net.softmax(net.op("RESHAPE", scores, [1, 1, CACHE])), cache)
        hidden = net.op("ADD", hidden, net.op("MUL", mean, 0.5))
        logits = net.op("FULLY_CONNECTED", hidden, head(noise), None, keepNumDims=True, name="logits")
        net.returns(logits, cache, signature="decode")
    return first.build()


def cached_perplexity(noise, rows, prefill=4):
    """Of the tokens that follow a decode step, in NumPy."""
    hidden = _TABLE[rows]
    hidden = hidden + 0.5 * hidden.cumsum(1) / np.arange(1, rows.shape[1] + 1)[:, None]
    losses = -np.take_along_axis(log_softmax(hidden @ head(noise).T)[:, :-1], rows[:, 1:, None], 2)
    return np.exp(losses[:, prefill:].mean())


def in_words(tokens):
    return " ".join(f"w{token}" for token in np.ravel(tokens))


def tokenizer_json(start=None, end=None, pad=None):
    """It knows the words w0, w1 and so on. With a start and an end, it frames texts as BERT's does."""

    def special(token, kind=0):
        return [{"SpecialToken": {"id": f"w{token}", "type_id": kind}}] * (token is not None)

    one = [*special(start), {"Sequence": {"id": "A", "type_id": 0}}, *special(end)]
    framing = {
        "type": "TemplateProcessing",
        "single": one,
        "pair": [*one, {"Sequence": {"id": "B", "type_id": 1}}, *special(end, 1)],
        "special_tokens": {
            f"w{token}": {"id": f"w{token}", "ids": [token], "tokens": [f"w{token}"]}
            for token in (start, end)
            if token is not None
        },
    }
    vocabulary = {f"w{at}": at for at in range(WORDS)} | {"é": WORDS - 1}
    del vocabulary[f"w{WORDS - 1}"]
    padding = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_type_id": 0, "pad_token": f"w{pad}"}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [],
            "padding": pad and padding | {"pad_id": pad, "pad_to_multiple_of": None},
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "post_processor": framing,
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
        }
    )
