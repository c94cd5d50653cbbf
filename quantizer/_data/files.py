"""Finding and opening the files of a data folder."""

import zipfile
import zlib
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from quantizer._errors import DataError
from quantizer._numerics import Array

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
ARRAY_SUFFIXES = (".npy", ".npz")
LABEL_NAMES = ("labels", "y")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def find_files(source: Path, limit: int | None) -> tuple[list[Path], int]:
    """The sample files in sorted order, and how many other files were passed over."""
    if not source.exists():
        raise DataError(f"{source} does not exist")
    if not source.is_dir():
        if source.suffix.lower() not in (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES):
            raise DataError(f"{source} is not a folder, an image, or a .npy or .npz file")
        return [source], 0
    try:
        everything = _walk(source, seen=set())
    except OSError as error:
        raise DataError(f"cannot read {error.filename}: {error.strerror}") from error
    files = [path for path in everything if _holds_samples(path)]
    if not files:
        raise DataError(f"{source} holds no images and no .npy or .npz files")
    return sorted(_from_each_folder(files)[:limit]), len(everything) - len(files)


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


def _holds_samples(path: Path) -> bool:
    is_array = path.suffix.lower() in ARRAY_SUFFIXES and path.stem.lower() not in LABEL_NAMES
    return (is_array or is_image(path)) and not path.name.startswith(".")


def _from_each_folder(files: list[Path]) -> list[Path]:
    """Folders take turns, so that the first few files are not all of one class."""
    by_folder = defaultdict(list)
    for path in files:
        by_folder[path.parent].append(path)
    return [path for path in chain.from_iterable(zip_longest(*by_folder.values())) if path]


def load_arrays(path: Path) -> Array | dict[str, Array]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return {name: loaded[name] for name in loaded.files}
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        holds_objects = "object" in str(error).lower() and "pickled (object) data" not in str(error)
        cause = (
            "it holds Python objects, which are never unpickled"
            if holds_objects
            else "it is not a valid NumPy file"
        )
        raise DataError(f"cannot read {path}: {cause}") from error
