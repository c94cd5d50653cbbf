"""The mAP that `quantize compare` gives for YOLOX, beside that of pycocotools on boxes decoded apart.

python -m benchmarks.box_figures ../shared yolox_nano.int8.tflite
"""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path

from tests.support.coco import yolox_figures


def main(shared: Path, quantized: Path) -> None:
    models, data = (shared / "tasks/models/yolox_nano.tflite", quantized), shared / "tasks/coco/eval"
    flags = ["--resize", "letterbox", "--bgr", "--std", "1", "--json", "--no-layers", "--device", "litert"]
    command = [sys.executable, "-m", "quantizer", "compare", *models, "--data", data, *flags]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print("| Model | `map50` | pycocotools | `map` | pycocotools |\n|---|---|---|---|---|")
    for model, ours in zip(models, (result["float_model"], *result["models"]), strict=True):
        with contextlib.redirect_stdout(io.StringIO()):
            map50, mean = yolox_figures(model.read_bytes(), sorted((data / "images").iterdir()))
        print(f"| {model.name} | {ours['map50']:.2f} | {map50:.2f} | {ours['map']:.2f} | {mean:.2f} |")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
