"""COCO's JSON files, which list photos and the objects in them."""

import json
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, FiniteFloat, ValidationError

from quantizer._data.delimited import MOST_BYTES
from quantizer._errors import DataError
from quantizer._text import read_text, shorten


class CocoImage(BaseModel):
    id: int | str
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.file_name.replace("\\", "/"))


class CocoObject(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # Left, top, width and height in pixels.
    iscrowd: bool | None = False
    keypoints: list[FiniteFloat] | None = None  # The x, y and visibility of each.


class CocoCategory(BaseModel):
    id: int
    name: str = ""


class _Document(BaseModel):
    images: list[CocoImage]
    annotations: list[CocoObject]
    categories: list[CocoCategory] = []


class CocoFile:
    def __init__(self, path: Path, document: _Document) -> None:
        self.path, self._images = path, document.images
        self.objects: dict[str, list[CocoObject]] = defaultdict(list)  # By the id of their image.
        for each in document.annotations:
            self.objects[str(each.image_id)].append(each)
        self.used = {each.category_id for each in document.annotations}
        names = dict.fromkeys(self.used, "") | {each.id: each.name for each in document.categories}
        self.categories = dict(sorted(names.items()))
        self.has_keypoints = any(each.keypoints for each in document.annotations)
        self._by_name: dict[str, list[CocoImage]] = defaultdict(list)
        names_by_id: dict[str, str] = {}
        for image in document.images:
            if (other := names_by_id.setdefault(str(image.id), image.file_name)) != image.file_name:
                raise DataError(
                    f"{path}: {shorten(other)!r} and {shorten(image.file_name)!r} have the same id, so their "
                    "objects cannot be told apart. If files were joined, number their images anew"
                )
            self._by_name[_plain(image.path.name)].append(image)

    @classmethod
    def read(cls, path: Path) -> "CocoFile | None":
        """None for JSON of another kind, such as captions."""
        try:
            content = json.loads(read_text(path, DataError, MOST_BYTES))
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not valid JSON: {error}") from error
        objects = content.get("annotations") if isinstance(content, dict) and "images" in content else None
        if not isinstance(objects, list) or not any(isinstance(o, dict) and "bbox" in o for o in objects):
            return None
        try:
            return cls(path, _Document.model_validate(content))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise DataError(f"{path} is not in COCO's form: {place}: {first['msg']}") from error

    def image_for(self, photo: Path) -> CocoImage | None:
        """Photos of one name are told apart by their folders."""
        found = self._by_name.get(_plain(photo.name), [])
        if len(found) > 1:
            found = [each for each in found if photo.parts[-len(each.path.parts) :] == each.path.parts]
        return found[0] if len(found) == 1 else None

    def photos(self) -> list[Path]:
        """They lie beside the file or its folder, as instances_val2017.json has them in val2017."""
        split, home = self.path.stem.rpartition("_")[2], self.path.absolute().parent
        folders = [
            base / name
            for base in (home, home.parent)
            for name in ("", split, f"images/{split}", "images", "data")
        ]
        return [self._locate(image, folders) for image in self._images]

    def _locate(self, image: CocoImage, folders: list[Path]) -> Path:
        paths = (folder / name for name in (image.path, image.path.name) for folder in folders)
        if (path := next(filter(Path.is_file, paths), None)) is None:
            raise DataError(
                f"{self.path} lists {shorten(image.file_name, 80)!r}, which is neither beside it nor in a "
                "folder called images: put the photos there, or put it in their folder and give that"
            )
        return path


def listed_photos(path: Path) -> list[Path]:
    if (file := CocoFile.read(path)) is None:
        raise DataError(f"{path} is not a COCO file: it needs `images`, and `annotations` with a `bbox`")
    return file.photos()


def _plain(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)
