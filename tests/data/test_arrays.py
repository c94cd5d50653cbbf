import numpy as np
import pytest

from quantizer import DataError, OptionError
from quantizer._formats import read_model
from quantizer._pipeline.samples import open_samples
from tests.support.feeding import fed, model_taking, peak_bytes
from tests.support.net import Net

X = np.arange(5 * 6, dtype=np.float32).reshape(5, 2, 3)


def save(path, *array, **arrays):
    (np.savez if arrays else np.save)(path, *array, **arrays)
    return path


def folder_of(path, parts):
    for index, part in enumerate(parts):
        np.save(path / f"{index}.npy", part)
    np.save(path / "labels.npy", np.arange(5))
    return path


def reusing_its_buffer():
    buffer = np.empty((1, 2, 3), np.float32)
    for row in X:
        buffer[0] = row
        yield buffer


class Loader:
    batch_size = 2

    def __init__(self, *batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Indexed:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index % len(X)], 0


SOURCES = {
    "array": lambda path: X,
    "array with a batch axis": lambda path: X[:, None],
    "other type": lambda path: X.astype(">i2"),
    "fortran order": lambda path: np.asfortranarray(X),
    "npy": lambda path: save(path / "d.npy", X),
    "npy in fortran order": lambda path: save(path / "d.npy", np.asfortranarray(X)),
    "big-endian npy": lambda path: save(path / "d.npy", X.astype(">f2")),
    "npz with X and Y": lambda path: save(path / "d.npz", X=X, Y=np.arange(5)),
    "npz beside objects": lambda path: save(path / "d.npz", x=X, notes=np.array([{}])),
    "npz with the only array": lambda path: save(path / "d.npz", anything=X, y=np.arange(5)),
    "npz with x": lambda path: str(save(path / "d.npz", x=X, other=X + 1, labels=np.arange(5))),
    "npz by tensor name": lambda path: save(path / "d.npz", a=X, x=X + 1),
    "npz by signature name": lambda path: save(path / "d.npz", a_key=X, x=X + 1),
    "folder of samples": lambda path: folder_of(path, X),
    "folder of stacks": lambda path: folder_of(path, [X[:1], X[1:]]),
    "dictionary": lambda path: {"a": X},
    "list": lambda path: list(X),
    "nested lists": lambda path: X.tolist(),
    "generator": lambda path: (row[None] for row in X),
    "generator that reuses its buffer": lambda path: reusing_its_buffer(),
    "batches with labels": lambda path: [(X[:2], np.arange(2)), (X[2:], np.arange(3))],
    "x and y": lambda path: (X, np.arange(5)),
    "batches with labels and weights": lambda path: [(X, np.arange(5), np.ones(5))],
    "lists with labels": lambda path: [[X[:2], np.arange(2)], [X[2:], np.arange(3)]],
    "loader whose labels are its inputs": lambda path: Loader([X[:2], X[:2]], [X[2:], X[2:]]),
    "data set with an index": lambda path: Indexed(),
    "dictionaries with labels": lambda path: [({"a": row}, 1) for row in X],
    "representative dataset": lambda path: lambda: ([row[None]] for row in X),
    "with a signature key": lambda path: [("main", {"a_key": row}) for row in X],
}


@pytest.mark.parametrize("form", SOURCES)
def test_every_form_gives_the_same_samples(form, tmp_path):
    samples, stream = fed(model_taking((1, 2, 3)), SOURCES[form](tmp_path))
    np.testing.assert_array_equal(np.array(samples), X[:, None, None], strict=True)
    assert stream.normalizer.used == ["none: arrays are taken as ready for the model"]


@pytest.mark.parametrize(
    "source",
    [
        {"b": X[:, 0], "a_key": X},
        [X, X[:, 0]],
        ([X, X[:, 0]], np.arange(5)),
        [[row, row[0]] for row in X],
        zip(X, X[:, 0], strict=True),
    ],
)
def test_several_inputs_go_by_name_or_by_order(source):
    samples, _ = fed(model_taking((1, 2, 3), (1, 3)), source)
    assert [(a.tolist(), b.tolist()) for a, b in samples] == [
        ([row.tolist()], [row[0].tolist()]) for row in X
    ]


@pytest.mark.parametrize(
    ("shape", "given", "expected"),
    [
        ((2, 3), (2, 3), [(2, 3)]),
        ((2, 3), (2, 1, 2, 3), [(2, 3)] * 2),
        ((1, 2, 3, 1), (2, 2, 3), [(1, 2, 3, 1)] * 2),
        ((-1, 3), (2, 3), [(1, 3)] * 2),
        ((1, -1, 3), (2, 7, 3), [(1, 7, 3)] * 2),
        ((-1, -1, -1, 1), (4, 5, 1), [(1, 4, 5, 1)]),
        ((-1, -1, -1, 1), (2, 4, 5), [(1, 4, 5, 1)] * 2),
        ((-1,), (7,), [(7,)]),
        ((1,), (3,), [(1,)] * 3),
        ((), (3,), [()] * 3),
    ],
)
def test_how_an_array_is_cut_into_samples(shape, given, expected):
    assert [array.shape for (array,) in fed(model_taking(shape), np.ones(given))[0]] == expected


def test_batches_are_cut_into_samples_but_a_sequence_along_axis_0_is_not():
    def count(source, shape=(-1, 3)):
        return len(fed(model_taking(shape), source)[0])

    rows = X[:, 0]
    assert count(Loader(rows)) == count([(rows, np.arange(5))]) == count([X[..., None]], (-1, 2, 3, 1)) == 5
    assert count([rows, rows[:2]]) == 2
    assert count(Loader(rows, rows), shape=(5, 3)) == 2


@pytest.mark.parametrize(
    "mix",
    [
        lambda net, x: net.op("MEAN", x, [0], keepDims=True),
        lambda net, x: net.op("CUMSUM", x, 0, exclusive=False),
    ],
)
def test_an_item_stays_whole_if_the_model_mixes_its_rows(mix):
    net = Net()
    net.returns(mix(net, net.input(-1, 2, 3, 1)))
    clip = X[..., None]
    for source in ([clip], Loader(clip), [(clip, np.arange(5))]):
        np.testing.assert_array_equal(fed(net, source)[0], [[clip]])


@pytest.mark.parametrize("rows", [1, 5])
def test_an_item_with_one_label_is_one_sample(rows):
    model = read_model(model_taking((-1, 3)).build())
    (sample,) = open_samples(model, Loader((X[:rows, 0], 7)), with_labels=True)
    assert (sample.arrays[0].shape, sample.truths) == ((rows, 3), (7,))


def test_the_inputs_of_one_signature_are_not_inputs_and_labels_of_another():
    net = model_taking((1, 2, 3), (1, 3))
    other = net.body()
    other.returns(other.input(1, 2, 3), signature="other")
    stream = open_samples(read_model(net.build()), [[X[0], X[0, 0]], [X[1]]])
    assert [sample.entry.key for sample in stream] == ["main", "other"]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed, np.save])
def test_a_large_file_is_not_held_whole(write, tmp_path):
    values = np.zeros((1000, 2000), np.float32)
    write(tmp_path / "d", values)
    assert peak_bytes(model_taking((1, 2000)), next(tmp_path.iterdir())) < values.nbytes / 8


def test_a_fixed_batch_is_filled_up():
    samples, _ = fed(model_taking((2, 2, 3)), X)
    np.testing.assert_array_equal(np.concatenate([array for (array,) in samples]), X[[0, 1, 2, 3, 4, 4]])


def test_mean_and_std_apply_to_arrays_too():
    samples, stream = fed(model_taking((1, 2, 3)), X.astype(np.uint8), mean=[1, 2, 3], std=2)
    np.testing.assert_array_equal(np.array(samples)[:, 0, 0], (X - [1, 2, 3]) / 2)
    assert stream.normalizer.used == ["mean 1,2,3, std 2 (as given)"]


def test_integer_inputs_are_not_normalized_and_quantized_ones_are_encoded():
    assert fed(model_taking((1, 2), dtype="int32"), np.array([[7, 9]]), mean=5)[0][0][0].tolist() == [[7, 9]]
    encoded = model_taking((1, 2), dtype="int8", q=(0.5, -1))
    assert fed(encoded, np.array([[3.0, 999]]))[0][0][0].tolist() == [[5, 127]]
    assert fed(encoded, np.int8([[3, 9]]))[0][0][0].tolist() == [[3, 9]]


def test_a_limit_stops_an_endless_generator():
    assert len(fed(model_taking((1, 2, 3)), ([X[0]] for _ in iter(int, 1)), limit=3)[0]) == 3


def test_samples_that_are_not_finite_are_skipped_by_name(tmp_path):
    parts = X.astype(np.float64)
    parts[1, 0, 0], parts[3, 1, 1] = np.nan, 1e300
    samples, stream = fed(model_taking((1, 2, 3)), folder_of(tmp_path, parts))
    assert len(samples) == 3
    assert f"'a_key' holds NaN or infinity: {tmp_path / '1.npy'}, {tmp_path / '3.npy'}" in next(
        stream.warnings()
    )


def written(path, content):
    path.write_bytes(content)
    return path


REFUSED = {
    "does not exist": lambda path: path / "missing",
    "holds no images": lambda path: written(path / "notes.txt", b"").parent,
    "not of a kind that is read": lambda path: written(path / "d.xlsx", b""),
    "a pickle, which is never loaded": lambda path: written(path / "d.pkl", b""),
    "give it to --stats": lambda path: written(path / "d.stats", b""),
    "cut short": lambda path: written(path / "d.npy", save(path / "d.npy", X).read_bytes()[:-1]),
    "read only once": lambda path: iter(()),
    "not a valid NumPy file": lambda path: written(path / "d.npy", b"text"),
    "d.npz: it is not a valid": lambda path: written(path / "d.npz", b"PK\x03\x04 cut"),
    "never unpickled": lambda path: save(path / "d.npy", np.array([{}])),
    r"d.npz: no array is named after the input 'a_key'; found 'p', 'q'": lambda path: save(
        path / "d.npz", p=X, q=X
    ),
    r"shape \[5, 3, 2\] does not fit the input 'a_key', which takes \[1, 2, 3\]": lambda path: X.reshape(
        5, 3, 2
    ),
    "item 1: .* not real numbers": lambda path: [X[0], X[0] * 1j],
    "no usable samples": lambda path: X[:0],
    "NaN or infinity in every sample": lambda path: X * np.nan,
    "no signature 'other'": lambda path: [("other", X[0])],
    "not as int": lambda path: 5,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_unusable_data_is_refused_with_its_cause(cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        fed(model_taking((1, 2, 3)), REFUSED[cause](tmp_path))


def test_other_refusals():
    with pytest.raises(DataError, match="5 for 'a_key', 4 for 'b_key'"):
        fed(model_taking((1, 2, 3), (1, 3)), {"a": X, "b": X[:4, 0]})
    with pytest.raises(DataError, match="cannot hold"):
        fed(model_taking((1, 2, 3), dtype="int32"), X + 0.5)
    with pytest.raises(DataError, match="has 2 values"):
        fed(model_taking((1, 2, 3)), X, mean=[1, 2])
    with pytest.raises(OptionError, match="not zero"):
        fed(model_taking((1, 2, 3)), X, std=0)


@pytest.mark.parametrize(
    ("shapes", "given"),
    [
        ([(1, 3), (4, 3)], None),
        ([(1, 3), (2, 1, 5)], None),
        ([(4, 3), (2, 5)], None),
        ([(1, 3), (7,)], None),
        ([(1, 3), ()], None),
        ([(1, 3), (-1, 2)], [(1, 3), (7, 2)]),
        ([(4, 3), (-1, 2)], [(4, 3), (4, 2)]),
    ],
)
def test_a_file_with_the_shapes_of_one_sample_needs_no_batch_axis(shapes, given, tmp_path):
    a, b = (np.random.default_rng(0).random(shape, np.float32) for shape in given or shapes)
    (sample,), _ = fed(model_taking(*shapes), save(tmp_path / "d.npz", a=a, b=b))
    for got, wanted in zip(sample, (a, b), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_limit_counts_the_rows_of_a_fixed_batch_but_not_the_steps_of_a_sequence():
    rows, net = X[:, 0], Net()
    net.returns(net.op("MEAN", net.input(5, 3), [0], keepDims=True, shape=(1, 3)))
    np.testing.assert_array_equal(fed(net, rows, limit=2)[0], [[rows]])
    np.testing.assert_array_equal(fed(model_taking((5, 3)), rows, limit=2)[0], [[rows[[0, 1, 0, 1, 0]]]])
