"""One pass over a source of data, as samples that are ready to run."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np

from quantizer._data.fitting import fits, fitted_shape
from quantizer._data.normalization import Normalizer, colour_axis
from quantizer._data.options import DataOptions, script_files
from quantizer._data.photos import Photo
from quantizer._data.rows import BatchTest, Cutter, Row
from quantizer._data.sequences import Moment
from quantizer._data.sources import Record, naming, open_source
from quantizer._data.survey import (
    LEAST_SCANNED,
    SURVEYED,
    can_be_reread,
    detached,
    surveyed_files,
    surveyed_rows,
)
from quantizer._data.suspicion import Mentions, Suspicions
from quantizer._errors import DataError, OptionError
from quantizer._graph import EntryPoint, Model, Port, entry_points
from quantizer._graph.state import StatePairs
from quantizer._notices import Notice
from quantizer._numerics import Array
from quantizer._text import counted


@dataclass(frozen=True)
class Sample:
    label: str  # Where it came from, for messages.
    entry: EntryPoint
    arrays: list[Array]  # One for each input.
    is_batch: bool = False  # Of a fixed size above 1, filled with `count` samples and then repeats of them.
    count: int = 1
    truths: tuple[Any, ...] = ()  # The label of each of them, if the data has labels.
    pixels: Array | None = None  # Before normalization and with the channels last, if it is an image.
    moment: Moment | None = None  # If its caller hands the model's state on.
    photos: tuple[Photo, ...] = ()  # The file of each of them, if they are image files.
    shared: frozenset[int] = (
        frozenset()
    )  # The positions of arrays that many samples have, such as a KV cache.

    @property
    def own_arrays(self) -> list[Array]:
        """Those that tell it from other samples, and that it takes memory for."""
        return [array for at, array in enumerate(self.arrays) if at not in self.shared]

    @property
    def output_bytes(self) -> int:
        """In float32, by the stored shapes."""
        return sum(4 * math.prod(port.tensor.shape) for port in self.entry.outputs)

    def cut_for(self, models: Iterable[Model]) -> list["Sample"]:
        """A batch goes row by row if one of these forms of its model has had the open batch fixed at 1."""
        lengths = {len(array) if array.ndim else 0 for array in self.arrays}
        is_open = all(port.tensor.dimensions[:1] == (-1,) for port in self.entry.inputs)
        if self.moment or not is_open or len(lengths) != 1 or (rows := lengths.pop()) < 2:
            return [self]
        entries = (entry for model in models for entry in entry_points(model) if entry.key == self.entry.key)
        if not any(port.tensor.dimensions[:1] == (1,) for entry in entries for port in entry.inputs):
            return [self]
        return [
            Sample(f"sample {at} of {self.label}", self.entry, [array[at : at + 1] for array in self.arrays])
            for at in range(rows)
        ]


class ViewSource(Protocol):
    """A view is an entry point with only the inputs that the data holds."""

    def likely(self) -> list[EntryPoint]: ...

    def read(
        self, entry: EntryPoint, read: Callable[[EntryPoint], Iterator[Row]]
    ) -> tuple[EntryPoint, Iterator[Row]]: ...


class StateSource(Protocol):
    """Supplies the inputs that a view lacks."""

    @property
    def remarks(self) -> list[str]: ...

    @property
    def pairs(self) -> StatePairs: ...

    def completed(self, sample: Sample, place: tuple[int, int], *, is_last: bool = False) -> Sample: ...

    def close(self) -> None: ...

    def warnings(self) -> Iterator[Notice]: ...


class SampleStream:
    """Iterate once. Each record feeds every entry point that it fits."""

    def __init__(
        self,
        source: Any,
        entries: Sequence[EntryPoint],
        normalizer: Normalizer,
        options: DataOptions,
        batch_test: BatchTest,
        views: ViewSource,
        state: StateSource,
        *,
        skip_nonfinite: bool = False,
        class_names: Sequence[str] | None = None,
    ) -> None:
        """Labels are only read if there are `class_names`, which may be empty."""
        if options.bgr and not any(colour_axis(port) for entry in entries for port in entry.inputs):
            raise OptionError("bgr needs a model that takes colour images")
        self._entries, self.normalizer, self._options = entries, normalizer, options
        self._skip_nonfinite, self._class_names = skip_nonfinite, class_names
        self._batch_test, self._views, self.state = batch_test, views, state
        self._batch_verdicts: dict[tuple[Port, ...], bool] = {}
        self._cutter = Cutter(options, class_names, self._has_batch)
        self._source = open_source(source, [*entries, *views.likely()], options.samples, class_names)
        # A preprocess function may be slow, or give something else each time.
        self._to_reread = source if can_be_reread(source) and options.preprocess is None else None
        self.files = [*self._source.files, *script_files(options.preprocess)]
        self.ignored_files = self._source.ignored_files
        self._taken: Counter[str | None] = Counter()  # By signature.
        self._skipped: dict[str, Mentions] = defaultdict(lambda: Mentions(10))  # By input.
        self._in_record: int | None = None
        self._is_calibration = skip_nonfinite and class_names is None
        self._suspicions = Suspicions(normalizer.from_metadata, options, is_calibration=self._is_calibration)
        self._unread = self._rows(self._source.records, self._cutter)
        self._held_back: deque[tuple[Row, EntryPoint]] = deque()
        self.repeats = 0  # Samples that were given again, in a rival normalization.

    @property
    def expected(self) -> int | None:
        """The number of samples, as far as it is known by now."""
        count = self._in_record if self._source.count == 1 else self._source.count
        return min(filter(None, (count, self._options.samples)), default=None)

    @property
    def preparation(self) -> list[str]:
        """What was done to the samples so far, in words: each normalization, then the reader's remarks."""
        return [*self.normalizer.used, *self._cutter.reader.remarks, *self.state.remarks]

    def __iter__(self) -> Iterator[Sample]:
        batches: dict[EntryPoint, list[Sample]] = defaultdict(list)
        while found := self._next_row():
            for sample in self._samples_of(*found):
                size = _fixed_batch(sample)
                batches[sample.entry].append(sample)
                if len(batches[sample.entry]) >= size:
                    yield _as_batch(batches.pop(sample.entry))
        yield from map(_as_batch, batches.values())
        self.state.close()
        if not self._taken.total():
            causes = [f"input {name!r} holds NaN or infinity in every sample" for name in self._skipped]
            hint = " (a generator can be read only once)" if self._source.count is None else ""
            raise DataError(causes[0] if len(causes) == 1 else f"the data holds no usable samples{hint}")
        if fault := self._suspicions.fault():
            raise DataError(fault)

    def settled(self) -> list[str]:
        """The normalization in words, for which the first samples are looked at if none was read yet."""
        if not self.normalizer.used and (found := self._next_row()):
            self._held_back.appendleft((detached(found[0]), found[1]))
        return self.normalizer.used

    @property
    def extent(self) -> tuple[float, float] | None:
        """The lowest and the highest value that image inputs were fed so far."""
        return self._suspicions.extent

    def warnings(self) -> Iterator[Notice]:
        """On the samples that were read so far."""
        for name, skipped in self._skipped.items():
            count = counted(skipped.count, "sample")
            yield Notice(
                "non-finite-samples",
                f"skipped {count} in which input {name!r} holds NaN or infinity: {skipped}",
            )
        if self._source.warning:
            yield Notice("files-ignored", self._source.warning)
        yield from self._cutter.reader.warnings()
        yield from self._suspicions.warnings()
        yield from self.state.warnings()

    def _is_full(self, entry: EntryPoint) -> bool:
        return self._options.samples is not None and self._taken[entry.key] >= self._options.samples

    def _has_batch(self, ports: Sequence[Port], arrays: Sequence[Array]) -> bool:
        """The first item that raises the question settles it."""
        if (key := tuple(ports)) in self._cutter.stepwise:
            return False
        if key not in self._batch_verdicts:
            ready = [self.normalizer.unsettled(np.asarray(a), p) for a, p in zip(arrays, ports, strict=True)]
            self._batch_verdicts[key] = self._batch_test(ports, ready)
        return self._batch_verdicts[key]

    def _entries_for(self, record: Record) -> list[EntryPoint]:
        entries = [entry for entry in self._entries if record.signature in (None, entry.key)]
        if not entries:
            raise DataError(f"{record.label}: the model has no signature {record.signature!r}")
        if len(entries) == 1 or not isinstance(item := record.content, list) or len(item) < 2:
            return entries
        # A list of one signature's inputs would pass for the inputs and labels of a smaller one.
        return [e for e in entries if len(e.inputs) == len(item) and fits(item, e.inputs)] or entries

    def _rows(self, records: Iterable[Record], cutter: Cutter) -> Iterator[tuple[Row, EntryPoint]]:
        for record in records:
            entries = self._entries_for(record)
            errors: list[DataError] = []
            for entry in entries:
                try:
                    view, rows = self._views.read(entry, partial(self._begin, cutter, record, entry))
                except DataError as error:
                    errors.append(error)
                    continue
                for row in rows if not self._is_full(entry) else ():
                    yield row, view
                    if self._is_full(entry):
                        break
            if len(errors) == len(entries):
                raise errors[0]
            if all(map(self._is_full, self._entries)):
                return

    def _begin(self, cutter: Cutter, record: Record, entry: EntryPoint, view: EntryPoint) -> Iterator[Row]:
        if view.inputs != entry.inputs:
            cutter.stepwise.add(view.inputs)
        rows = cutter.rows(record, view.inputs)
        first = list(islice(rows, 1))  # By then it is known whether the record fits.
        if view.inputs != entry.inputs and first and not all(map(_fills, first[0].values, view.inputs)):
            raise DataError(f"{record.label}: with a state, each step must fill the model's fixed batch")
        return chain(first, rows)

    def _next_row(self) -> tuple[Row, EntryPoint] | None:
        """Its normalization is settled."""
        found = self._held_back.popleft() if self._held_back else next(self._unread, None)
        if found is None or self.normalizer.is_settled(*found):
            return found
        row, entry = detached(found[0]), found[1]
        surveyed = self._survey(row, entry) if self.normalizer.needs_survey(row, entry) else []
        self.normalizer.settle(surveyed or [row], entry, with_rivals=self._is_calibration)
        return row, entry

    def _survey(self, first: Row, entry: EntryPoint) -> list[Row]:
        """Some rows of the same kind as the first."""
        limit = self._options.samples
        others: Iterable[tuple[Row, EntryPoint]]
        if self._to_reread is None:
            room = max(min(limit or SURVEYED, SURVEYED) - 1 - len(self._held_back), 0)
            self._held_back += ((detached(row), own) for row, own in islice(self._unread, room))
            others = [(first, entry), *self._held_back]
        else:
            limit = limit and max(limit, LEAST_SCANNED)
            records = open_source(self._to_reread, self._entries, limit, None).records
            records = surveyed_files(records) if first.is_image_file else records
            others = self._rows(records, Cutter(self._options, self._class_names, self._has_batch))
        alike = (row for row, own in others if own == entry and row.is_image_file == first.is_image_file)
        return surveyed_rows(islice(alike, limit))

    def _samples_of(self, row: Row, entry: EntryPoint) -> Iterator[Sample]:
        """One, or in calibration one for each normalization that the model may take."""
        if self._is_full(entry):
            return
        self._in_record = row.among
        with naming(row.label):
            arrays, *rivals = self.normalizer.versions(row, entry)
        for port, array in zip(entry.inputs, arrays, strict=True) if self._skip_nonfinite else ():
            if not np.isfinite(array).all():
                self._skipped[port.name].add(row.label)
                return
        self._taken[entry.key] += 1
        self._suspicions.see(row.label, entry, arrays, is_image_file=row.is_image_file)
        pixels, photos = _as_image(row.values, row.channel_axis), (row.photo,) if row.photo else ()
        sample = Sample(row.label, entry, arrays, truths=row.truths, pixels=pixels, photos=photos)
        yield (sample := self.state.completed(sample, row.place))
        for rival in rivals if not sample.moment else ():
            self.repeats += 1
            yield replace(sample, label=f"{row.label} (in a rival normalization)", arrays=rival)


def _fills(values: Any, port: Port) -> bool:
    return port.accepts(fitted_shape(values.shape, port) or ())


def _as_image(arrays: list[Array], channel_axis: int | None) -> Array | None:
    if channel_axis is not None:
        return np.moveaxis(arrays[0], channel_axis, -1)
    first = arrays[0] if arrays else np.zeros(0)
    first = first[0] if first.ndim == 4 and len(first) == 1 else first
    return np.array(first) if first.ndim == 3 and first.shape[-1] in (1, 3) else None


def _lacking_batch(sample: Sample) -> list[int]:
    """The positions of inputs whose fixed batch one sample does not fill."""
    pairs = enumerate(zip(sample.arrays, sample.entry.inputs, strict=True))
    return [position for position, (array, port) in pairs if not port.accepts(array.shape)]


def _fixed_batch(sample: Sample) -> int:
    lacking = _lacking_batch(sample)
    sizes = {sample.entry.inputs[position].tensor.shape[0] for position in lacking}
    if lacking and (len(lacking) < len(sample.arrays) or len(sizes) > 1):
        port, array = sample.entry.inputs[lacking[0]], sample.arrays[lacking[0]]
        raise DataError(
            f"{sample.label}: the shape {list(array.shape[1:])} does not fit the input {port.name!r}, "
            f"which takes {list(port.tensor.dimensions)}"
        )
    return sizes.pop() if sizes else 1


def _as_batch(samples: list[Sample]) -> Sample:
    first, size = samples[0], _fixed_batch(samples[0])
    if size == 1:
        return first
    stacks = [np.concatenate(column) for column in zip(*(sample.arrays for sample in samples), strict=True)]
    arrays = [np.resize(stack, (size, *stack.shape[1:])) for stack in stacks]
    truths = tuple(truth for sample in samples for truth in sample.truths)
    photos = tuple(photo for sample in samples for photo in sample.photos)
    return replace(first, arrays=arrays, is_batch=True, count=len(samples), truths=truths, photos=photos)
