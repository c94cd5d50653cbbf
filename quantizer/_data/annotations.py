"""The objects that people marked in a photo, from COCO JSON or from YOLO's text files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from quantizer._data.delimited import MOST_BYTES
from quantizer._data.photos import Photo, UnfitLabelsError
from quantizer._errors import DataError
from quantizer._numerics import Array
from quantizer._text import read_text, shorten

if TYPE_CHECKING:
    from quantizer._data.coco import CocoFile

_MOST_JSON_FILES = 16  # A folder with more has one for each photo, which is not COCO's form.
_LARGEST_FRACTION = 1.5  # Boxes may reach a little beyond their photo.


@dataclass(frozen=True)
class Objects:
    """In fractions of the model's input."""

    corners: Array
    classes: Array
    is_crowd: Array
    keypoints: Array  # For each object and keypoint: x, y, and whether it was marked.


@dataclass(frozen=True)
class Vocabulary:
    """What the model can find."""

    classes: int | None = None
    names: Sequence[str] = ()
    keypoints: int = 0
    offset: int = 0  # The user's, which is added to each label.


class ObjectLabels:
    def __init__(self, source: Path | None, vocabulary: Vocabulary) -> None:
        """`source` is what the user gave as data."""
        self._vocabulary = vocabulary
        self._given = source if source and source.suffix.lower() == ".json" else None
        self._root = source.absolute() if source else None
        self._read, self._coco_files = cache(_read_coco), cache(self._find_coco_files)
        self._text_files, self._numbers = cache(_text_files), cache(self._class_numbers)
        self.names = dict(enumerate(vocabulary.names))  # The model's, or else those of the data.

    def of(self, photo: Photo) -> Objects | None:
        """None if the data has no such labels."""
        found = None if self._given else self._from_yolo(photo)
        if (found := found or self._from_coco(photo)) is None:
            return None
        placement, points = photo.placed(), found.keypoints.copy()
        points[..., :2] = placement.to_input(points[..., :2])
        return self._checked(replace(found, corners=placement.to_input(found.corners), keypoints=points))

    def from_rows(self, rows: Array) -> Objects:
        """Labels that came with an array: the rows of a YOLO file, in fractions of the input."""
        try:
            found = self._objects([(f"row {at} of a label", row) for at, row in enumerate(rows.tolist())])
        except DataError as error:  # It may be meant for the user's own metric.
            raise UnfitLabelsError(str(error)) from error
        return self._checked(found)

    def _checked(self, found: Objects) -> Objects:
        classes = self._vocabulary.classes
        if strays := [each for each in found.classes if not 0 <= each < (classes or math.inf)]:
            known = f", and the model has {classes} classes" if classes else ""
            raise UnfitLabelsError(
                f"there is a label {strays[0]}{known}. If they are counted differently, give --label-offset"
            )
        return found

    def _from_yolo(self, photo: Photo) -> Objects | None:
        """A photo without a file has no objects."""
        folders = filter(None, (photo.twin_folder("labels"), photo.path.parent))
        if (
            folder := next((each for each in folders if self._text_files(each, photo.path.parent)), None)
        ) is None:
            return None
        path = self._text_files(folder, photo.path.parent).get(photo.path.stem)
        lines = enumerate(read_text(path, DataError, MOST_BYTES).split("\n"), 1) if path else ()
        places = ((f"{path}, line {at}", line) for at, line in lines if line.strip())
        return self._objects([(place, _numbers(line, place)) for place, line in places])

    def _objects(self, rows: list[tuple[str, list[float]]]) -> Objects:
        count = self._vocabulary.keypoints
        shapes = [_yolo_shape(row, count, place) for place, row in rows]
        return Objects(
            np.reshape([corners for corners, _ in shapes], (-1, 4)),
            np.array([row[0] for _, row in rows], np.int64) + self._vocabulary.offset,
            np.zeros(len(rows), bool),
            np.reshape([points for _, points in shapes], (len(rows), count, 3)),
        )

    def _from_coco(self, photo: Photo) -> Objects | None:
        if not (files := self._coco_files(photo.path.absolute().parent)):
            return None
        listing = [(file, image) for file in files if (image := file.image_for(photo.path))]
        wants_keypoints = self._vocabulary.keypoints > 0
        listing = [each for each in listing if each[0].has_keypoints == wants_keypoints] or listing
        if len(listing) != 1:
            fault = f"{listing[0][0].path} and {listing[1][0].path} both list" if listing else ""
            raise DataError(
                f"{fault or f'{files[0].path} does not list'} {photo.path}: give the JSON file as the data, "
                "and the photos that it lists are read"
            )
        ((file, image),) = listing
        size = np.array([image.width or photo.size[0], image.height or photo.size[1]])
        if not math.isclose(size[0] / size[1], photo.size[0] / photo.size[1], rel_tol=0.05):
            raise DataError(
                f"{file.path} has {photo.path.name} as {size[0]:g} by {size[1]:g}, but upright it is "
                f"{photo.size[0]} by {photo.size[1]}: it was turned or cut after it was labelled"
            )
        objects, count = file.objects[str(image.id)], self._vocabulary.keypoints
        boxes = np.reshape([each.bbox for each in objects], (-1, 4)) / np.tile(size, 2)
        points = [
            o.keypoints if o.keypoints and len(o.keypoints) == 3 * count else [0] * 3 * count for o in objects
        ]
        return Objects(
            np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]],
            np.array([self._numbers(file)[each.category_id] for each in objects], np.int64),
            np.array([each.iscrowd for each in objects], bool),
            np.reshape(points, (len(objects), count, 3)) / [*size, 1],
        )

    def _find_coco_files(self, folder: Path) -> list["CocoFile"]:
        """Beside the photos, further up within the data, or in a folder called annotations near them."""
        if self._given:
            return list(filter(None, [self._read(self._given)]))
        near = [folder, *folder.parents][:3]
        within = [each for each in near if each == folder or (self._root and each.is_relative_to(self._root))]
        for place in (*within, *(each / "annotations" for each in near)):
            paths = [path for path in sorted(place.glob("*.json")) if not path.name.startswith(".")]
            paths = [path for path in paths if path.stem.endswith(folder.name)] or paths
            if not (self._root and place.is_relative_to(self._root)):  # These may be of other data.
                paths = [path for path in paths if path.stat().st_size <= MOST_BYTES]
            files = filter(None, map(self._read, paths if len(paths) <= _MOST_JSON_FILES else ()))
            if listing := [file for file in files if any(map(file.image_for, folder.iterdir()))]:
                return listing
        return []

    def _class_numbers(self, file: "CocoFile") -> dict[int, int]:
        numbers = _class_numbers(file, self._vocabulary)
        self.names = {number: file.categories[id] for id, number in numbers.items()} | self.names
        return numbers


def _class_numbers(file: "CocoFile", model: Vocabulary) -> dict[int, int]:
    """From the ids of the categories, which have gaps, to the model's classes."""
    ids, known = list(file.categories), [name.lower() for name in model.names]
    if model.offset:
        return {id: id + model.offset for id in ids}
    if all(file.categories[id].lower() in known for id in file.used):
        return {id: known.index(file.categories[id].lower()) for id in file.used}
    if model.classes in (None, len(ids)):
        return {id: at for at, id in enumerate(ids)}
    if ids[-1] == model.classes and min(file.used) > 0:  # COCO's 90, or Roboflow's with an unused 0.
        return {id: id - 1 for id in ids}
    if ids[-1] + 1 == model.classes:
        return {id: id for id in ids}
    raise UnfitLabelsError(
        f"{file.path.name} has {len(ids)} categories, and the model has {model.classes} classes. "
        "If a class is a category's id plus some number, give that as --label-offset"
    )


def _read_coco(path: Path) -> "CocoFile | None":
    from quantizer._data.coco import CocoFile  # It takes pydantic a while to load.

    return CocoFile.read(path)


def _text_files(folder: Path, photos: Path) -> dict[str, Path]:
    """Those that are named after a photo, by that name."""
    stems = {path.stem for path in photos.iterdir() if path.suffix.lower() != ".txt"}
    return {
        path.stem: path for path in folder.iterdir() if path.suffix.lower() == ".txt" and path.stem in stems
    }


def _numbers(line: str, place: str) -> list[float]:
    try:
        return [float(word.replace(",", ".")) for word in line.split()]
    except ValueError:
        raise DataError(f"{place}: {shorten(line)!r} is not a class number followed by coordinates") from None


def _yolo_shape(row: list[float], keypoints: int, place: str) -> tuple[Array, Array]:
    """The corners and the keypoints of a box, of a box with keypoints, or of a polygon."""
    values, points = np.array(row[1:]), np.zeros((keypoints, 3))
    if len(values) < 4 or not np.isfinite(row).all() or row[0] % 1:
        raise DataError(
            f"{place}: YOLO's form is a class number, the x and y of the centre, width and height"
        )
    if np.abs(values[:4]).max() > _LARGEST_FRACTION:
        raise DataError(f"{place}: YOLO's coordinates are fractions of the photo's size, and not pixels")
    if keypoints and len(values) - 4 in (2 * keypoints, 3 * keypoints):
        given = values[4:].reshape(keypoints, -1)
        points = given if given.shape[1] == 3 else np.c_[given, given.any(1)]
    elif len(values) > 4 and len(values) % 2 == 0 and values.max() <= _LARGEST_FRACTION:
        outline = values.reshape(-1, 2)
        return np.r_[outline.min(0), outline.max(0)], points
    return np.r_[values[:2] - values[2:4] / 2, values[:2] + values[2:4] / 2], points
