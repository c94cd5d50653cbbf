"""TFLITE_METADATA that describes a model's first input."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb


class _Builder(flatbuffers.Builder):
    def table(self, *fields):
        self.StartObject(5)
        for add, slot, value in fields:
            add(slot, value, 0)
        return self.EndObject()

    def child(self, slot, offset):
        return self.PrependUOffsetTRelativeSlot, slot, offset

    def listed(self, slot, offset):
        self.StartVector(4, 1, 4)
        self.PrependUOffsetTRelative(offset)
        return self.child(slot, self.EndVector())

    def union(self, kind, value):
        return self.table((self.PrependUint8Slot, 0, kind), self.child(1, value))

    def describe(self, net, field):
        self.Finish(self.table(self.listed(3, self.table(self.listed(2, self.table(field))))), b"M001")
        net.model.metadata = [fb.MetadataT("TFLITE_METADATA", net.buffer(bytes(self.Output())))]
        return net


def with_normalization(net, mean, std):
    builder = _Builder()
    vectors = [
        builder.child(at, builder.CreateNumpyVector(np.float32(v))) for at, v in enumerate((mean, std))
    ]
    return builder.describe(net, builder.listed(4, builder.union(1, builder.table(*vectors))))


def with_rate(net, rate):
    builder = _Builder()
    audio = builder.table((builder.PrependUint32Slot, 0, rate), (builder.PrependUint32Slot, 1, 1))
    return builder.describe(net, builder.child(3, builder.union(4, audio)))
