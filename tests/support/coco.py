"""mAP by pycocotools, and YOLOX's boxes without our code."""

import json

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import iou as overlaps

from tests.support.detectors import invoker


def coco_figures(document, results):
    truth = COCO()
    truth.dataset = json.loads(json.dumps(document)) | {"info": {}}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[1], 100 * evaluation.stats[0]


def entry(image, category, corners, **more):
    left, top, right, bottom = map(float, corners)
    box = [left, top, right - left, bottom - top]
    return {"image_id": image, "category_id": int(category), "bbox": box, "area": box[2] * box[3], **more}


def document_of(sizes, objects, categories):
    return {
        "images": [
            {"id": at, "file_name": f"{at:03}.png", "width": width, "height": height}
            for at, (width, height) in enumerate(sizes)
        ],
        "annotations": [{"iscrowd": 0, "id": at} | each for at, each in enumerate(objects, 1)],
        "categories": [{"id": each, "name": f"kind {each}"} for each in categories],
    }


def yolox_figures(content, photos):
    run, sizes, objects, results = invoker(content), [], [], []
    grid = np.array([(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)])
    for at, photo in enumerate(photos):
        image, canvas = Image.open(photo).convert("RGB"), Image.new("RGB", (416, 416))
        size = np.array(image.size)
        inner = np.round(size * 416 / size.max()).astype(int)
        canvas.paste(image.resize(tuple(inner), Image.Resampling.BILINEAR), tuple((416 - inner) // 2))
        rows = run(np.float32(canvas)[..., ::-1].transpose(2, 0, 1))[0][0]
        centres = ((rows[:, :2] + grid[:, :2]) * grid[:, 2:] - (416 - inner) // 2) * size / inner
        extents, scores = np.exp(rows[:, 2:4]) * grid[:, 2:] * size / inner, rows[:, 4:5] * rows[:, 5:]
        boxes, kept = np.c_[centres - extents / 2, extents], []
        classes = scores.argmax(1).tolist()
        for each in np.argsort(-scores.max(1), kind="stable")[: min((scores.max(1) > 0.01).sum(), 1000)]:
            rivals = [other for other in kept if classes[other] == classes[each]]
            if not rivals or overlaps(boxes[[each]], boxes[rivals], [0] * len(rivals)).max() < 0.6:
                kept.append(each)
        results += [
            {
                "image_id": at,
                "category_id": classes[k],
                "bbox": list(boxes[k]),
                "score": scores[k].max(),
            }
            for k in kept[:100]
        ]
        words = (photo.parents[1] / "labels" / f"{photo.stem}.txt").read_text().split()
        for kind, *box in np.array(words, float).reshape(-1, 5):
            centre, extent = np.reshape(box, (2, 2)) * size
            objects.append(entry(at, kind, [*(centre - extent / 2), *(centre + extent / 2)]))
        sizes.append(image.size)
    return coco_figures(document_of(sizes, objects, range(80)), results)
