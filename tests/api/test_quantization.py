import os

import numpy as np
import pytest

import quantizer
from tests.support.judges import XNNPACK, outputs_of, sqnr
from tests.support.net import Net


@pytest.fixture
def net():
    net = Net()
    net.returns(net.dense(net.conv(net.input(1, 4, 4, 3), 5), 3, name="logits"))
    return net


@pytest.fixture
def path(net, tmp_path):
    (tmp_path / "model.tflite").write_bytes(net.build())
    return tmp_path / "model.tflite"


def test_a_path_bytes_and_a_loaded_model_give_the_same_file_and_print_nothing(net, path, capfd):
    loaded = quantizer.load(path)
    unchanged = loaded.to_bytes()
    capfd.readouterr()
    files = {
        quantizer.quantize(model, net.samples()).to_bytes()
        for model in (path, str(path), net.build(), loaded, loaded)
    }
    assert (len(files), loaded.to_bytes(), tuple(capfd.readouterr())) == (1, unchanged, ("", ""))


def test_the_report_has_the_figures_that_litert_gives(net):
    result = quantizer.quantize(net.build(), iter(net.samples(100)), effort="fast")
    report, files = result.report, (net.build(), result.to_bytes())
    expected = sqnr(*(outputs_of(content, net.samples(200, seed=5), XNNPACK)[0] for content in files))
    assert [(each.name, each.sqnr_db) for each in report.outputs] == [
        ("logits", pytest.approx(expected, abs=2))
    ]
    assert (report.float_bytes, report.quantized_bytes) == tuple(map(len, files))
    assert (report.samples, report.int8_operators, report.float_operators, report.warnings) == (100, 2, 0, [])


def test_progress_and_warnings_go_to_the_logger(net, caplog):
    with caplog.at_level("INFO", "quantizer"):
        report = quantizer.quantize(net.build(), net.samples(8)).report
    assert any(message.startswith("Trying") for message in caplog.messages)
    warned = [(each.code, each.getMessage()) for each in caplog.records if each.levelname == "WARNING"]
    assert warned == list(zip(report.warning_codes, report.warnings, strict=True))
    assert report.warning_codes == ["few-samples"]


def test_a_quantized_model_and_missing_data_are_refused(net):
    with pytest.raises(quantizer.ModelError, match="already quantized"):
        quantizer.quantize(quantizer.quantize(net.build(), net.samples()).to_bytes(), net.samples())
    with pytest.raises(quantizer.DataError, match="needs calibration data"):
        quantizer.quantize(net.build())


@pytest.mark.parametrize(
    "option", ["scheme", "target", "effort", "ranges", "fallback", "io_type", "granularity", "samples"]
)
def test_an_unknown_option_is_refused_by_name(net, option):
    with pytest.raises(quantizer.OptionError, match=option):
        quantizer.quantize(net.build(), net.samples(), **{option: "other"})


def test_saving_never_replaces_an_input(net, path, tmp_path):
    data, link = tmp_path / "data.npy", tmp_path / "link.tflite"
    np.save(data, np.array(net.samples())[:, 0])
    link.symlink_to(path)
    result = quantizer.quantize(path, data)
    for save, target in (
        (result.save, path),
        (result.save, link),
        (result.save, data),
        (quantizer.load(path).save, link),
    ):
        with pytest.raises(quantizer.QuantizerError, match="replace the input"):
            save(target)
    assert path.read_bytes() == net.build()


def test_a_failed_write_keeps_the_earlier_file_and_leaves_nothing_behind(net, tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    target = tmp_path / "out.tflite"
    target.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(quantizer.QuantizerError, match="No space left"):
        quantizer.quantize(net.build(), net.samples()).save(target)
    assert (list(tmp_path.iterdir()), target.read_bytes()) == ([target], b"earlier")


def test_batches_are_cut_up_where_the_target_fixes_the_batch():
    net = Net()
    model = net.build(net.dense(net.input(-1, 8), 4))
    batches = np.random.default_rng(0).normal(size=(4, 6, 8)).astype(np.float32)
    result = quantizer.quantize(model, ([batch] for batch in batches), target="edgetpu")
    assert result.report.samples == 24


def test_weight_schemes_warn_of_what_has_no_effect_or_was_not_measured(net):
    def warnings(**options):
        return " ".join(quantizer.quantize(net.build(), **options).report.warnings)

    assert "nothing measured this file" in warnings(scheme="w4")
    assert "--ranges has no effect" in warnings(scheme="w8", ranges="percentile")
    assert warnings(scheme="w8") == ""
