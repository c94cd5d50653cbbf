"""Runs a classifier and a face detector through MediaPipe's Python Tasks, in float and quantized.

pip install mediapipe
python benchmarks/mediapipe_tasks.py ../shared
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import mediapipe
import numpy as np
from mediapipe.tasks.python import BaseOptions, vision
from PIL import Image

import quantizer

PHOTOS = 200
SURE = 0.6  # Nearer to the detector's threshold of 0.5, any rounding adds or drops a face.


def photos_in(folder: Path) -> list[Any]:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    pixels = (np.array(Image.open(path).convert("RGB")) for path in files[:PHOTOS])
    return [mediapipe.Image(mediapipe.ImageFormat.SRGB, each) for each in pixels]


def classes(model: Path, photos: list[Any]) -> list[int]:
    options = vision.ImageClassifierOptions(BaseOptions(str(model)), max_results=1)
    with vision.ImageClassifier.create_from_options(options) as task:
        return [task.classify(photo).classifications[0].categories[0].index for photo in photos]


def faces(model: Path, photos: list[Any]) -> list[list[Any]]:
    with vision.FaceDetector.create_from_options(vision.FaceDetectorOptions(BaseOptions(str(model)))) as task:
        return [task.detect(photo).detections for photo in photos]


def overlap(one: Any, other: Any) -> float:
    a, b = one.bounding_box, other.bounding_box
    width = min(a.origin_x + a.width, b.origin_x + b.width) - max(a.origin_x, b.origin_x)
    height = min(a.origin_y + a.height, b.origin_y + b.height) - max(a.origin_y, b.origin_y)
    shared = max(width, 0) * max(height, 0)
    return shared / (a.width * a.height + b.width * b.height - shared)


def found_again(wanted: list[list[Any]], got: list[list[Any]]) -> str:
    matches = [
        any(overlap(face, other) >= 0.5 for other in theirs)
        for ours, theirs in zip(wanted, got, strict=True)
        for face in ours
        if face.categories[0].score >= SURE
    ]
    return f"{sum(matches)} of {len(matches)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    shared = parser.parse_args().shared
    imagenet, coco = shared / "corpus/data/imagenet", shared / "tasks/coco"
    classifier = shared / "corpus/models/mobilenet_v1_025.tflite"
    detector = shared / "corpus/models/face_detection_short_range.tflite"
    objects, scenes = photos_in(imagenet / "eval"), photos_in(coco / "eval")
    float_classes, float_faces = classes(classifier, objects), faces(detector, scenes)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "quantized.tflite")
        for input_type in ("float32", "uint8"):
            quantizer.quantize(classifier, imagenet / "calib", input_type=input_type).save(file)
            same = np.mean(np.equal(float_classes, classes(file, objects)))
            print(f"{input_type} input: the same class on {same:.1%} of {len(objects)} photos")
            quantizer.quantize(detector, coco / "calib", input_type=input_type).save(file)
            got = faces(file, scenes)
            kept, real = found_again(float_faces, got), found_again(got, float_faces)
            print(f"{input_type} input: {kept} sure faces found again, and {real} of its own confirmed")


if __name__ == "__main__":
    main()
