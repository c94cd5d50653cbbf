import pytest

from quantizer import OptionError
from quantizer._text import parse_bytes, read_text

TEXT = "café = 1\n\n€ = 2\n"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_the_same_however_it_was_saved(encoding, end, tmp_path):
    (tmp_path / "a").write_bytes(TEXT.replace("\n", end).encode(encoding))
    assert read_text(tmp_path / "a", OptionError) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("text", ["", "±", "“x”", "1€234", "file,label\n™.png,°C", "# coding: utf-16\né"])
def test_text_that_is_no_prose_is_not_garbled(text, encoding, tmp_path):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a", OptionError) == text


@pytest.mark.parametrize(
    ("name", "cause"), [("missing", "No such file"), ("binary", "not a text file"), ("long", "limit of 10 B")]
)
def test_a_refusal_names_the_file_and_the_cause(name, cause, tmp_path):
    (tmp_path / "binary").write_bytes(b"\x1c\0\0\0TFL3")
    (tmp_path / "long").write_text("x" * 11)
    with pytest.raises(OptionError, match=f"{name}: .*{cause}"):
        read_text(tmp_path / name, OptionError, limit=10)


@pytest.mark.parametrize(
    ("given", "count"),
    [(4096, 4096), ("4096", 4096), ("64KiB", 65536), (" 200 kB", 200_000), ("0.5MiB", 2**19)],
)
def test_sizes_are_read_with_their_units(given, count):
    assert parse_bytes("--max-ram", given) == count


@pytest.mark.parametrize("given", [0, -1, True, "", "64k", "1e3", "lots", "1,000"])
def test_other_sizes_are_refused(given):
    with pytest.raises(OptionError, match="--max-ram must be a size"):
        parse_bytes("--max-ram", given)
