"""The labels of the files in a data folder: from labels.csv, or from the names of the class subfolders."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath

from quantizer._data.delimited import Line, is_missing, is_number, numbers, read_cells
from quantizer._data.photos import MASK_FOLDERS, TARGET_FOLDERS
from quantizer._errors import DataError

LABEL_COLUMNS = ("label", "labels", "class", "target", "category", "y")
_FILE_COLUMNS = ("file", "filename", "file name", "file_name", "path", "image", "name", "id")
_TABLE_NAMES = ("labels.csv", "labels.tsv")

# Ways to write a file's name, from the strictest to the loosest.
_SPELLINGS: tuple[Callable[[PurePosixPath], str], ...] = (
    str,
    lambda path: str(path).lower(),
    lambda path: path.name.lower(),
    lambda path: "/".join(path.parts[-2:]).lower(),
)


def label_table(folder: Path) -> Path | None:
    return next((path for path in sorted(folder.iterdir()) if path.name.lower() in _TABLE_NAMES), None)


def file_labels(folder: Path, files: Sequence[Path], class_names: Sequence[str]) -> dict[Path, int]:
    """`class_names` are the model's own, if it carries any. Empty if the folder has no labels."""
    if table := label_table(folder):
        names, classes = _read_table(table, folder, files)
    else:
        classes = {p.name for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__"))}
        if "images" in map(str.lower, classes):  # Its labels are boxes or masks.
            classes = {name for name in classes if name.lower() not in (*MASK_FOLDERS, *TARGET_FOLDERS)}
        if len(classes) < 2 or any(path.parent == folder for path in files):
            return {}
        names = {path: path.relative_to(folder).parts[0] for path in files}
    numbered = class_numbers(classes | set(names.values()), class_names)
    return {path: numbered[name] for path, name in names.items()}


def class_numbers(labels: Iterable[str], class_names: Sequence[str]) -> dict[str, int]:
    """Numbers are themselves. Words go by the model's list, or else in sorted order, as in Keras."""
    classes = set(labels)
    if all(map(_is_whole, classes)):
        return {name: int(_number(name)) for name in classes}
    for spell in (str, str.lower):
        known = list(map(spell, class_names))
        if set(map(spell, classes)) <= set(known):
            return {name: known.index(spell(name)) for name in classes}
    numbered = {name: number for number, name in enumerate(sorted(classes))}
    if any(known[at : at + 1] != [name.lower()] for name, at in numbered.items() if name.lower() in known):
        stray = next(name for name in numbered if name.lower() not in known)
        raise DataError(
            f"the class {stray!r} is not in the model's list of labels, though others are: "
            "spell it as the model does, or use class numbers"
        )
    return numbered


def column_labels(
    cells: Sequence[str], all_cells: Callable[[], Sequence[str]], class_names: Sequence[str]
) -> list[float]:
    """The labels in a table's column. Words are numbered among `all_cells`, of this table and others."""
    are_numbers = all(is_number(cell) or is_missing(cell) for cell in cells) and any(map(is_number, cells))
    if gap := next((at for at, c in enumerate(cells, 1) if not c or (are_numbers and is_missing(c))), None):
        raise DataError(f"row {gap} of its samples has no label")
    if are_numbers:
        values = numbers(Line(0, list(cells)), "," if any("," in cell for cell in cells) else ".")
        return [int(value) for value in values] if all(map(float.is_integer, values)) else values
    every = all_cells() or cells
    spelling = dict(zip(every, one_spelling(every), strict=True))
    classes = class_numbers(spelling.values(), class_names)
    return [classes[spelling[cell]] for cell in cells]


def one_spelling(labels: Sequence[str]) -> list[str]:
    """Typed into a table, "Cat" and "cat." are one class. "A" and "a" are two."""

    def key(label: str) -> str:
        plain = unicodedata.normalize("NFKC", label)
        return plain.casefold().removesuffix(".") if len(plain) > 2 else plain

    counts = Counter(labels)
    in_lower_case = sum(map(str.islower, counts)) > len(counts) / 2
    by_merit = sorted(counts, key=lambda each: (counts[each], each.islower() == in_lower_case, -len(each)))
    usual = {key(label): label for label in by_merit}
    return [usual[key(label)] for label in labels]


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _is_whole(text: str) -> bool:
    try:
        return _number(text).is_integer()
    except ValueError:
        return False


def _as_path(name: str) -> PurePosixPath:
    """macOS stores an accent apart from its letter, and Windows has other slashes."""
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def _columns(rows: list[list[str]], suffixes: set[str]) -> tuple[int, int]:
    """Those of the file and the label. A header and any title are afterwards just rows that name no file."""
    for row in rows:
        names = [cell.lower() for cell in row]
        file_at, label_at = (
            next((names.index(name) for name in known if name in names), None)
            for known in (_FILE_COLUMNS, LABEL_COLUMNS)
        )
        if file_at is not None and label_at is not None:
            return file_at, label_at
    file_at = max(
        (0, 1), key=lambda at: sum(_suffix(cell) in suffixes for r in rows for cell in r[at : at + 1])
    )
    return file_at, 1 - file_at


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _read_table(table: Path, folder: Path, files: Sequence[Path]) -> tuple[dict[Path, str], set[str]]:
    """Each file's label, and all classes: with --samples, the files may be of a few of them only."""
    rows = [line.cells for line in read_cells(table)[0]]
    suffixes = {path.suffix.lower() for path in files}
    file_at, label_at = _columns(rows, suffixes)
    rows = [row for row in rows if len(row) > max(file_at, label_at) and row[label_at]]
    words = one_spelling([row[label_at] for row in rows])
    cells = [(_as_path(row[file_at]), word) for row, word in zip(rows, words, strict=True)]
    indexes: list[dict[str, set[str]]] = [defaultdict(set) for _ in _SPELLINGS]
    for index, spell in zip(indexes, _SPELLINGS, strict=True):
        for name, label in cells:
            index[spell(name)].add(label)

    labels = {}
    for path in files:
        relative = _as_path(path.relative_to(folder).as_posix())
        matches = [
            index[spell(name)]
            for name in (relative, relative.with_suffix(""))
            for index, spell in zip(indexes, _SPELLINGS, strict=True)
            if spell(name) in index
        ]
        if not matches:
            raise DataError(f"{table} has no label for {relative} (its columns are file, label)")
        # Only by its bare name may a file match the rows of others.
        found = next((each for each in matches if len(each) == 1), matches[0])
        if len(found) > 1:
            raise DataError(f"{table} gives {relative} several labels: {', '.join(sorted(found)[:5])}")
        (labels[path],) = found
    return labels, {label for name, label in cells if name.suffix.lower() in suffixes - {""}}
