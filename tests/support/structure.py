"""A file's content as plain values, without the indices that a writer is free to choose."""

import io
import zipfile

import numpy as np

from tests.support.net import unpack


def _plain(value):
    if isinstance(value, np.ndarray | list):
        return [_plain(item) for item in (value.tolist() if isinstance(value, np.ndarray) else value)] or None
    if hasattr(value, "__dict__"):
        return {key: _plain(item) for key, item in vars(value).items()}
    return None if value == b"" else value


def structure(content):
    model = unpack(content)
    sharing = {}

    def buffer(index):
        table = model.buffers[index]
        data = b"" if table.data is None else table.data.tobytes()
        data = content[table.offset : table.offset + table.size] if table.offset > 1 else data
        return data and (data, sharing.setdefault(index, len(sharing)))

    def operator(table):
        code = model.operatorCodes[table.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        return _plain(table) | {"opcodeIndex": (number, code.customCode or None, code.version)}

    graphs = [
        _plain(graph)
        | {
            "tensors": [_plain(tensor) | {"buffer": buffer(tensor.buffer)} for tensor in graph.tensors or ()],
            "operators": [operator(table) for table in graph.operators or ()],
        }
        for graph in model.subgraphs
    ]
    files = {}
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
    metadata = [(entry.name, buffer(entry.buffer)) for entry in model.metadata or ()]
    return graphs, _plain(model.signatureDefs), metadata, model.description, files
