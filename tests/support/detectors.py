"""Tiny detectors with the heads of the usual exports. They find the coloured squares of `scenes`."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tests.support.net import VALID, Net

SIDE, STRIDES, CLASSES = 64, (8, 16), 3
BIASES = {8: -8.6, 16: -4.8}  # Small squares are bright and large ones dim, so each scale finds its own.


def scenes(count, seed=0, side=SIDE):
    """Images from 0 to 1 with a few squares, each filling a cell. A square's class is its colour channel."""
    rng, images, truths = np.random.default_rng(seed), [], []
    for _ in range(count):
        image, boxes = rng.uniform(0, 0.1, (side, side, 3)), []
        for place in rng.choice((side // 16) ** 2, 3, replace=False):
            (y, x), size, kind = (
                np.multiply(divmod(place, side // 16), 16),
                rng.choice(STRIDES),
                rng.integers(3),
            )
            image[y : y + size, x : x + size, kind] = (
                rng.uniform(0.85, 1) if size == 8 else rng.uniform(0.5, 0.6)
            )
            boxes.append((kind, x, y, x + size, y + size))
        images.append(image)
        truths.append(np.array(boxes))
    return np.float32(images), truths


def invoker(content):
    """From one image to the outputs, in LiteRT."""
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()

    def run(image):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image[None])
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]

    return run


class _Builder:
    def __init__(self, batch=1):
        self.net, self.batch = Net(), batch
        self.image = self.net.input(batch, SIDE, SIDE, 3)

    def layer(self, stride, weights, bias):
        """On the mean colour of each cell."""
        net = self.net
        pooled = net.pool("AVERAGE_POOL_2D", self.image, stride, stride)
        kernel = np.reshape(weights, (-1, 1, 1, 3)) + net.rng.normal(0, 0.01, (len(bias), 1, 1, 3))
        return net.op("CONV_2D", pooled, kernel, np.float32(bias), padding=VALID, strideW=1, strideH=1)

    def constant(self, stride, values):
        return self.layer(stride, np.zeros((len(values), 3)), values)

    def classes(self, stride):
        return self.layer(stride, 12 * np.eye(3), [BIASES[stride]] * 3)

    def objectness(self, stride):
        return self.layer(stride, np.full((1, 3), 12.0), [-5])

    def rows(self, maps, width):
        return self.net.concat(*(self.net.op("RESHAPE", m, [self.batch, -1, width]) for m in maps), axis=1)

    def part(self, x, start, stop):
        return self.net.op("SLICE", x, [0, 0, start], [-1, -1, stop - start])

    def decoded(self, offsets, unit, repeats=1):
        cells = np.repeat(_cells(), repeats, 0)
        scaled = self.net.op("MUL", offsets, np.tile(cells[:, 2:], 4) / unit)
        return self.net.op("ADD", scaled, np.c_[cells[:, :2] * cells[:, 2:], 0 * cells[:, :2]] / unit)

    def sigmoid(self, x):
        return self.net.op("LOGISTIC", x)


def _cells():
    return np.float32([(x, y, s) for s in STRIDES for y in range(SIDE // s) for x in range(SIDE // s)])


def yolov8(unit=SIDE, more=None, batch=1, is_disguised=False):
    """[1, 4 + classes, anchors]. `more` is "keypoints" or "masks"."""
    b = _Builder(batch)
    raw = b.rows([b.net.concat(b.constant(s, [0.5, 0.5, 1, 1]), b.classes(s)) for s in STRIDES], 7)
    parts = [b.decoded(b.part(raw, 0, 4), unit), b.sigmoid(b.part(raw, 4, 7))]
    if more == "keypoints":
        for place in (0.25, 0.75):
            point = b.decoded(b.rows([b.constant(s, [place, place, 0, 0]) for s in STRIDES], 4), unit)
            parts += [b.part(point, 0, 2), b.sigmoid(b.rows([b.constant(s, [3]) for s in STRIDES], 1))]
    elif more == "masks":
        parts.append(b.rows([b.constant(s, np.linspace(-1, 1, 32)) for s in STRIDES], 32))
    output = b.net.op("TRANSPOSE", b.net.concat(*parts), [0, 2, 1])
    output = b.net.op("ABS", output) if is_disguised else output
    return b.net.build(output, *[b.net.conv(b.image, 32)] * (more == "masks"))


def yolov8_with_dfl(unit=1):
    """Each side's distance from the middle of the cell is the mean of a distribution over 16 bins."""
    b = _Builder()
    net, cells = b.net, _cells()
    bins = b.rows([b.constant(s, np.tile([5, 5, *[-5] * 14], 4)) for s in STRIDES], 64)
    shares = net.softmax(net.op("RESHAPE", bins, [1, -1, 4, 16]))
    means = net.op(
        "CONV_2D", shares, np.arange(16.0).reshape(1, 1, 1, 16), [0.0], padding=VALID, strideW=1, strideH=1
    )
    sides = net.op("RESHAPE", means, [1, -1, 4])
    start, end = (
        net.op(op, cells[:, :2] + 0.5, b.part(sides, at, at + 2)) for op, at in (("SUB", 0), ("ADD", 2))
    )
    boxes = net.concat(net.op("MUL", net.op("ADD", start, end), 0.5), net.op("SUB", end, start))
    scores = b.sigmoid(b.rows([b.classes(s) for s in STRIDES], CLASSES))
    return net.build(
        net.op("TRANSPOSE", net.concat(net.op("MUL", boxes, cells[:, 2:] / unit), scores), [0, 2, 1])
    )


def yolov5(unit=SIDE):
    """[1, 3 * cells, 5 + classes], from one layer for each scale. Only a cell's first anchor ever fires."""
    b = _Builder()
    weights = np.r_[np.zeros((4, 3)), np.full((1, 3), 12.0), 12 * np.eye(3)]
    maps = [
        b.layer(
            s,
            np.tile(weights, (3, 1)),
            [v for o in (-5, -30, -30) for v in (-1.1, -1.1, 0, 0, o, *[BIASES[s]] * 3)],
        )
        for s in STRIDES
    ]
    raw = b.sigmoid(b.rows(maps, 8))
    boxes = b.decoded(b.net.op("MUL", b.part(raw, 0, 4), 2.0), unit, repeats=3)
    return b.net.build(b.net.concat(boxes, b.part(raw, 4, 8)))


def yolox(is_decoded=False):
    b = _Builder()
    box = [0.5, 0.5, is_decoded, is_decoded]
    maps = [
        b.net.concat(b.constant(s, box), b.sigmoid(b.objectness(s)), b.sigmoid(b.classes(s))) for s in STRIDES
    ]
    raw = b.rows(maps, 8)
    return b.net.build(
        b.net.concat(b.decoded(b.part(raw, 0, 4), 1), b.part(raw, 4, 8)) if is_decoded else raw
    )


def yolo_nas():
    """Corners in pixels, and scores in an output of their own."""
    b, cells = _Builder(), _cells()
    offsets = b.rows([b.constant(s, [0, 0, 1, 1]) for s in STRIDES], 4)
    corners = b.net.op("MUL", b.net.op("ADD", offsets, np.tile(cells[:, :2], 2)), cells[:, 2:])
    return b.net.build(b.sigmoid(b.rows([b.classes(s) for s in STRIDES], CLASSES)), corners)


def yolov10():
    """[1, 20, 6]: corners, score and class of the best anchors."""
    b = _Builder()
    net, cells = b.net, _cells()
    offsets = b.rows([b.constant(s, [0, 0, 1, 1]) for s in STRIDES], 4)
    corners = net.op("MUL", net.op("ADD", offsets, np.tile(cells[:, :2], 2)), cells[:, 2:] / SIDE)
    scores = b.sigmoid(b.rows([b.classes(s) for s in STRIDES], CLASSES))
    best, at = net.op("TOPK_V2", net.op("RESHAPE", scores, [-1]), 20, dtype=["float32", "int32"])
    kinds = net.op("CAST", net.op("FLOOR_MOD", at, CLASSES), dtype="float32")
    chosen = net.op("GATHER", corners, net.op("FLOOR_DIV", at, CLASSES), axis=1)
    return net.build(net.concat(chosen, *(net.op("RESHAPE", each, [1, 20, 1]) for each in (best, kinds))))


def raw_ssd():
    """Boxes and logits apart, with two anchors in each cell, which the file does not hold."""
    b = _Builder()
    boxes = b.rows([b.constant(s, [0, 0, -6.93, -6.93] * 2) for s in STRIDES], 4)
    logits = [b.layer(s, np.tile(12 * np.eye(3), (2, 1)), [BIASES[s]] * 3 + [-30] * 3) for s in STRIDES]
    return b.net.build(boxes, b.rows(logits, CLASSES))
