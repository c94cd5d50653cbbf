"""Saved statistics must give the very file that their samples give."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import quantizer
from quantizer._cli import main
from quantizer._pipeline import forms
from tests.support.judges import ROOT, Parsed
from tests.support.net import Net

HERE = Path(__file__).parent
METHODS = ["minmax", "percentile", "sample-percentile", "moving-average"]


def normalizing_model(seed=0):
    """With --fallback int16 it is rewritten, and gets tensors that it does not otherwise have."""
    net = Net(seed)
    return net.build(net.dense(net.layer_norm(net.dense(net.input(1, 12), 16)), 4))


MODEL = normalizing_model()
SAMPLES = np.random.default_rng(0).standard_t(3, (150, 12)).astype(np.float32)


def quantized(model=MODEL, calib=None, **options):
    return quantizer.quantize(model, calib, **{"effort": "fast"} | options).to_bytes()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("statistics") / "model.stats"
    quantizer.calibrate(MODEL, SAMPLES).save(path)
    return path


@pytest.mark.parametrize(
    ("ranges", "fallback"), list(zip(METHODS, ["none", "int16", "float", "int16"], strict=True))
)
def test_one_file_serves_every_method_and_fallback(path, ranges, fallback):
    options = {"ranges": ranges, "fallback": fallback}
    assert quantized(stats=path, **options) == quantized(calib=SAMPLES, **options)


def test_the_default_effort_gives_the_same_file_and_report(path):
    saved, direct = quantizer.quantize(MODEL, stats=path), quantizer.quantize(MODEL, SAMPLES)
    assert (saved.to_bytes(), saved.report) == (direct.to_bytes(), direct.report)


@pytest.mark.parametrize(
    "case", ["streaming_state", "two_signatures", "while_rnn", "attention_additive_mask"]
)
def test_state_signatures_loops_and_masks_survive_the_file(case, tmp_path):
    model, data = (ROOT / "tests" / "cases" / case / name for name in ("model.tflite", "calib.npz"))
    quantizer.calibrate(model, data, target="litert").save(tmp_path / "s")
    assert quantized(model, stats=tmp_path / "s") == quantized(model, data)


def test_parts_merge_to_the_whole(path, tmp_path):
    parts = [quantizer.calibrate(MODEL, part) for part in (SAMPLES[:70], SAMPLES[70:])]
    for ranges in METHODS:
        whole = quantized(calib=SAMPLES, ranges=ranges)
        assert quantized(stats=parts, ranges=ranges) == whole
        assert quantized(calib=SAMPLES[70:], stats=parts[0], ranges=ranges) == whole
    quantizer.calibrate(MODEL, stats=parts).save(tmp_path / "merged")
    with np.load(tmp_path / "merged") as merged, np.load(path) as whole:
        assert merged.files == whole.files
        for name in whole.files[1:]:
            np.testing.assert_array_equal(merged[name], whole[name])


def test_parts_that_were_normalized_differently_are_called_out():
    parts = [quantizer.calibrate(MODEL, SAMPLES, mean=0, std=std) for std in (1, 255)]
    assert "normalized in different ways" in quantizer.calibrate(MODEL, stats=parts).warnings[-1]


def test_samples_can_be_left_out(tmp_path):
    quantizer.calibrate(MODEL, SAMPLES, keep=0).save(tmp_path / "s")
    assert not [name for name in zipfile.ZipFile(tmp_path / "s").namelist() if "samples" in name]
    result = quantizer.quantize(MODEL, stats=tmp_path / "s", ranges="minmax")
    assert result.to_bytes() == quantized(calib=SAMPLES)
    assert (result.report.samples, result.report.checked_samples) == (150, 0)
    assert any("could not run" in warning for warning in result.report.warnings)
    with pytest.raises(quantizer.DataError, match="needs samples"):
        quantized(stats=tmp_path / "s", report=tmp_path / "r.html")


def test_too_few_kept_samples_are_called_out():
    result = quantizer.quantize(MODEL, stats=quantizer.calibrate(MODEL, SAMPLES, keep=5), effort="fast")
    assert any("--keep 32" in warning for warning in result.report.warnings)


def test_other_weights_and_other_graphs_are_refused(path):
    with pytest.raises(quantizer.DataError, match="this graph with other weights"):
        quantized(normalizing_model(seed=1), stats=path)
    net = Net()
    with pytest.raises(quantizer.DataError, match="another graph"):
        quantized(net.build(net.dense(net.input(1, 12), 4)), stats=path)


def edited(path, change, member="header.json"):
    result = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == member else old.read(name))
    return result.getvalue()


def with_header(path, change):
    return edited(path, lambda text: json.dumps(json.loads(text) | change(json.loads(text))))


def test_tensors_of_an_unforeseen_form_are_measured_on_the_kept_samples(path, tmp_path):
    def first_form_only(header):
        return {"forms": header["forms"][:1]}

    (tmp_path / "s").write_bytes(with_header(path, first_form_only))
    result = quantizer.quantize(MODEL, stats=tmp_path / "s", fallback="int16", effort="fast")
    assert any("1 tensor that these settings add" in warning for warning in result.report.warnings)
    ours, direct = Parsed(result.to_bytes()), Parsed(quantized(calib=SAMPLES, fallback="int16"))
    assert ours.names == direct.names
    assert ours.one("RSQRT").output.params == direct.one("RSQRT").output.params

    (tmp_path / "s").write_bytes(with_header(path, lambda header: first_form_only(header) | {"samples": []}))
    with pytest.raises(quantizer.DataError, match="no samples either"):
        quantized(stats=tmp_path / "s", fallback="int16")


def mobile_model():
    """Some targets need these two operators rewritten."""
    net = Net()
    x = net.op("HARD_SWISH", net.conv(net.input(1, 4, 4, 3), 4))
    return net.build(net.op("LEAKY_RELU", net.conv(x, 4), alpha=0.1)), net.samples(40)


def test_one_file_without_samples_serves_every_target_and_scheme():
    model, samples = mobile_model()
    statistics = quantizer.calibrate(model, samples, keep=0)
    choices = [{"target": name} for name in ("micro", "nnapi-27", "edgetpu", "ethos-u55", "circle")]
    for options in (
        *choices,
        {"target": "circle", "scheme": "int16"},
        {"scheme": "int16x8"},
        {"scheme": "w8"},
    ):
        assert quantized(model, stats=statistics, **options) == quantized(model, samples, **options), options


def test_a_model_too_large_for_every_target_is_measured_again_on_the_kept_samples(monkeypatch):
    monkeypatch.setattr(forms, "BYTES_FOR_OBSERVING", 0)
    model, samples = mobile_model()
    whole, part = (quantizer.calibrate(model, samples, keep=keep) for keep in (40, 32))
    assert "too large" in str(part.warnings)
    assert "too large" not in str(whole.warnings)
    options = {"target": "edgetpu", "ranges": "percentile", "effort": "fast"}
    assert quantized(model, stats=whole, **options) == quantized(model, samples, **options)
    assert "on the 32 kept samples" in str(quantizer.quantize(model, stats=part, **options).report.warnings)


def npy(values):
    np.save(file := io.BytesIO(), values)
    return lambda _: file.getvalue()


FAULTS = {
    "empty": (lambda path: b"", "not a file of statistics"),
    "model": (lambda path: MODEL, "not a file of statistics"),
    "truncated": (lambda path: path.read_bytes()[:-100], "damaged"),
    "newer": (lambda path: with_header(path, lambda _: {"version": 2}), "has version 2"),
    "header": (lambda path: with_header(path, lambda _: {"seen": -1}), "damaged"),
    "pickle": (lambda path: edited(path, npy(np.array([{}])), "samples/0/0.npy"), "damaged"),
    "sample": (lambda path: edited(path, npy(np.zeros(3, np.float32)), "samples/0/0.npy"), "damaged"),
    "type": (lambda path: edited(path, npy(np.zeros((1, 12), "U1")), "samples/0/0.npy"), "damaged"),
    "table": (lambda path: edited(path, npy(np.ones((2, 11))), "forms/0/figures.npy"), "damaged"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_file_is_explained(path, tmp_path, fault):
    content, message = FAULTS[fault]
    (tmp_path / "s").write_bytes(content(path))
    with pytest.raises(quantizer.DataError, match=message):
        quantized(stats=tmp_path / "s")


def test_a_changed_byte_is_refused_or_changes_nothing(tmp_path):
    quantizer.calibrate(MODEL, SAMPLES[:3], target="litert").save(path := tmp_path / "s")
    content, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(60):
        changed = bytearray(content)
        changed[rng.integers(len(content))] ^= int(rng.integers(1, 256))
        path.write_bytes(changed)
        try:
            quantizer.calibrate(MODEL, stats=path, target="litert").save(tmp_path / "again")
            assert (tmp_path / "again").read_bytes() == content
        except quantizer.DataError:
            refused += 1
    assert refused > 40


def test_a_file_of_version_1_still_opens():
    """It was made from this model and the 40 rows below, with 4 of them kept."""
    result = quantizer.quantize(HERE / "version1.tflite", stats=HERE / "version1.stats", effort="fast")
    rows = np.linspace(-1, 4.1, 40 * 12).reshape(40, 12)
    scale, zero_point = Parsed(result.to_bytes()).operators[0].output.params
    assert (scale, zero_point) == (pytest.approx(np.ptp(rows) / 255), -78)
    assert (result.report.samples, result.report.is_conclusive) == (40, False)


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(MODEL)
    np.save("a.npy", SAMPLES[:50])
    np.save("b.npy", SAMPLES[50:])

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        return exit.value.code, *capsys.readouterr()

    assert "a copy of 50 samples" in run("calibrate m.tflite --calib a.npy")[1]
    assert json.loads(run("calibrate m.tflite --calib b.npy -o b.stats --json")[1])["samples"] == 100
    status, _, aside = run("m.tflite --stats m.stats --stats b.stats --effort fast --mean 3 -o q.tflite")
    assert (status, Path("q.tflite").read_bytes()) == (0, quantized(calib=SAMPLES))
    assert "--mean had no effect" in aside
    assert "would replace the input" in run("m.tflite --stats m.stats --effort fast -o m.stats")[2]
    assert "would replace the input" in run("calibrate m.tflite --calib a.npy -o a.npy")[2]


@pytest.mark.parametrize("jobs", [1, 2])
def test_batches_serve_a_target_that_fixes_the_open_batch(jobs):
    net = Net()
    x = net.dense(net.input(-1, 4, 6), 6)
    size = net.op("STRIDED_SLICE", net.op("SHAPE", x, dtype="int32", outType=2), [0], [1], [1])
    model = net.build(net.op("RESHAPE", x, net.concat(size, [24], axis=0), shape=(-1, 24)))
    rows = net.rng.normal(size=(12, 4, 6)).astype(np.float32)
    batches = np.split(rows, 3)
    options = {"target": "edgetpu", "effort": "fast", "ranges": "sample-percentile"}
    content = quantizer.quantize(model, rows, **options).to_bytes()
    statistics = quantizer.calibrate(model, batches, jobs=jobs)
    assert quantizer.quantize(model, stats=statistics, **options).to_bytes() == content
    one, other = (quantizer.compare(model, content, data, layers=False) for data in (rows, batches))
    assert (other.samples, other.models[0].outputs[0].sqnr_db) == (12, one.models[0].outputs[0].sqnr_db)
