import io
import struct
import zipfile

import flatbuffers
import numpy as np
import pytest
import tflite
from ai_edge_litert import schema_py_generated as fb

import quantizer
from tests.support.judges import LiteRT, Parsed
from tests.support.net import Net, pack, unpack
from tests.support.planning import best_result
from tests.support.programs import norm_in_loop_in_branch, variable
from tests.support.storage import sparse
from tests.support.structure import structure


def simple():
    net = Net()
    net.returns(net.dense(net.conv(net.input(-1, 4, 4, 3), 5), 3), signature="main")
    return net


def with_bodies():
    net = Net()
    return net.build(norm_in_loop_in_branch(net), variable(net), signature="main")


def with_old_codes():
    net = simple()
    for code in net.model.operatorCodes:
        code.builtinCode = 0
    return net.build()


def with_foreign_operators():
    net = Net()
    (custom,) = net.call("CUSTOM:Mystery", [net.input(2)], net.inputs)
    net.graph.operators[0].customOptions = [1, 2, 3]
    net.graph.operators[0].intermediates = [net.tensor((1,), "int16", q=(0.5,)).index]
    return net.build(*net.call(250, [custom], [custom]))


def with_odd_tensors():
    net = simple()
    shared = net.buffer(bytes(range(16)))
    net.tensor((4,), "int32", buffer=shared)
    net.tensor((2, 8), "uint8", name=b"not \xff UTF-8", buffer=shared)
    net.tensor((3,), isVariable=True)
    net.tensor((), "variant", variantTensors=[fb.VariantSubTypeT([2], 0, True)])
    net.tensor((1,), "string", buffer=net.buffer(struct.pack("<3i", 1, 12, 14) + b"hi"))
    sparse(net, np.eye(8), "float32")
    blocks = fb.BlockwiseQuantizationT(net.const([[1.0]], "float16").index, -1, 32)
    net.const(np.zeros((1, 32), int), "int4")
    net.graph.tensors[-1].quantization = fb.QuantizationParametersT(detailsType=2, details=blocks)
    net.graph.tensors[0].quantization = fb.QuantizationParametersT(min=[-1.0], max=[1.0])
    return net.build()


def with_labels():
    net = simple()
    net.model.description = "about"
    net.model.metadata = [fb.MetadataT("notes", net.buffer(b"abc")), fb.MetadataT("empty", 0)]
    content = io.BytesIO(net.build())
    with zipfile.ZipFile(content, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    return content.getvalue()


def with_weights_behind_the_flatbuffer():
    model, start = simple().model, 4096
    data = model.buffers[1].data.tobytes()
    model.buffers[1] = fb.BufferT(offset=start, size=len(data))
    return pack(model).ljust(start, b"\0") + data


def with_weights_that_look_like_a_zip():
    net = simple()
    net.const(np.frombuffer(b"PK\x05\x06" + bytes(28), np.uint8))
    return net.build()


FILES = [
    with_bodies,
    with_old_codes,
    with_foreign_operators,
    with_odd_tensors,
    with_labels,
    with_weights_behind_the_flatbuffer,
    with_weights_that_look_like_a_zip,
]


@pytest.mark.parametrize("make", FILES)
def test_loading_and_saving_loses_nothing(make):
    content = make()
    saved = quantizer.load(content).to_bytes()
    assert structure(saved) == structure(content)
    assert quantizer.load(saved).to_bytes() == saved == quantizer.load(content).to_bytes()


@pytest.mark.parametrize("make", FILES)
def test_buffers_are_aligned_and_both_code_fields_are_set(make):
    saved = quantizer.load(make()).to_bytes()
    model, start = tflite.Model.GetRootAs(saved, 0), np.frombuffer(saved, np.uint8).ctypes.data
    buffers = [model.Buffers(index) for index in range(model.BuffersLength())]
    assert buffers[0].DataLength() == 0
    assert all(
        (buffer.DataAsNumpy().ctypes.data - start) % 16 == 0 for buffer in buffers if buffer.DataLength()
    )
    for code in unpack(saved).operatorCodes:
        assert code.deprecatedBuiltinCode == min(code.builtinCode, 127)


def test_the_archive_stays_readable_by_absolute_offsets():
    saved = best_result(with_labels(), np.ones((2, 4, 4, 3)), effort="fast").to_bytes()
    (directory,) = struct.unpack("<I", saved[-6:-2])
    assert saved[directory : directory + 4] == b"PK\x01\x02"
    assert structure(saved)[-1] == {"labels.txt": b"cat\ndog\n"}


class FutureOptions:
    def __init__(self, has_vector):
        self.has_vector = has_vector

    def Pack(self, builder):
        vector = builder.CreateNumpyVector(np.int32([1, 2])) if self.has_vector else 0
        builder.StartObject(3)
        builder.PrependInt64Slot(0, -5, 0)
        builder.PrependInt8Slot(1, 7, 0)
        builder.PrependUOffsetTRelativeSlot(2, vector, 0)
        return builder.EndObject()


def with_future_options(has_vector, type_code=200):
    model = unpack(with_foreign_operators())
    operator = model.subgraphs[0].operators[1]
    operator.builtinOptionsType, operator.builtinOptions = type_code, FutureOptions(has_vector)
    return pack(model)


def test_plain_options_from_a_newer_schema_are_kept():
    saved = quantizer.load(with_future_options(has_vector=False)).to_bytes()
    operator = tflite.Model.GetRootAs(saved, 0).Subgraphs(0).Operators(1)
    table, types = operator.BuiltinOptions(), flatbuffers.number_types
    values = table.GetSlot(4, 0, types.Int64Flags), table.GetSlot(6, 0, types.Int8Flags)
    assert (operator.BuiltinOptionsType(), values) == (200, (-5, 7))
    assert (table.Pos + table.Offset(4)) % 8 == 0


@pytest.mark.parametrize("arguments", [(True,), (False, fb.BuiltinOptions.SoftmaxOptions)])
def test_what_saving_would_lose_is_refused(arguments):
    with pytest.raises(quantizer.ModelError, match="upgrade"):
        quantizer.load(with_future_options(*arguments))


def test_quantizing_updates_the_metadata_that_it_outdates():
    net = simple()
    entries = {
        "min_runtime_version": b"1.5.0".ljust(16, b"\0"),
        "OfflineMemoryAllocation": bytes(12),
        "own": b"x",
    }
    net.model.metadata = [fb.MetadataT(name, net.buffer(content)) for name, content in entries.items()]
    content = best_result(net.build(), net.samples(), effort="fast").to_bytes()
    metadata = {name: data for name, (data, _) in structure(content)[2]}
    assert metadata == {b"min_runtime_version": b"2.0.0".ljust(16, b"\0"), b"own": b"x"}
    assert [operator.version for operator in Parsed(content).operators] == [1, 3, 5, 2]
    assert LiteRT(content).raw([np.ones((2, 4, 4, 3), np.float32)])[0].shape == (2, 4, 4, 3)


def test_a_model_takes_a_bytearray():
    content = simple().build()
    assert structure(quantizer.Model(bytearray(content)).to_bytes()) == structure(content)
