import numpy as np
import pytest

from quantizer import DataError
from tests.support.feeding import fed, model_taking

X = np.float32([[1.5, -2, 1234.25], [0.125, 5, 6e-7]])

TABLES = {
    "plain": "1.5,-2,1234.25\n0.125,5,6e-7",
    "header and spaces": "a, b, c\r\n1.5, -2, 1234.25\r\n\r\n0.125, 5, 6E-07\r\n",
    "title, units and empty rows": "Run 7, May\n2024,,\n,,\na,b,c\nmm,kg,s\n1.5,-2,1234.25\n,,\n0.125,5,6e-7",
    "german": "\ufeffa;b;c;\n1,5;-2;1.234,25;\n0,125;5;6,0E-07;",
    "french": "1,5\t\u22122\t1\u202f234,25\n0,125\t5\t6e-7",
    "quoted": '"1,5","-2","1234,25"\n"0,125","5","6e-7"',
    "thousands": '1.5,-2,"1,234.25"\n0.125,5,6e-7',
    "stated separator": "sep=|\n1.5|-2|1234.25\n0.125|5|6e-7",
    "aligned": "  1.5   -2 1234.25\n0.125    5    6e-7 ",
    "pandas": ",0,1,2\n0,1.5,-2.0,1234.25\n1,0.125,5.0,6e-07",
    "pandas without its index": "0,1,2\n1.5,-2.0,1234.25\n0.125,5.0,6e-07",
    "labels": "ID,a,b,c,Label\nx7,1.5,-2,1234.25,cat\nx8,0.125,5,6e-7,dog",
    "an input called y": "x,y,z\n1.5,-2,1234.25\n0.125,5,6e-7",
    "a time that is no input": "Timestamp,x,y,z\n0,1.5,-2,1234.25\n16,0.125,5,6e-7",
    "a time that is one": "time,a,b,class\n1.5,-2,1234.25,0\n0.125,5,6e-7,1",
    "remarks": "file,a,b,c,note\nx.wav,1.5,-2,1234.25,checked\ny.wav,0.125,5,6e-7,",
    "a clock and an outcome": "time,age,bmi,dose,Outcome\n0,1.5,-2,1234.25,1\n1,0.125,5,6e-7,0",
    "a clock": "time,age,bmi,dose\n0,1.5,-2,1234.25\n1,0.125,5,6e-7",
    "a price at the end": "area,age,tax,price\n1.5,-2,1234.25,7.5\n0.125,5,6e-7,9",
    "R": '"a" "b" "c" "label"\n"1" 1.5 -2 1234.25 0\n"2" 0.125 5 6e-7 1',
    "mostly text": "p,q,r,s,a,b,c\nk,l,m,n,1.5,-2,1234.25\nt,u,v,w,0.125,5,6e-7",
    "dates and a total": "day,a,b,c\n30.01.2024,1.5,-2,1234.25\n31.01.2024,0.125,5,6e-7\nTotal,1.625,3,1234",
    "units": "time,p,q,r,Outcome\ns,m,m,kg,-\n0,1.5,-2,1234.25,1\n1,0.125,5,6e-7,0",
    "spaces and quotes": 'my file 1.wav, "1.5", "-2", "1234.25"\nmy file 2.wav, "0.125", "5", "6e-7"',
    "two files joined": "a,b,c\n1.5,-2,1234.25\na,b,c\n0.125,5,6e-7",
}


def read(text, folder, *shapes, **options):
    (folder / "d.csv").write_text(text, "utf-8", newline="")
    return fed(model_taking(*shapes or [(1, 3)]), folder / "d.csv", **options)


@pytest.mark.parametrize("form", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(form, tmp_path):
    np.testing.assert_array_equal(np.array(read(TABLES[form], tmp_path)[0])[:, 0, 0], X, strict=True)


def test_columns_feed_several_inputs_by_name_or_in_order(tmp_path):
    assert np.ravel(read("B_key,a_key\n1,2", tmp_path, (1, 1), (1, 1))[0]).tolist() == [2, 1]
    ((a, b),), _ = read("1,2,3", tmp_path, (1, 2), (1, 1))
    assert (a.tolist(), b.tolist()) == ([[1, 2]], [[3]])


@pytest.mark.parametrize("shape", [(1, 3, 2), (-1, -1, 2)])
@pytest.mark.parametrize(
    "text",
    [
        "1,2\n3,4\n5,6",
        "value\n1\n2\n3\n4\n5\n6",
        "1,2,3,4,5,6",
        "x,y\n1,2\n3,4\n5,6",
        "time,x,y\n4,1,2\n8,3,4\n16,5,6",
    ],
)
def test_one_sample_may_fill_the_table(text, shape, tmp_path):
    assert np.array(read(text, tmp_path, shape)[0]).tolist() == [[[[[1, 2], [3, 4], [5, 6]]]]]


def test_a_row_with_a_gap_is_skipped_by_name(tmp_path):
    samples, stream = read("1,,3\n4,5,6\n7,#N/A,9", tmp_path)
    assert np.ravel(samples).tolist() == [4, 5, 6]
    assert "sample 0 of" in (warning := next(stream.warnings())) and "sample 2 of" in warning


REFUSED = {
    "1,234 on line 2 may have decimals or thousands": "1\t2\t3\n4\t1,234\t6",
    "1.234 on line 1 may have decimals or thousands": "1.234;2;3",
    "mixes decimal points and commas": "1.5;2,5;3",
    "line 3 has 2 cells, and line 1 has 3": "1,2,3\n\n4,5",
    "line 2 has '5 kg', which is not a number": "1,2,3\n4,5 kg,6",
    "4 columns in 1 row.*--columns": "1,2,3,0",
    "'time' or column 'Outcome'.*--columns 1-3 .* 2-4": "time,age,bmi,Outcome\n0,31,2.5,1\n1,40,3.5,0",
    "'Died' or column 'time'": "time,age,bmi,Died\n0,31,2.5,1\n1,40,3.5,0",
    "'Cost' or column 'time'": "time,age,bmi,Cost\n7,31,2.5,1.5\n2,40,3.5,0.25\n9,35,1.5,7.5",
    "'Died' or column 'ID'": "ID,age,bmi,Died\n0,31,2.5,1\n1,40,3.5,0",
    "'sold' or column 'category'": "age,category,bmi,sold\n31,4,2.5,1\n40,2,3.5,0",
    "'Rings' or column 'Sex'": "Sex,size,mass,Rings\n" + "M,0.5,2.5,7\nF,0.25,3.5,9\n" * 2,
    "'Outcome' is the name of a label.*--columns 1-3": "age,bmi,Outcome\n31,2.5,1",
    "4 columns.*x, y, z, activity as inputs": "x,y,z,activity\n0.5,1.5,2.5,1",
    "line 2 has '#DIV/0!'": "p,a,b,c,label\nx,#DIV/0!,2,3,cat\ny,1,2,3,dog",
    "no rows of numbers": "a,b,c\n",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_ambiguous_is_refused_with_its_cause(cause, tmp_path):
    with pytest.raises(DataError, match=f"d.csv: .*{cause}"):
        read(REFUSED[cause], tmp_path)


PATIENTS = "time,Age,bmi,Outcome\n0,31,2.5,1\n1,40,3.5,0"


@pytest.mark.parametrize(
    ("options", "row", "remark"),
    [
        ({"columns": "bmi, age,time"}, [3.5, 40, 1], "bmi, Age, time as inputs; Outcome as the label"),
        ({"columns": "2-4"}, [40, 3.5, 0], "Age, bmi, Outcome as inputs; time not used"),
        ({"columns": [1, "Age", 3]}, [1, 40, 3.5], "time, Age, bmi as inputs; Outcome as the label"),
        ({"label_column": "outcome"}, [1, 40, 3.5], "time, Age, bmi as inputs; Outcome as the label"),
        ({"label_column": 2}, [1, 3.5, 0], "time, bmi, Outcome as inputs; Age as the label"),
    ],
)
def test_columns_can_be_named_and_the_choice_is_told(options, row, remark, tmp_path):
    samples, stream = read(PATIENTS, tmp_path, **options)
    assert np.ravel(samples[1]).tolist() == row
    assert f"columns: {remark}" in stream.preparation


@pytest.mark.parametrize("columns", ["time,age,weight", "0-2", "2-5"])
def test_a_column_that_is_not_there_is_refused(columns, tmp_path):
    with pytest.raises(DataError, match="its columns are time, Age, bmi, Outcome"):
        read(PATIENTS, tmp_path, columns=columns)


def test_tables_that_differ_in_their_order_of_columns_need_names(tmp_path):
    (tmp_path / "1.csv").write_text("p,q\n1,2")
    (tmp_path / "2.csv").write_text("q,p\n2,1")
    with pytest.raises(DataError, match="another order"):
        fed(model_taking((1, 2)), tmp_path)
    assert np.ravel(fed(model_taking((1, 2)), tmp_path, columns="p,q")[0]).tolist() == [1, 2, 1, 2]
