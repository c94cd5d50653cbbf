"""Which inputs the data holds. A view is an entry point with only those, and the rest is state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from quantizer._data.fitting import MissingInputsError
from quantizer._data.rows import Row
from quantizer._errors import DataError
from quantizer._graph import EntryPoint
from quantizer._passes.state_pairs import likely_pairs
from quantizer._pipeline.state import Pairing

Read = Callable[[EntryPoint], Iterator[Row]]  # Raises DataError unless the record fits these inputs.


class Views:
    """Serves one stream. The first record that fits settles the view of its entry point."""

    def __init__(self, entries: Sequence[EntryPoint], pairing: Pairing) -> None:
        self._entries, self._pairing = entries, pairing
        self._settled: dict[EntryPoint, EntryPoint] = {}

    def likely(self) -> list[EntryPoint]:
        return [_without(entry, own) for entry in self._entries if (own := self._pairing.inputs(entry))]

    def read(self, entry: EntryPoint, read: Read) -> tuple[EntryPoint, Iterator[Row]]:
        """The view that a record fits, and its rows."""
        if view := self._settled.get(entry):
            return view, read(view)
        view = _without(entry, self._pairing.inputs(entry)) if self._pairing.is_declared else entry
        try:
            rows = read(view)
        except DataError as error:
            view, rows = self._read_otherwise(entry, view, read, error)
        self._settled[entry] = view
        return view, rows

    def _read_otherwise(
        self, entry: EntryPoint, tried: EntryPoint, read: Read, error: DataError
    ) -> tuple[EntryPoint, Iterator[Row]]:
        if tried is not entry:  # The data may hold the state that the user named.
            try:
                return entry, read(entry)
            except DataError:
                raise error from None
        fitting, unclear, misfits = [], [], []
        for lacking in self._options(entry, error):
            found, view = self._pairing.worked_out(entry, lacking), _without(entry, lacking)
            if found is None and len(likely_pairs(entry, lacking)) < len(lacking):
                continue
            try:
                rows = read(view)
            except DataError as own:
                misfits += [own] * (found is not None)
                continue
            unclear.append(lacking)
            fitting += [(view, rows, found)] if found is not None else []
            if found == {}:  # It lacks just what is known to be state.
                break
        if len(fitting) == 1:
            view, rows, found = fitting[0]
            self._pairing.add(entry, found)
            return view, rows
        if unclear:
            raise self._pairing.with_advice(error, entry, unclear[0])
        raise misfits[0] if misfits and (self._pairing.inputs(entry) or _named(entry, error)) else error

    def _options(self, entry: EntryPoint, error: DataError) -> list[set[int]]:
        """What the data may lack. Without names, it is all that is not known as state, or one input."""
        every, known = set(range(len(entry.inputs))), self._pairing.inputs(entry)
        if named := _named(entry, error):
            return [every - named]
        options = [known, *(every - {at} for at in sorted(every - known) if every - {at} != known)]
        return list(filter(None, options))


def _named(entry: EntryPoint, error: DataError) -> set[int]:
    """The inputs that the data has arrays for, if it names them."""
    return set(map(entry.inputs.index, error.found)) if isinstance(error, MissingInputsError) else set()


def _without(entry: EntryPoint, lacking: set[int]) -> EntryPoint:
    if not lacking:
        return entry
    if len(lacking) == len(entry.inputs):
        raise DataError("every input of the model is state, which leaves none for the data")
    return replace(entry, inputs=tuple(port for at, port in enumerate(entry.inputs) if at not in lacking))
