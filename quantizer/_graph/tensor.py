"""Tensors, and the bytes behind constant ones."""

from __future__ import annotations

import builtins
import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quantizer._errors import ModelError
from quantizer._graph import storage
from quantizer._graph.marks import Mark
from quantizer._graph.sparsity import Sparsity
from quantizer._numerics import Array, DType, QParams, Shape
from quantizer._numerics.dtypes import pack_bits, unpack_bits
from quantizer._text import shorten

if TYPE_CHECKING:
    from quantizer._graph.node import Node


class Buffer:
    """Immutable bytes. Tensors that hold the same Buffer object share it in the file."""

    def __init__(self, content: Array | builtins.bytes) -> None:
        self._bytes: Array = np.frombuffer(content, np.uint8)
        self._bytes.flags.writeable = False
        self.trained: QParams | None = None  # For float weights that training has already rounded to these.

    @property
    def bytes(self) -> Array:
        storage.mappings.note_read(self._bytes.size)
        return self._bytes

    @classmethod
    def of(cls, values: ArrayLike, dtype: DType) -> Buffer:
        array = np.asarray(values, dtype.numpy)
        return cls(storage.keep(pack_bits(array, dtype) if dtype.bits < 8 else array))


class Use(NamedTuple):
    node: Node
    position: int


@dataclass(frozen=True)
class ScaleTensors:
    """Blockwise and multi-axis parameters, which live in other tensors of the graph."""

    kind: str
    scales: Tensor
    zero_points: Tensor | None
    layout: dict[str, Any]


@dataclass(eq=False, repr=False)
class Tensor:
    name: str
    dtype: DType
    shape: Shape  # Holds 1 where `signature` holds -1.
    signature: Shape | None = None
    qparams: QParams | None = None
    buffer: Buffer | None = None
    sparsity: Sparsity | None = None
    scale_tensors: ScaleTensors | None = None
    is_variable: bool = False
    is_external: bool = False  # A constant whose bytes are in another file.
    extras: dict[str, Any] = field(default_factory=dict)  # Fields that only the file format reads.

    marks: set[Mark] = field(default_factory=set, init=False)
    producer: Node | None = field(default=None, init=False)
    uses: dict[Use, None] = field(default_factory=dict, init=False)  # An ordered set, kept by Graph.

    @classmethod
    def constant(cls, name: str, values: ArrayLike, dtype: DType, qparams: QParams | None = None) -> Tensor:
        return cls(name, dtype, np.shape(values), qparams=qparams, buffer=Buffer.of(values, dtype))

    def clone(self, **changes: Any) -> Tensor:
        """A tensor like this one that is not connected to any node."""
        return replace(self, **{"extras": dict(self.extras), **changes})

    @property
    def label(self) -> str:
        """For messages. A damaged file can give a tensor a name of any length."""
        return f"tensor '{shorten(self.name, 60)}'"

    @property
    def is_constant(self) -> bool:
        return self.buffer is not None and not self.is_variable

    @property
    def is_quantized(self) -> bool:
        return self.dtype.is_integer and (self.qparams is not None or self.scale_tensors is not None)

    @property
    def dimensions(self) -> Shape:
        """The shape, with -1 for each dimension that is only known at run time."""
        return self.signature or self.shape

    @property
    def consumers(self) -> list[Node]:
        return list(dict.fromkeys(use.node for use in self.uses))

    @property
    def params(self) -> QParams:
        """The parameters of a tensor that is known to have them."""
        if self.qparams is None:
            raise ModelError(f"{self.label} has no scale and zero point")
        return self.qparams

    @property
    def value(self) -> Array:
        """A constant's elements as stored, one array element each, with sparse ones filled in."""
        if self.buffer is None or not self.dtype.has_numpy:
            raise ModelError(f"{self.label} has no {self.dtype} values that can be read")
        raw, count = self.buffer.bytes, math.prod(self.shape)
        if self.dtype.bits < 8:
            stored = unpack_bits(raw, self.dtype, count)
        else:
            stored = np.frombuffer(raw, self.dtype.numpy, raw.size // self.dtype.numpy.itemsize)
        if self.sparsity is None:
            return stored[:count].reshape(self.shape)
        return self.sparsity.densify(stored, self.shape)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.dtype}{list(self.dimensions)}>"
