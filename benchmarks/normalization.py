"""Quantizes image models from images alone, and again with their true normalization: SQNR in LiteRT, in dB.

python benchmarks/normalization.py ../shared [--effort fast] [--also MODEL:IMAGES:CONVENTION] [NAME ...]

Metadata is removed first. Both files are scored on other images, normalized as the model was trained.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import quantizer

# The mean, the deviation, and whether the channels are in BGR order.
CONVENTIONS = {
    "0..1": (0, 255, False),
    "-1..1": (127.5, 127.5, False),
    "0..255": (0, 1, False),
    "0..255,BGR": (0, 1, True),
    "torchvision": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375], False),
    "Caffe": ([123.68, 116.779, 103.939], 1, True),
    "MNIST": (33.3285, 78.5655, False),
}
CIFAR, IMAGENET, COCO = (
    "corpus/data/cifar10/calib/calib.npz",
    "corpus/data/imagenet/calib",
    "tasks/coco/calib",
)
MODELS = [
    ("corpus/models/resnet8.tflite", CIFAR, "0..255"),
    ("corpus/models/vww_mobilenet_v1.tflite", IMAGENET, "0..1"),
    ("corpus/models/mobilenet_v3_small_cifar10.tflite", CIFAR, "0..1"),
    ("corpus/models/efficientnet_lite0.tflite", IMAGENET, "-1..1"),
    ("corpus/models/dinov2_small_cifar10.tflite", CIFAR, "torchvision"),
    ("tasks/models/yolox_nano.tflite", COCO, "0..255,BGR"),
    ("tasks/models/ssd_mobilenet_v2.tflite", COCO, "-1..1"),
    ("tasks/models/mnist_lstm.tflite", "tasks/digits", "0..1"),
    ("keras/rescaling/model.tflite", "keras/rescaling/png", "0..255"),
    ("corpus/models/mobilenet_v1_025.tflite", IMAGENET, "-1..1"),
    ("corpus/models/mobilenet_v3_small_embedder.tflite", IMAGENET, "0..1"),
    ("corpus/models/face_detection_short_range.tflite", IMAGENET, "-1..1"),
    ("corpus/models/selfie_segmentation.tflite", IMAGENET, "0..1"),
    ("corpus/models/hand_landmark_lite.tflite", IMAGENET, "0..1"),
]
CALIBRATED, SCORED = 40, 24


def images_in(source: Path) -> list[Image.Image]:
    if source.suffix == ".npz":
        return [Image.fromarray(each) for each in np.load(source)["x"][: CALIBRATED + SCORED]]
    return [Image.open(path) for path in sorted(source.iterdir())[: CALIBRATED + SCORED]]


def prepared(image: Image.Image, shape: list[int], convention: str) -> np.ndarray:
    mean, std, bgr = CONVENTIONS[convention]
    is_planar = len(shape) == 4 and shape[1] == 3
    height, width, channels = (*shape[2:], 3) if is_planar else (*shape[1:], 1)[:3]
    resized = image.convert("RGB" if channels == 3 else "L").resize(
        (width, height), Image.Resampling.BILINEAR
    )
    values = ((np.atleast_3d(resized) - np.array(mean)) / std)[..., :: -1 if bgr else 1]
    return np.float32(np.moveaxis(values, -1, 0) if is_planar else values).reshape(shape)


def outputs(content: bytes, images: list[Image.Image], convention: str) -> np.ndarray:
    """Of the first output. A detector's post-process sorts its boxes, so there it is the scores."""
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    (source,), targets = interpreter.get_input_details(), interpreter.get_output_details()
    target = targets[2 if b"TFLite_Detection_PostProcess" in content else 0]
    rows = []
    for image in images:
        values = prepared(image, source["shape"].tolist(), convention)
        scale, zero_point = source["quantization"]
        values = np.clip(np.round(values / scale) + zero_point, -128, 127) if scale else values
        interpreter.reset_all_variables()
        interpreter.set_tensor(source["index"], values.astype(source["dtype"]))
        interpreter.invoke()
        scale, zero_point = target["quantization"]
        rows.append((np.float64(interpreter.get_tensor(target["index"])) - zero_point) * (scale or 1))
    return np.array(rows)


def table_row(model: Path, source: Path, convention: str, effort: str) -> list[str]:
    content = model.read_bytes().replace(b"TFLITE_METADATA", b"HIDDEN_METADATA")
    images = images_in(source)
    scored = images[CALIBRATED:] or images
    expected = outputs(content, scored, convention)

    def sqnr(result: quantizer.Result) -> str:
        noise = outputs(result.to_bytes(), scored, convention) - expected
        return f"{10 * np.log10(np.square(expected).sum() / np.square(noise).sum()):.1f}"

    def quantized(**options: object) -> quantizer.Result:
        try:
            return quantizer.quantize(content, folder, effort=effort, **options)
        except quantizer.AccuracyError as error:
            return error.result

    with tempfile.TemporaryDirectory() as folder:
        for at, image in enumerate(images[:CALIBRATED]):
            image.convert("RGB").save(Path(folder) / f"{at}.png", compress_level=0)
        told = sqnr(quantized(**dict(zip(("mean", "std", "bgr"), CONVENTIONS[convention], strict=True))))
        try:
            alone = quantized()
        except quantizer.DataError:
            return [convention, "refused", told, ""]
    chosen = [
        part.partition(":")[0].partition(")")[0] for part in alone.report.normalization[0].split("(")[1:]
    ]
    return [convention, " and ".join(chosen), told, sqnr(alone)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--also", action="append", default=[], help=f"conventions: {' '.join(CONVENTIONS)}")
    arguments = parser.parse_intermixed_args()
    models = [(arguments.shared / model, arguments.shared / images, truth) for model, images, truth in MODELS]
    for model, images, truth in (each.split(":") for each in arguments.also):
        models.append((Path(model), Path(images), truth))

    print("| Model | Trained for | Calibrated for | Told | From images alone |\n|---|---|---|--:|--:|")
    for model, images, truth in models:
        name = model.parent.name if model.stem == "model" else model.stem
        if name in (arguments.names or [name]):
            print(f"| {name} | {' | '.join(table_row(model, images, truth, arguments.effort))} |", flush=True)


if __name__ == "__main__":
    main()
