"""Whatever happens to a file, it is read or refused: nothing else."""

import os
import random
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from quantizer import DataError
from quantizer._formats import read_model
from quantizer._pipeline.samples import open_samples
from tests.data.test_audio import pcm
from tests.support.feeding import model_taking

X = np.arange(12, dtype=np.float32).reshape(2, 6)
TRIALS = int(os.environ.get("QUANTIZER_DATA_MUTATIONS", 60))

WRITERS = {
    "d.npy": lambda path: np.save(path, X),
    "d.npz": lambda path: np.savez_compressed(path, x=X, y=[0, 1]),
    "d.wav": pcm,
    "d.bin": X.tofile,
    "d.csv": lambda path: path.write_text('id;a;b;c;d;e;f;label\n1;1,5;2;3;4;5;"6";cat\n2;1;2;3;4;5;6;dog'),
    "d.txt": lambda path: path.write_text("# list\nsample.npy\nsample.npy"),
    "d.png": lambda path: Image.new("RGB", (3, 3)).save(path),
    "labels.csv": lambda path: path.write_text("file,label\nsample.npy,1\nother.npy,2"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_is_read_or_refused(name, tmp_path):
    model = read_model(model_taking((1, 2, 2, 3) if name == "d.png" else (1, 6)).build())
    np.save(tmp_path / "sample.npy", X)
    WRITERS[name](path := tmp_path / name)
    source = tmp_path if name == "labels.csv" else path
    original, draw = path.read_bytes(), random.Random(0)
    assert list(open_samples(model, source, with_labels=True))
    for _ in range(TRIALS):
        content = bytearray(original)
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(content) + 1)
            new = bytes([draw.choice([draw.randrange(256), *b'\0\xff;,"\n9-.'])])
            content[at : at + draw.choice([0, 1, 1, 1, 1, 8, 999])] = new
        path.write_bytes(content)
        with suppress(DataError):
            stream = open_samples(model, source, with_labels=True)
            assert all(sample.entry.inputs[0].accepts(sample.arrays[0].shape) for sample in stream)
            list(stream.warnings())
