"""A language model is judged by its perplexity, its KL divergence and its choice of tokens."""

import json
import tracemalloc

import numpy as np
import pytest

import quantizer
from quantizer._evaluation.judge import judge
from quantizer._pipeline.loading import ModelFile, reference_runner
from quantizer._pipeline.samples import open_samples
from tests.support.language import LENGTH, WORDS, language_model, text, textbook_figures
from tests.support.net import Net


def figures(original, changed, data, **options):
    found = quantizer.compare(original, changed, data, layers=False, device="litert", **options)
    (model,) = found.models
    return [found.float_model.perplexity, model.perplexity, model.kl, model.agreement]


def judged(original, changed, data):
    files = ModelFile(original), ModelFile(changed)
    (found,) = judge(*map(reference_runner, files), open_samples(files[0].module, data))
    return found


def test_compare_gives_the_textbook_figures_in_every_form():
    models, tokens = (language_model(), language_model(0.1)), text()
    before, after, kl, agreement = expected = textbook_figures(*models, tokens)
    assert figures(*models, tokens) == pytest.approx(expected, rel=1e-3)

    found = quantizer.compare(*models, tokens)
    (model,), (output,) = found.models, found.models[0].outputs
    assert (found.task, found.warnings, output.kind) == ("language", [], "tokens")
    assert [output.tokens.perplexity, output.kl] == pytest.approx([after, kl], rel=1e-3)
    assert model.drop == pytest.approx(100 * (after / before - 1), abs=0.01)
    assert model.drop_interval[0] < model.drop < model.drop_interval[1]
    assert all(low < getattr(model, name) < high for name, (low, high) in model.intervals.items())
    assert set(model.intervals) == {"perplexity", "kl", "agreement"}
    for page in (str(found), found.to_html()):
        assert all(each in page for each in (f"{after:.1f} ±", f"{kl:.3f} ±", f"{agreement:.1f} ±", "rise"))


@pytest.mark.parametrize("name", ["attention_mask", "args_1"])
def test_what_the_mask_hides_does_not_count(name):
    models, tokens = (language_model(mask=name), language_model(0.1, mask=name)), text()
    mask = np.int32(np.arange(LENGTH) < np.arange(len(tokens))[:, None] % LENGTH)
    mask[::2] = mask[::2, ::-1]  # Padding may be at either end.
    expected = textbook_figures(*models, tokens, mask)
    assert figures(*models, {"args_0": tokens, name: mask}) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("filler", "kept"), [(0, 9), (WORDS - 1, 9), (5, 4)])
def test_padding_without_a_mask_does_not_count(filler, kept):
    tokens, mask = text(), np.int32(np.arange(LENGTH) < kept)
    tokens = tokens[tokens[:, kept - 1] != filler]
    masked = language_model(mask="mask"), language_model(0.1, mask="mask")
    expected = textbook_figures(*masked, tokens, np.tile(mask, (len(tokens), 1)))
    found = figures(language_model(), language_model(0.1), np.where(mask, tokens, np.int32(filler)))
    assert found == pytest.approx(expected, rel=1e-3)


def test_rows_that_only_fill_a_batch_do_not_count():
    tokens = text(6)
    expected = textbook_figures(language_model(), language_model(0.1), tokens)
    found = figures(language_model(batch=4), language_model(0.1, batch=4), tokens)
    assert found == pytest.approx(expected, rel=1e-3)


def test_an_offset_of_all_logits_is_no_loss_and_doubled_perplexity_is_ruin():
    original, tokens = language_model(), text()
    shifted, broken = (
        judged(original, each, tokens) for each in (language_model(offset=30), language_model(0.3))
    )
    assert shifted.errors.sqnr_db < 0 < broken.errors.sqnr_db
    assert shifted.margin_db > 20
    assert 90 < broken.errors.tokens.rise < 200
    assert "perplexity" in broken.errors.ruin


def test_a_good_int4_file_passes_without_a_repair():
    original, tokens = language_model(), text(64)
    recipe = {"rule": [{"operator": "FULLY_CONNECTED", "type": "w4"}]}  # Or the head would get 8 bits.
    result = quantizer.quantize(
        original, tokens, scheme="w4", effort="fast", granularity="layer", recipe=recipe
    )
    before, after, *_ = textbook_figures(original, result.to_bytes(), text(seed=1))
    assert 1.1 < after / before < 1.4
    assert not result.report.problems
    assert f"{result.report.outputs[0].tokens.perplexity:.1f}, +" in str(result.report)
    assert judged(original, result.to_bytes(), tokens).margin_db > 0


def test_a_layer_is_ranked_by_the_divergence_that_it_causes():
    original, tokens = language_model(), text(2)
    recipe = {
        "rule": [{"operator": "GATHER", "type": "float32"}, {"operator": "FULLY_CONNECTED", "type": "w4"}]
    }
    content = quantizer.quantize(original, text(), scheme="w4", effort="fast", recipe=recipe).to_bytes()
    (model,) = quantizer.compare(original, content, tokens).models
    kl = textbook_figures(original, content, tokens)[2]
    assert model.layers[0].effect_db == pytest.approx(-10 * np.log10(kl), abs=0.5)


def test_a_goal_limits_the_rise_in_percent():
    original, tokens = language_model(), text(seed=1)
    result = quantizer.quantize(original, text(), scheme="w4", max_drop=2, eval=tokens)
    before, after, *_ = textbook_figures(original, result.to_bytes(), tokens)
    assert result.report.goal.reached == pytest.approx(100 * (after / before - 1), abs=0.02)
    assert result.report.goal.is_met
    assert "% in perplexity, for at most 2%" in str(result.report)


def test_a_model_that_sees_the_next_token_has_no_perplexity():
    models, tokens = (language_model(looks_ahead=True), language_model(0.1, looks_ahead=True)), text()
    found = figures(*models, tokens)
    assert found[:2] == [None, None]
    assert found[2:] == pytest.approx(textbook_figures(*models, tokens)[2:], rel=1e-3)


def test_logits_that_are_not_finite():
    ruled_out = np.where(np.arange(WORDS) == 0, -np.inf, 0)
    original, tokens = language_model(offset=ruled_out), text()
    expected = textbook_figures(*(language_model(n, offset=ruled_out.clip(-99)) for n in (0, 0.1)), tokens)
    assert figures(original, language_model(0.1, offset=ruled_out), tokens) == pytest.approx(
        expected, rel=1e-3
    )
    found = quantizer.compare(original, language_model(offset=np.nan), tokens, layers=False)
    assert found.models[0].outputs[0].ruin
    json.dumps(found.to_dict(), allow_nan=False)


def test_foreign_tokens_are_noticed():
    found = quantizer.compare(language_model(), language_model(0.1), (text() * 7 + 3) % WORDS, layers=False)
    assert found.warning_codes == ["float-model-looks-wrong"]


def test_other_outputs_of_a_text_model_are_no_logits():
    net = Net()
    tokens, types = (net.input(1, LENGTH, dtype="int32") for _ in range(2))
    hidden = net.op(
        "ADD", *(net.op("GATHER", net.random(n, 64), x, axis=0) for n, x in ((64, tokens), (2, types)))
    )
    model = net.build(net.dense(hidden, 64), net.dense(hidden, 2))
    assert quantizer.compare(model, model, net.samples(4), layers=False).task is None
    with pytest.raises(quantizer.OptionError, match="needs an input of tokens"):
        plain = Net()
        model = plain.build(plain.dense(plain.input(1, 4), 3))
        quantizer.compare(model, model, plain.samples(4), task="language")


def test_no_logits_are_kept():
    net, size = Net(), 4 * 64 * 8000
    hidden = net.op("GATHER", net.random(8000, 4), net.input(1, 64, dtype="int32"), axis=0)
    model, tokens = net.build(net.dense(hidden, 8000)), net.rng.integers(8000, size=(16, 64), dtype=np.int32)
    quantizer.compare(model, model, tokens[:1], layers=False, device="litert")  # It imports much.
    tracemalloc.start()
    quantizer.compare(model, model, tokens, layers=False, device="litert", jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7 * size


def test_nan_from_the_float_model_is_no_perfect_match():
    with pytest.raises(quantizer.DataError, match="logits are NaN on sample"):
        quantizer.quantize(language_model(offset=np.nan), text(), scheme="dynamic")
