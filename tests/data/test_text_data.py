"""Text becomes the tokens, masks, types and positions that a model takes."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers

import quantizer
from quantizer._data import DataOptions, Sample
from quantizer._graph import entry_points
from quantizer._interpreter import lockstep
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.samples import open_samples
from tests.support.judges import LiteRT
from tests.support.language import (
    CACHE,
    LENGTH,
    WORDS,
    cached_model,
    cached_perplexity,
    embedded,
    in_words,
    language_model,
    log_softmax,
    text,
    tokenizer_json,
)
from tests.support.net import Net

NAMED = ("input_ids", "token_type_ids", "attention_mask")


@pytest.fixture(autouse=True)
def tokenizers_in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tokenizer.json").write_text(tokenizer_json())
    Path("bert.json").write_text(tokenizer_json(start=1, end=2, pad=3))


def encoder(names=NAMED, shape=(1, 6), dtype="int32"):
    net = Net()
    tokens, types, mask = (net.input(*shape, dtype=dtype, name=name) for name in names)
    hidden = net.op("ADD", embedded(net, tokens), net.op("GATHER", net.random(2, 32), types, axis=0))
    kept = net.op("EXPAND_DIMS", net.op("CAST", mask, dtype="float32"), 2)
    return net.build(net.dense(net.op("SUM", net.op("MUL", hidden, kept), [1], keepDims=False), 3))


def stream(model, source, tokenizer="bert.json", with_labels=False, **options):
    reading = DataOptions(tokenizer=tokenizer, **options)
    return open_samples(ModelFile(model).module, source, reading, with_labels=with_labels)


def fed(model, source, *more, **options):
    return [
        [array.ravel().tolist() for array in each.arrays] for each in stream(model, source, *more, **options)
    ]


def saved(name, content, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    lines = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    Path(name).write_bytes(lines.encode(encoding))
    return name


SHORT = [[1, 10, 95, 2, 3, 3], [0] * 6, [1, 1, 1, 1, 0, 0]]
LONG = [[1, 20, 21, 22, 23, 2], [0] * 6, [1] * 6]
PAIR = [[1, 10, 2, 11, 2, 3], [0, 0, 0, 1, 1, 0], [1, 1, 1, 1, 1, 0]]
TEXTS = ["w10 é", "w20 w21 w22 w23 w24 w25"]


@pytest.mark.parametrize("names", [NAMED, ("args_0", "args_1", "args_2")])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_encoder_gets_each_text_padded_or_cut(names, dtype):
    assert fed(encoder(names, dtype=dtype), [*TEXTS, ("w10", "w11")]) == [SHORT, LONG, PAIR]


@pytest.mark.parametrize(
    "source",
    [
        lambda: saved("a.txt", "\n".join(TEXTS)),
        lambda: saved("a.TXT", "\r\n\r\n".join(TEXTS) + "\r\n \r\n", "utf-8-sig"),
        lambda: saved("a.txt", "\r".join(TEXTS), "utf-16"),
        lambda: saved("a.txt", "\n".join(TEXTS), "cp1252"),
        lambda: saved("a.jsonl", TEXTS),
        lambda: saved("a.json", json.dumps(TEXTS, indent=1)),
        lambda: saved("a.jsonl", json.dumps([{"text": each} for each in TEXTS])),
        lambda: saved("a.jsonl", [{"id": "a", "url": "b", "text": each} for each in (*TEXTS, "", None)]),
        lambda: saved("a.json", [{"sentence": each, "label": "good", "n": 1} for each in TEXTS]),
        lambda: saved("a.jsonl", [{"messages": [{"content": w} for w in each.split()]} for each in TEXTS]),
        lambda: [saved(name, each) for name, each in zip(("d/a.txt", "d/b.txt"), TEXTS, strict=True)],
        lambda: (
            saved("d/a.txt", TEXTS[0])
            and saved("d/README.txt", "w5")
            and saved("d/b.jsonl", TEXTS[1:])
            and "d"
        ),
        lambda: iter(TEXTS),
        lambda: lambda: ({"text": each} for each in TEXTS),
        lambda: np.array(TEXTS),
    ],
)
def test_every_form_of_text_gives_the_same_samples(source):
    assert fed(encoder(), source()) == [SHORT, LONG]


def test_fields_pairs_and_labels():
    records = [{"question": "w10", "context": "w11", "label": label} for label in ("yes", "no")]
    path = saved("a.jsonl", records)
    with pytest.raises(quantizer.DataError, match=r"line 1 of a\.jsonl.*question, context.*--columns"):
        fed(encoder(), path)
    assert fed(encoder(), path, columns="question,context", samples=1) == [PAIR]
    assert fed(encoder(), path, preprocess=lambda each: (each["question"], "w11")) == [PAIR, PAIR]
    assert [each.truths for each in stream(encoder(), path, with_labels=True, columns="context")] == [
        (1,),
        (0,),
    ]
    saved("classes/b/x.txt", "w5\nw6"), saved("classes/a/y.txt", "w7")
    assert [each.truths for each in stream(encoder(), "classes", with_labels=True)] == [(0,), (1,), (1,)]


def test_open_lengths_and_fixed_batches():
    assert [each[0] for each in fed(encoder(shape=(-1, -1)), TEXTS)] == [
        [1, 10, 95, 2],
        [1, *range(20, 26), 2],
    ]
    assert fed(encoder(shape=(2, 6)), TEXTS) == [
        [one + other for one, other in zip(SHORT, LONG, strict=True)]
    ]


def test_a_language_model_gets_windows_and_the_same_file_as_from_arrays():
    tokens = text()
    path = saved("book.txt", "\n".join(map(in_words, [*tokens.reshape(-1, 8), [5, 6]])))
    options = {"effort": "fast", "scheme": "int8"}
    result = quantizer.quantize(language_model(), path, tokenizer=".", **options)
    assert result.to_bytes() == quantizer.quantize(language_model(), tokens, **options).to_bytes()
    assert "text: windows of 12 tokens, by tokenizer.json" in str(result.report)
    assert not result.report.warnings
    with pytest.raises(quantizer.QuantizerError, match="replace the input"):
        result.save("tokenizer.json")
    statistics = quantizer.calibrate(language_model(), path, tokenizer="tokenizer.json", samples=9)
    assert statistics.samples == 9


def test_each_window_begins_with_the_start_token_and_a_short_text_is_padded():
    starting = tokenizers.Tokenizer.from_str(tokenizer_json(start=1))
    found = fed(language_model(), [in_words(range(10, 20)), in_words(range(20, 35))], starting)
    assert found == [[[1, *range(10, 21)]], [[1, *range(21, 32)]]]
    padded = [[1, 7, 8, *[0] * (LENGTH - 3)], [1, 1, 1, *[0] * (LENGTH - 3)]]
    assert fed(language_model(mask="mask"), ["w7 w8"], starting) == [padded]


@pytest.mark.parametrize("mask", ["float32", "bool"])
def test_prefill_and_decode_are_run_in_a_loop_and_scored(mask):
    rows = text(6, CACHE)
    models = cached_model(mask=mask), cached_model(0.1, mask=mask)
    found = quantizer.compare(*models, [in_words(rows)], tokenizer="tokenizer.json", layers=False)
    expected = [cached_perplexity(noise, rows) for noise in (0, 0.1)]
    assert [found.float_model.perplexity, found.models[0].perplexity] == pytest.approx(expected, rel=1e-3)
    assert (found.warnings, [each.kind for each in found.models[0].outputs]) == ([], ["tokens"])


@pytest.mark.parametrize(("scheme", "effort"), [("int8", "fast"), ("w4", "default")])
def test_every_signature_of_a_cached_model_is_calibrated(scheme, effort):
    model, book = cached_model(prefills=(4, 8)), [in_words(text(20, CACHE))]
    result = quantizer.quantize(model, book, tokenizer="tokenizer.json", scheme=scheme, effort=effort)
    (output,) = result.report.outputs
    assert (output.signature, result.report.warnings) == ("decode", [])
    found = quantizer.compare(model, result.to_bytes(), [in_words(text(8, CACHE, 1))], tokenizer=".")
    assert max(found.models[0].kl, output.kl) < 0.1


def test_steps_that_share_a_cache_still_run_alone():
    rows, model = text(2, CACHE), cached_model()
    steps = [each for each in stream(model, [in_words(rows)], ".", samples=2) if each.entry.key == "decode"]
    assert len({id(each.arrays[3]) for each in steps}) == 2
    decode = LiteRT(model).interpreter.get_signature_runner("decode")
    named = (
        {p.name: array for p, array in zip(each.entry.inputs, each.arrays, strict=True)} for each in steps
    )
    logits = np.reshape([decode(**inputs)["logits_key"] for inputs in named], (2, -1, WORDS))
    losses = -np.take_along_axis(log_softmax(logits[:, :-1]), rows[:, 5:, None], 2)
    assert np.exp(losses.mean()) == pytest.approx(cached_perplexity(0, rows), rel=1e-4)


def test_a_shared_cache_takes_no_room_from_the_methods(monkeypatch):
    monkeypatch.setattr(lockstep, "_MOST_VALUES", 250)
    net, counts = Net(), []
    model = ModelFile(
        net.build(net.op("ADD", net.input(1), net.op("MEAN", net.input(100), [0], keepDims=True)))
    ).module
    (entry,) = entry_points(model)
    for shared in (frozenset(), frozenset({1})):
        samples = [Sample("", entry, arrays, shared=shared) for arrays in net.samples(9)]
        last = entry.graph.nodes[-1]
        lockstep.interpret(model, samples, None, lambda *seen: counts.append(len(seen[2].frames)), [last])
    assert counts == [2, 9]


def test_a_cached_model_is_not_judged_on_a_made_up_cache(monkeypatch):
    monkeypatch.setattr("quantizer._pipeline.verdict.made_up_samples", None)
    assert quantizer.quantize(cached_model(), scheme="w4").report.warning_codes == ["unchecked-int4"]


def test_a_goal_and_saved_statistics_with_a_cache():
    model, rows = cached_model(), text(3, CACHE, seed=1)
    quantizer.calibrate(model, [in_words(text(10, CACHE))], tokenizer=".").save("a.stats")
    goal = {"max_drop": 5, "eval": [in_words(rows)], "tokenizer": "."}
    result = quantizer.quantize(model, stats="a.stats", scheme="w8", effort="fast", **goal)
    found = quantizer.compare(model, result.to_bytes(), goal["eval"], tokenizer=".", layers=False)
    assert result.report.goal.reached == found.models[0].drop != 0


def test_a_sentencepiece_model():
    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["abc cab"]),
        model_writer=content,
        model_type="char",
        vocab_size=7,
        minloglevel=3,
    )
    Path("spiece.model").write_bytes(content.getvalue())
    ids = sentencepiece.SentencePieceProcessor(model_file="spiece.model").encode("cab", add_bos=True)
    samples = stream(encoder(), ["cab"], "spiece.model")
    assert [each.arrays[0].tolist() for each in samples] == [[[*ids, 0]]]
    assert [each.code for each in samples.warnings()] == ["tokenizer-differs"]


def test_arrays_are_read_as_ever_beside_a_tokenizer():
    rows = text(3)
    for source in (rows, iter(rows), {"args_0": rows}, [{"args_0": row} for row in rows]):
        assert fed(language_model(), source) == [[row] for row in rows.tolist()]


@pytest.mark.parametrize(
    ("source", "tokenizer", "message"),
    [
        (lambda: saved("a.txt", "Some words"), None, "give --tokenizer"),
        (lambda: saved("a.txt", "2 words"), None, "give --tokenizer"),
        (lambda: saved("a.jsonl", TEXTS), None, "give --tokenizer"),
        (lambda: TEXTS, None, "give --tokenizer"),
        (lambda: TEXTS, "./lost", "does not exist"),
        (lambda: TEXTS, lambda: saved("config.json", "{}"), "cannot load the tokenizer config.json"),
        (lambda: TEXTS, lambda: saved("x.model", "nothing"), "cannot load the tokenizer x.model"),
        (
            lambda: TEXTS,
            lambda: saved("t.json", tokenizer_json().replace(": 10,", f": {WORDS},")),
            "knows only 96",
        ),
        (lambda: saved("a.jsonl", '"w5"\n{"text": '), "bert.json", "line 2 of a.jsonl is not valid JSON"),
        (lambda: saved("a.jsonl", [{"text": 5}]), "bert.json", "no text"),
        (lambda: saved("a.txt", "\n \n"), "bert.json", "no usable samples"),
    ],
)
def test_what_is_wrong_is_named(source, tokenizer, message):
    with pytest.raises(quantizer.DataError, match=message):
        fed(encoder(), source(), tokenizer() if callable(tokenizer) else tokenizer)


def test_models_and_texts_that_do_not_go_together(monkeypatch):
    net = Net()
    hidden = net.op("ADD", embedded(net, net.input(1, 4, dtype="int32")), net.input(32, name="voice"))
    with pytest.raises(quantizer.DataError, match="also takes 'voice'"):
        fed(net.build(hidden), TEXTS)
    with pytest.raises(quantizer.DataError, match="has 8 tokens, and one sequence takes 20"):
        fed(cached_model(), TEXTS, ".")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(quantizer.QuantizerError, match=r"tflite-quantizer\[text\]"):
        fed(encoder(), TEXTS)
