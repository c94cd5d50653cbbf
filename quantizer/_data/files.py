"""Finding the files of a data folder, and those that a list file names."""

import csv
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import chain, zip_longest
from pathlib import Path

from quantizer._data.delimited import MOST_BYTES, is_number
from quantizer._data.photos import without_label_images
from quantizer._errors import DataError
from quantizer._text import counted, read_text, shorten


class Kind(Enum):
    IMAGE = (
        *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".avif", ".webp", ".gif", ".bmp"),
        *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
    )
    NUMPY = (".npy", ".npz")
    HDF5 = (".h5", ".hdf5", ".hdf")
    AUDIO = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
    RAW = (".bin", ".raw")
    TABLE = (".csv", ".tsv")


LIST_SUFFIXES = (".txt", ".lst", ".list", ".filelist", "")
TEXT_SUFFIXES = (".txt", ".jsonl", ".ndjson")
_FORMS = "images, recordings, .npy, .npz, .h5, .bin, .csv or .tsv files"
# A folder gives the first of these that it has: a table beside images describes them.
_PRECEDENCE = ((Kind.IMAGE, Kind.NUMPY), (Kind.HDF5,), (Kind.AUDIO,), (Kind.RAW,), (Kind.TABLE,))
_NOT_SAMPLES = ("readme", "license", "licence", "thumbs", "desktop", "labels")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    every_file: list[Path]  # Before the limit.
    ignored: int = 0


def kind_of(path: Path) -> Kind | None:
    return next((kind for kind in Kind if path.suffix.lower() in kind.value), None)


def find_files(source: Path, limit: int | None, raw_sizes: Container[int | None]) -> Listing:
    """In sorted order. A file of no known kind is a raw sample if it has one of the `raw_sizes`."""
    if not source.exists():
        raise DataError(f"{source} does not exist")
    if not source.is_dir():
        if source.suffix.lower() in _PICKLE_SUFFIXES:
            raise DataError(f"{source} is a pickle, which is never loaded: save the arrays with numpy.savez")
        if source.suffix.lower() == ".stats":
            raise DataError(f"{source} holds statistics and not samples: give it to --stats")
        if not kind_of(source) and source.stat().st_size not in raw_sizes:
            raise DataError(f"{source} is not of a kind that is read: a folder, a list file, or {_FORMS}")
        return Listing([source], [source])

    everything = _walk(source, seen=set())
    candidates = [
        (path, kind_of(path)) for path in without_label_images(everything, source) if not _is_litter(path)
    ]
    groups = [[path for path, kind in candidates if kind in kinds] for kinds in _PRECEDENCE]
    # ONE's directories of raw files have any suffix, or none.
    files = next(filter(None, groups), None) or [
        path for path, _ in candidates if path.is_file() and path.stat().st_size in raw_sizes
    ]
    if not files:
        raise DataError(f"{source} holds no {_FORMS}, and no file with the size of one raw sample")
    if len(rivals := max(groups, key=len)) > len(files):
        raise DataError(
            f"{source} holds {counted(len(files), 'file')} such as {files[0].name}, "
            f"and {len(rivals)} such as {rivals[0].name}: "
            "keep each kind of data in a folder of its own, or give a list of the files"
        )
    return Listing(sorted(_from_each_folder(files)[:limit]), files, len(everything) - len(files))


def text_files(source: Path) -> tuple[list[Path], int]:
    """With the number of other files. A folder that has arrays is not one of text."""
    if not source.is_dir():
        return [source] * (source.suffix.lower() in (*TEXT_SUFFIXES, ".json") and source.exists()), 0
    everything = _walk(source, seen=set())
    files = [path for path in everything if not _is_litter(path)]
    if any(kind_of(path) in (Kind.NUMPY, Kind.HDF5) for path in files):
        return [], 0
    texts = _from_each_folder([path for path in files if path.suffix.lower() in TEXT_SUFFIXES])
    return texts, len(everything) - len(texts)


def _walk(folder: Path, seen: set[Path]) -> list[Path]:
    """Follows links, since data sets are often put together from them."""
    seen.add(folder.resolve())
    files = []
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            files.append(path)
        elif not path.name.startswith((".", "__MACOSX")) and path.resolve() not in seen:
            files += _walk(path, seen)
    return files


def _is_litter(path: Path) -> bool:
    kind, stem = kind_of(path), path.stem.lower()
    if path.name.startswith((".", "~$")):
        return True
    return stem in ("labels", "y") and kind is not Kind.IMAGE if kind else stem in _NOT_SAMPLES


def _from_each_folder(files: list[Path]) -> list[Path]:
    """Folders take turns, so that the first few files are not all of one class."""
    by_folder = defaultdict(list)
    for path in files:
        by_folder[path.parent].append(path)
    return [path for path in chain.from_iterable(zip_longest(*by_folder.values())) if path]


def read_list(source: Path) -> list[list[Path]] | None:
    """The files of each line: one, or one for each input. None if the lines hold numbers instead."""
    lines = [
        (number, text)
        for number, line in enumerate(read_text(source, DataError, MOST_BYTES).split("\n"), 1)
        if (text := line.strip()) and not text.startswith("#")
    ]
    if not lines:
        raise DataError(f"{source} lists no files")
    last = lines[-1][1]
    word = last.replace(";", " ").replace(",", " ").split()[:1]
    if word and is_number(word[0]) and not (_locate(last, source) or _locate(word[0], source)):
        return None
    return [list(_files_on(number, text, source)) for number, text in lines]


def _files_on(number: int, line: str, source: Path) -> Iterator[Path]:
    if whole := _locate(line, source):  # A lone path may have spaces.
        yield whole
        return
    for name in next(csv.reader([line[:10_000].replace("\t", " ")], delimiter=" ", skipinitialspace=True)):
        if not (path := _locate(name, source)):
            raise DataError(
                f"{source}, line {number}: there is no file {shorten(name, 120)!r} "
                "in the working directory or beside the list"
            )
        yield path


def _locate(name: str, source: Path) -> Path | None:
    """ONE starts from the working directory. A list that was moved with its files needs its own folder."""
    paths = (folder / each for folder in (Path(), source.parent) for each in (name, name.replace("\\", "/")))
    try:
        return next((path for path in paths if path.is_file()), None)
    except OSError:  # Too long for a name.
        return None
