import io
import zipfile

import numpy as np
import pytest

from quantizer import DataError
from quantizer._formats import read_model
from quantizer._pipeline.samples import open_samples
from tests.support.feeding import model_taking

MODEL = model_taking((1, 2)).build()
NAMES = ["a.npy", "sub/é b.npy", "sub/z.npy"]


def truths(source, model=MODEL):
    stream = open_samples(read_model(model), source, with_labels=True)
    return [np.asarray(truth).tolist() for sample in stream for truth in sample.truths]


def folder_with(path, names):
    for name in names:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(path / name, np.ones(2))
    return path


TABLES = {
    "plain": "file,label\na.npy,3\nsub/é b.npy,0\nsub/z.npy,1\n".encode(),
    "no header, names only": "z.npy,1\na.npy,3\né b.npy,0".encode(),
    "excel": '\ufeffTitle\r\nLabel;File\r\n3;A.NPY\r\n0;"sub\\é b.npy"\r\n1,0;./sub/z.npy'.encode(),
    "unicode text": "file\tlabel\r\na.npy\t3\r\nsub/é b.npy\t0\r\nsub/z.npy\t1\r\n".encode("utf-16"),
    "other names": "sep=;\nid;filename;class\n7;a.npy;3\n;;\n8;e\u0301 b.npy;0\n9;/old/sub/z.npy;1".encode(),
    "label first, no header": "3,a.npy\n0,é b.npy\n1,z.npy".encode(),
    "no suffixes": "a,3\né b,0\nz,1".encode(),
    "windows": "file, label\ra.npy, 3\rsub/é b.npy, 0\rsub/z.npy, 1".encode("cp1252"),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(form, tmp_path):
    (folder_with(tmp_path, NAMES) / "Labels.csv").write_bytes(TABLES[form])
    assert truths(tmp_path) == [3, 1, 0]  # In the sorted order of the files.


def test_a_missing_row_is_named(tmp_path):
    (folder_with(tmp_path, NAMES) / "labels.csv").write_text("a.npy,1\n")
    with pytest.raises(DataError, match="no label for sub"):
        truths(tmp_path)


def test_a_file_with_two_labels_is_refused(tmp_path):
    (folder_with(tmp_path, ["a.npy"]) / "labels.csv").write_text("a.npy,1\na.npy,2\n")
    with pytest.raises(DataError, match="several labels: 1, 2"):
        truths(tmp_path)


def test_words_are_numbered_among_all_rows_even_if_few_files_are_read(tmp_path):
    (folder_with(tmp_path, ["a.npy"]) / "labels.csv").write_text("file,label\na.npy,dog\nb.npy,cat\n")
    assert truths(tmp_path) == [1]


@pytest.mark.parametrize(("words", "numbers"), [("Dog cat dog.", [1, 0, 1]), ("a A a", [1, 0, 1])])
def test_a_word_is_one_class_however_it_was_typed_but_a_letter_keeps_its_case(words, numbers, tmp_path):
    rows = [f"{name}.npy,{word}" for name, word in zip("123", words.split(), strict=True)]
    (folder_with(tmp_path, ["1.npy", "2.npy", "3.npy"]) / "labels.csv").write_text("\n".join(rows))
    assert truths(tmp_path) == numbers


def test_a_table_of_samples_has_its_labels_in_a_column(tmp_path):
    (tmp_path / "d.csv").write_text("Class,p,q\ndog,1,2\ncat,3,4\n")
    assert truths(tmp_path / "d.csv") == [1, 0]


def test_subfolders_go_by_number_by_the_models_list_or_in_sorted_order(tmp_path):
    assert truths(folder_with(tmp_path / "numbers", ["10/a.npy", "2/a.npy"])) == [10, 2]
    words = folder_with(tmp_path / "words", ["cat/a.npy", "dog/deep/a.npy"])
    assert truths(words) == [0, 1]
    content = io.BytesIO(MODEL)
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr("labels.txt", "bird\r\ndog\r\ncat\r\n")
    assert truths(words, content.getvalue()) == [2, 1]
    assert truths(folder_with(tmp_path / "flat", NAMES)) == []


def test_arrays_and_pairs():
    x = np.ones((3, 2))
    assert truths({"x": x, "y": [4, 5, 6]}) == truths([(x[:2], np.array([4, 5])), (x[2], 6)]) == [4, 5, 6]
    net = model_taking((1, 2))
    net.graph.tensors[0].name = "y"
    assert truths({"y": x}, net.build()) == []
    with pytest.raises(DataError, match="3 samples, but not as many labels"):
        truths({"x": x, "labels": [1]})


def test_tables_that_each_hold_one_class_are_numbered_together(tmp_path):
    for name, word in (("1", "walk"), ("2", "run"), ("3", "Walk")):
        (tmp_path / f"{name}.csv").write_text(f"p,q,label\n1,2,{word}\n")
    assert truths(tmp_path) == [1, 0, 1]


def test_numbers_in_a_label_column_stand_for_themselves_and_none_may_be_missing(tmp_path):
    (table := tmp_path / "d.csv").write_text("p;q;target\n1;2;10,5\n3;4;2\n")
    assert truths(table) == [10.5, 2]
    table.write_text("p,q,label\n1,2,3\n3,4,\n")
    with pytest.raises(DataError, match="row 2 of its samples has no label"):
        truths(table)


def test_one_misspelt_class_does_not_renumber_the_others(tmp_path):
    content = io.BytesIO(MODEL)
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr("labels.txt", "dog\ncat\nbird\n")
    with pytest.raises(DataError, match="'birds' is not in the model's list"):
        truths(folder_with(tmp_path, ["birds/a.npy", "cat/a.npy", "dog/a.npy"]), content.getvalue())
