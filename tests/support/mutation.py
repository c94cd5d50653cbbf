"""Small models of both formats that use every part of the schemas, and seeded damage to them."""

import io
import struct
import zipfile

import numpy as np
from ai_edge_litert import schema_py_generated as fb

from tests.support.circle import as_circle, normalized
from tests.support.net import Net
from tests.support.planning import quantize_fast
from tests.support.programs import branch, loop, variable
from tests.support.storage import sparse

_WORDS = (0, 1, 2, 3, 7, 127, 128, 255, 2**15, 2**16, 2**24, 2**30, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1)


def _classifier():
    net = Net()
    pooled = net.pool("MAX_POOL_2D", net.conv(net.input(-1, 4, 4, 1), 2, size=2))
    logits = net.dense(net.op("RESHAPE", net.concat(pooled, pooled), [-1, 16]), 2)
    return net.build(net.softmax(logits), signature="main")


def _program():
    net = Net()
    flag, x = net.input(1, dtype="bool"), net.input(1, 2)
    looped = branch(net, flag, x, lambda b, h: loop(b, h, lambda c, g: c.op("TANH", g), 2), lambda b, h: h)
    return net.build(looped, variable(net))


def _compressed():
    net = Net()
    dense = net.op("DENSIFY", sparse(net, np.eye(4), "float32"), shape=(4, 4))
    codes = net.const(np.eye(4), "int8", q=([1, 2, 3, 4], 0, 0))
    x = net.op("FULLY_CONNECTED", net.input(1, 4), dense, None, shape=(1, 4), keepNumDims=True)
    x = net.op("FULLY_CONNECTED", x, net.op("DEQUANTIZE", codes, dtype="float32"), None, keepNumDims=True)
    net.model.metadata = [fb.MetadataT("min_runtime_version", net.buffer(b"1.5.0"))]
    content = io.BytesIO(net.build(x))
    with zipfile.ZipFile(content, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("labels.txt"), "cat\ndog\n" * 8, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def intact_models():
    samples = np.random.default_rng(0).normal(size=(4, 4, 4, 1))
    quantized = quantize_fast(_classifier(), samples).to_bytes()
    plain = [_classifier(), _program(), _compressed(), quantized]
    return [
        *plain,
        as_circle(_classifier()),
        as_circle(_program()),
        normalized("INSTANCE_NORM", (1, 3, 3, 2)),
    ]


def mutated(content, rng):
    """Offsets, lengths, indices and sizes are aligned words, so most of the damage goes to those."""
    damaged = bytearray(content)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        at, other = (int(each) & ~3 for each in rng.integers(len(damaged) - 4, size=2))
        match rng.integers(8):
            case 0:
                damaged[at + rng.integers(4)] ^= 1 << rng.integers(8)
            case 1:
                damaged[at + rng.integers(4)] = rng.integers(256)
            case 2 | 3:
                struct.pack_into("<I", damaged, at, _WORDS[rng.integers(len(_WORDS))])
            case 4 | 5:
                nudged = struct.unpack_from("<I", damaged, at)[0] + int(rng.choice((-8, -4, -1, 1, 4, 8)))
                struct.pack_into("<I", damaged, at, nudged % 2**32)
            case 6:
                damaged[at : at + 16] = damaged[other : other + 16]
            case 7:
                del damaged[max(at, 16) : None if rng.integers(2) else at + rng.integers(1, 32)]
    return bytes(damaged)
