"""Raw bytes, and the forms in which ONE keeps them."""

import sys

import h5py
import numpy as np
import pytest

from quantizer import DataError
from tests.support.feeding import fed, model_taking, peak_bytes

A = np.random.default_rng(0).normal(size=(11, 1, 20)).astype(np.float32)
B = A[..., :3] * 2
TWO_INPUTS = model_taking((1, 20), (1, 3))


def assert_both_inputs(source):
    samples, _ = fed(TWO_INPUTS, source)
    for column, expected in zip(zip(*samples, strict=True), (A, B), strict=True):
        np.testing.assert_array_equal(np.array(column), expected, strict=True)


def test_a_directory_has_the_inputs_back_to_back(tmp_path):
    for index in range(len(A)):
        (tmp_path / f"{index:02}.data").write_bytes(A[index].tobytes() + B[index].tobytes())
    assert_both_inputs(tmp_path)


def test_a_list_names_a_file_for_each_input_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(len(A)):
        A[index].tofile(f"{index}"), B[index].tofile(f"b {index}")
    (listed := tmp_path / "lists" / "inputs.txt").parent.mkdir()
    listed.write_text("".join(f'{index} "b {index}"\n' for index in range(len(A))))
    assert_both_inputs(listed)
    for text, cause in {
        "0 1": "80 bytes",
        "0 1 2": "3 parts",
        "0\nx": "line 2: there is no file 'x'",
    }.items():
        listed.write_text(f"{text}\n0 0")
        with pytest.raises(DataError, match=cause):
            fed(TWO_INPUTS, listed)


def test_hdf5_samples_go_by_number_and_a_gap_is_refused(tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for index in range(len(A)):
            file[f"value/{index}/0"], file[f"value/{index}/1"] = A[index], B[index]
    assert_both_inputs(tmp_path / "d.h5")
    with h5py.File(tmp_path / "d.h5", "a") as file:
        del file["value/4"]
    with pytest.raises(DataError, match="/value/4 is missing"):
        fed(TWO_INPUTS, tmp_path / "d.h5")


def test_a_large_hdf5_file_is_not_held_whole(tmp_path):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("x", (200, 250_000), np.float32)
    assert peak_bytes(model_taking((1, 250_000)), tmp_path / "d.h5") < 200e6 / 4


def test_hdf5_that_cannot_be_read(tmp_path, monkeypatch):
    (tmp_path / "d.h5").write_text("text")
    with pytest.raises(DataError, match=r"d\.h5: it is not a valid HDF5 file"):
        fed(TWO_INPUTS, tmp_path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(DataError, match="pip install h5py"):
        fed(TWO_INPUTS, tmp_path)


def test_a_quantized_input_takes_its_own_bytes_or_the_float_models(tmp_path):
    net, codes = model_taking((1, 20), dtype="int8", q=(0.5, 0)), np.round(A * 40).astype(np.int8)
    for values in (codes[:8], np.float32(codes[:8] / 2)):
        values.tofile(tmp_path / "d.bin")
        np.testing.assert_array_equal(np.array(fed(net, tmp_path)[0])[:, 0], codes[:8])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (A[0, 0, :19], r"76 bytes, and one sample has 80 \(float32\[1, 20\]\)"),
        (A.astype(">f4"), "do not look like little-endian float32"),
        (A.astype(np.float64), "do not look like"),
        (np.arange(20.0) * 1.37, "do not look like"),
        (np.arange(20, dtype=np.int32), "do not look like"),
    ],
)
def test_bytes_of_another_size_or_type_are_refused(values, cause, tmp_path):
    values.tofile(tmp_path / "d.bin")
    with pytest.raises(DataError, match=cause):
        fed(model_taking((1, 20)), tmp_path)


def test_masks_heat_maps_and_silence_are_float32(tmp_path):
    mask = np.where(A > 0, np.finfo(np.float32).min, 0)
    for values in (mask, np.exp(-40 * A * A), 0 * A):
        values.tofile(tmp_path / "d.bin")
        np.testing.assert_array_equal(np.array(fed(model_taking((1, 20)), tmp_path)[0])[:, 0], values)


def test_a_folder_of_two_kinds_is_refused_if_most_of_it_would_be_ignored(tmp_path):
    np.save(tmp_path / "mean.npy", A[0])
    A[1].tofile(tmp_path / "1.bin"), A[2].tofile(tmp_path / "2.bin")
    with pytest.raises(DataError, match=r"1 file such as mean\.npy, and 2 such as 1\.bin"):
        fed(model_taking((1, 20)), tmp_path)


def test_int64_ids_are_not_read_as_twice_as_many_int32_ones(tmp_path):
    net, ids = model_taking((1, 8), dtype="int32"), np.array([101, 7, 2054, 9, -1, 102, 0, 0])
    ids.astype("<i4").tofile(tmp_path / "d.bin")
    assert np.ravel(fed(net, tmp_path)[0]).tolist() == ids.tolist()
    ids.astype("<i8").tofile(tmp_path / "d.bin")
    with pytest.raises(DataError, match="look like int64"):
        fed(net, tmp_path)
