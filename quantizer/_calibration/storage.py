"""The file of statistics: a ZIP of a JSON header and NumPy arrays. schema/README.md gives its layout."""

import io
import json
import math
import zipfile
import zlib
from array import array
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from quantizer._calibration.fingerprint import Fingerprint
from quantizer._calibration.observers import Histogram, Observer
from quantizer._calibration.summary import Form, KeptSample, Summary
from quantizer._data.sequences import Moment
from quantizer._errors import DataError
from quantizer._graph.state import StatePair
from quantizer._numerics import Array, Range
from quantizer._text import printable, size_text

_HEADER, _FORMAT, _VERSION = "header.json", "tflite-quantizer statistics", 1
_MOST_BYTES = 4 * 10**9  # Unpacked.
_COLUMNS = 11


class _FormHeader(BaseModel):
    fingerprint: Fingerprint
    names: list[str]


class _SampleHeader(BaseModel):
    label: str
    entry: NonNegativeInt
    inputs: NonNegativeInt
    is_batch: bool
    size: PositiveInt
    moment: Moment | None = None


class _Header(BaseModel):
    format: str
    version: Literal[1]
    model: Fingerprint
    seen: PositiveInt
    keep: NonNegativeInt
    ignored_files: NonNegativeInt
    normalization: list[str]
    warnings: list[str]
    forms: list[_FormHeader]
    samples: list[_SampleHeader]
    states: list[tuple[str | None, tuple[StatePair, ...]]] = []


def summary_bytes(summary: Summary) -> bytes:
    """The same summary always gives the same bytes."""
    header = _Header(
        format=_FORMAT,
        version=1,
        model=summary.model,
        seen=summary.seen,
        keep=summary.keep,
        ignored_files=summary.ignored_files,
        normalization=list(map(printable, summary.normalization)),
        warnings=list(map(printable, summary.warnings)),
        forms=[_FormHeader(fingerprint=key, names=form.names) for key, form in summary.forms.items()],
        samples=[
            _SampleHeader(
                label=printable(s.label),
                entry=s.entry,
                inputs=len(s.arrays),
                is_batch=s.is_batch,
                size=s.size,
                moment=s.moment,
            )
            for s in summary.samples
        ],
        states=list(summary.states.items()),
    )
    arrays: dict[str, Array] = {}
    for at, form in enumerate(summary.forms.values()):
        arrays |= {f"forms/{at}/{name}": values for name, values in _arrays_of(form.observers).items()}
    for at, sample in enumerate(summary.samples):
        arrays |= {f"samples/{at}/{position}": values for position, values in enumerate(sample.arrays)}
    if (size := sum(values.nbytes for values in arrays.values())) > 0.99 * _MOST_BYTES:
        raise DataError(f"statistics of {size_text(size)} are too large to save: use fewer samples")

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(
            zipfile.ZipInfo(_HEADER), header.model_dump_json(exclude_defaults=True), zipfile.ZIP_DEFLATED
        )
        for name, values in arrays.items():
            np.save(member := io.BytesIO(), values, allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED, 1)
    return file.getvalue()


def _arrays_of(observers: list[Observer]) -> dict[str, Array]:
    histograms = [observer.histogram or Histogram() for observer in observers]
    nothing = np.zeros(0, np.int64)
    return {
        "figures": np.array(list(map(_figures, observers)), np.float64).reshape(-1, _COLUMNS),
        "bins": np.concatenate([nothing, *(each.bins for each in histograms)]).astype(np.uint16),
        "counts": np.concatenate([nothing, *(each.counts for each in histograms)]),
        "spans": np.frombuffer(b"".join(observer.spans or b"" for observer in observers), np.float32),
    }


def _figures(observer: Observer) -> list[float]:
    """The lengths of its parts of the other arrays, two flags, a magnitude, and three ranges or NaN."""
    lengths = len(observer.histogram.bins) if observer.histogram else 0, len(observer.spans or ())
    spans = observer.extremes, observer.with_fills, observer.ordinary
    ends = (end for span in spans for end in span or (math.nan, math.nan))
    return [*lengths, observer.is_reached, observer.saw_nan, observer.least_huge, *ends]


def read_summary(path: Path) -> Summary:
    try:
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                raise _foreign(path)
            with zipfile.ZipFile(file) as archive:
                return _read(archive, path)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    # What the ZIP, JSON and NumPy readers raise, and our own checks.
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:100] or type(error).__name__
        raise DataError(f"{path} is damaged ({cause}): run `quantize calibrate` again") from error


def _foreign(path: Path) -> DataError:
    return DataError(
        f"{path} is not a file of statistics. `quantize calibrate` writes one; samples go to --calib"
    )


def _read(archive: zipfile.ZipFile, path: Path) -> Summary:
    if _HEADER not in archive.namelist():
        raise _foreign(path)
    _require(sum(member.file_size for member in archive.infolist()) <= _MOST_BYTES, "it is too large")
    fields = json.loads(archive.read(_HEADER))
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise _foreign(path)
    if (version := fields.get("version")) != _VERSION:
        raise DataError(
            f"{path} has version {version}, and this release reads version {_VERSION}: upgrade it"
        )
    header = _Header.model_validate(fields)

    def load(name: str) -> Array:
        try:
            return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
        except MemoryError as error:
            raise ValueError(f"{name} does not fit in memory") from error

    forms = {}
    for at, form in enumerate(header.forms):
        observers = _observers(
            *(load(f"forms/{at}/{name}") for name in ("figures", "bins", "counts", "spans"))
        )
        _require(len(observers) == len(form.names), "it lacks some tensors")
        forms[form.fingerprint] = Form(form.names, observers)
    samples = [
        KeptSample(
            s.label,
            s.entry,
            [load(f"samples/{at}/{n}") for n in range(s.inputs)],
            s.is_batch,
            s.size,
            s.moment,
        )
        for at, s in enumerate(header.samples)
    ]
    counts = header.keep, header.seen, header.ignored_files
    return Summary(
        header.model, forms, samples, *counts, header.normalization, header.warnings, dict(header.states)
    )


def _observers(figures: Array, bins: Array, counts: Array, spans: Array) -> list[Observer]:
    types = [each.dtype.name for each in (figures, bins, counts, spans)]
    _require(types == ["float64", "uint16", "int64", "float32"], "an array has the wrong type")
    _require(figures.shape[1:] == (_COLUMNS,) and bool((figures[:, :2] >= 0).all()), "a table is malformed")
    in_bins, in_spans = (np.concatenate([[0], np.cumsum(lengths)]) for lengths in figures[:, :2].T)
    _require(bins.shape == counts.shape == (in_bins[-1],) and spans.shape == (in_spans[-1],), "sizes differ")
    _require(bool((counts > 0).all() and np.isfinite(spans).all()), "a value is impossible")
    observers = []
    for at, (_, _, is_reached, saw_nan, least_huge, *ends) in enumerate(figures.tolist()):
        part = slice(int(in_bins[at]), int(in_bins[at + 1]))
        own_spans = array("f", spans[int(in_spans[at]) : int(in_spans[at + 1])].tolist())
        extremes, with_fills, ordinary = (
            None if math.isnan(low) else Range(low, high)
            for low, high in zip(ends[::2], ends[1::2], strict=True)
        )
        is_possible = extremes is None or (own_spans and -math.inf < extremes.low <= extremes.high < math.inf)
        _require(bool(is_possible) and len(own_spans) % 2 == 0, "a range is impossible")
        histogram, flags = (
            Histogram(bins[part].astype(np.int64), counts[part]),
            (bool(is_reached), bool(saw_nan)),
        )
        observers.append(Observer(histogram, own_spans, *flags, extremes, with_fills, ordinary, least_huge))
        observers[-1].rank(own_spans[::2], own_spans[1::2])
    return observers


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
