"""The limits are lowered, so that small models take the ways of large ones."""

import pickle
import tempfile
import tracemalloc
import zipfile

import numpy as np
import pytest

import quantizer
from quantizer import _files
from quantizer._formats import read_model
from quantizer._formats.flatbuffer import buffers
from quantizer._graph import Buffer, storage
from quantizer._numerics import DType
from tests.formats.test_round_trip import with_labels
from tests.support.judges import LiteRT, sqnr
from tests.support.net import Net, unpack
from tests.support.structure import structure


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(storage, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(buffers, "MAX_INSIDE", 0)


def layers(count, width):
    net = Net()
    x = net.input(1, width)
    for _ in range(count):
        x = net.dense(x, width, shape=(1, width))
    return net.build(x), net.samples(1)[0]


def test_constants_go_behind_the_flatbuffer_and_come_back(low_limits, monkeypatch, tmp_path):
    monkeypatch.setattr(_files, "_PART_SIZE", 1000)
    content, inputs = with_labels(), [np.ones((1, 4, 4, 3), np.float32)]
    quantizer.load(content).save(tmp_path / "large.tflite")
    saved = (tmp_path / "large.tflite").read_bytes()
    model = unpack(saved)
    weights = [model.buffers[tensor.buffer] for tensor in model.subgraphs[0].tensors if tensor.buffer]
    assert [(each.data, each.offset % 16, each.size > 0) for each in weights] == [(None, 0, True)] * 4
    assert model.metadata[-1].name == b"buffer_location"
    assert zipfile.ZipFile(tmp_path / "large.tflite").namelist() == ["labels.txt"]
    np.testing.assert_array_equal(LiteRT(saved).raw(inputs), LiteRT(content).raw(inputs))

    mapped = quantizer.load(tmp_path / "large.tflite")
    monkeypatch.undo()
    assert structure(mapped.to_bytes()) == structure(content)


@pytest.mark.parametrize("name", ["model.tflite", "model.circle"])
@pytest.mark.parametrize("device", ["litert", "cpu"])
def test_a_mapped_file_runs_even_once_it_is_gone(low_limits, tmp_path, name, device):
    content, inputs = layers(2, 8)
    quantizer.load(content).save(tmp_path / name)
    mapped = quantizer.load(tmp_path / name)
    (tmp_path / name).unlink()
    (output,) = quantizer.Runtime(mapped, device).run(inputs).values()
    assert sqnr(LiteRT(content).raw(inputs)[0], output) > 100


@pytest.mark.parametrize("name", ["model.tflite", "model.circle"])
def test_without_dev_fd_no_temporary_file_is_opened_by_name(low_limits, monkeypatch, tmp_path, name):
    """As on Windows, which refuses that. A Circle file reaches LiteRT through a temporary one."""
    monkeypatch.setattr("quantizer._formats.content._DESCRIPTORS", tmp_path / "missing")
    content, inputs = layers(2, 8)
    quantizer.load(content).save(tmp_path / name)
    (output,) = quantizer.Runtime(tmp_path / name, "litert").run(inputs).values()
    assert sqnr(LiteRT(content).raw(inputs)[0], output) > 100


def test_a_mapped_file_can_be_sent_to_a_worker(low_limits, tmp_path):
    (tmp_path / "model").write_bytes(content := with_labels())
    sent = pickle.loads(pickle.dumps(quantizer.load(tmp_path / "model")._file.content))
    assert sent == content
    assert read_model(sent).archive


def test_quantizing_weights_holds_a_few_tensors_and_not_the_model(low_limits, tmp_path):
    content, inputs = layers(100, 256)
    (tmp_path / "float.tflite").write_bytes(content)
    quantizer.quantize(layers(1, 64)[0], scheme="w8", effort="fast")  # Imports are not to count.
    tracemalloc.start()
    quantizer.quantize(tmp_path / "float.tflite", scheme="w8", effort="fast").save(tmp_path / "w8.tflite")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    saved = (tmp_path / "w8.tflite").read_bytes()
    assert peak < len(saved) < 0.3 * len(content)
    assert sqnr(LiteRT(content).raw(inputs)[0], LiteRT(saved).raw(inputs)[0]) > 20


def test_no_room_for_temporary_files_is_explained(low_limits, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    monkeypatch.setattr(storage, "keep", storage._Store().keep)
    with pytest.raises(quantizer.QuantizerError, match="set TMPDIR"):
        Buffer.of(np.ones(2**14), DType.FLOAT32)
    with pytest.raises(quantizer.QuantizerError, match="set TMPDIR"):
        quantizer.load(with_labels()).to_bytes()
