"""The C and C++ files beside a compiled model."""

import math
import re
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from quantizer._errors import ModelError, OptionError
from quantizer._graph import Tensor
from quantizer._numerics import Array, Shape

_C_TYPES = {"float32": "float", "bool": "uint8_t"} | {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_LONGEST_NAME = 200  # Of a tensor, in bytes. C99 promises strings of 4,095.
# A header of such a name would hide that of the C library. glibc's own headers include features.h.
_TAKEN_NAMES = re.compile(
    "assert|complex|ctype|errno|features|fenv|float|inttypes|iso646|limits|locale|math|setjmp|signal|stdalign"
    "|stdarg|stdatomic|stdbool|stddef|stdint|stdio|stdlib|stdnoreturn|strings?|tgmath|threads|time|uchar"
    "|wchar|wctype"
)
_BYTES_IN_A_LINE = 24


@dataclass(frozen=True, eq=False)
class Port:
    """An input or an output, as the header describes it."""

    name: str
    c_type: str
    shape: Shape
    bytes: int
    scale: float | None
    zero_point: int

    @classmethod
    def of(cls, name: str, tensor: Tensor, shape: Shape) -> "Port":
        if str(tensor.dtype) not in _C_TYPES:
            raise ModelError(f"cannot compile: C has no type for the {tensor.dtype} {tensor.label}")
        params = tensor.qparams if tensor.is_quantized and not tensor.params.is_per_axis else None
        if params and not math.isfinite(params.scale):
            raise ModelError(f"cannot compile: {tensor.label} has invalid parameters ({params})")
        size = math.prod(shape) * tensor.dtype.numpy.itemsize
        encoding = (params.scale, params.zero_point) if params else (None, 0)
        return cls(name, _C_TYPES[str(tensor.dtype)], shape, size, *encoding)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise OptionError(
            f"name must be up to 64 letters, digits and underscores, a letter first, not {name!r}"
        )
    if _TAKEN_NAMES.fullmatch(name.lower()):
        raise OptionError(f"name cannot be {name!r}, which is a header of the C library")


def render(template: str, name: str, **values: Any) -> dict[str, bytes]:
    """The file's name, with its content."""
    content = _template(template).render(name=name, NAME=name.upper(), **values)
    return {name + template.removeprefix("model"): content.encode()}


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"c_string": _c_string, "c_float": _c_float, "c_bytes": _c_bytes}
    return environment.from_string(
        resources.files(__package__).joinpath("templates", name).read_text("utf-8")
    )


def _c_string(text: str) -> str:
    """A question mark is escaped too, since two of them start a trigraph."""
    content = text.encode(errors="backslashreplace")[:_LONGEST_NAME]
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in content)
    return f'"{"".join(plain)}"'


def _c_float(number: float) -> str:
    return f"{np.format_float_scientific(np.float32(number), trim='0')}f"


def _c_bytes(content: Array | bytes) -> str:
    numbers = list(map(str, content if isinstance(content, bytes) else content.tobytes())) or ["0"]
    lines = (numbers[at : at + _BYTES_IN_A_LINE] for at in range(0, len(numbers), _BYTES_IN_A_LINE))
    return "{\n" + "".join(f"  {', '.join(line)},\n" for line in lines) + "}"
