"""Which outputs of a model are the state for its next call: as the user says, or as the model shows."""

import json
from collections.abc import Collection, Mapping, Sequence

from quantizer._errors import DataError, OptionError
from quantizer._evaluation.runner import counterparts
from quantizer._graph import Buffer, EntryPoint, Model, Port, entry_points
from quantizer._graph.state import StatePair, StatePairs
from quantizer._passes.state_pairs import Positions, can_feed, evident_pairs, likely_pairs, pair_up, stem

_METADATA = "state_pairs"  # In a quantized file: the names of each output and input, as JSON.
_PAIRS_NAMED = 4

Names = Sequence[tuple[str, str]]  # Each output with its input.


class Pairing:
    """It starts from the flags, or else from what the model shows, and learns more from the data."""

    def __init__(self, model: Model, declared: Names | None, earlier: StatePairs | None = None) -> None:
        """`earlier` are the pairs that other data, or the statistics, led to."""
        self.is_declared, self._entries = declared is not None, entry_points(model)
        self._pairs: dict[str | None, list[StatePair]] = {entry.key: [] for entry in self._entries}
        if declared is not None:
            self._declare(declared)
        elif earlier := earlier or recorded_state(model):
            self._pairs |= {key: list(pairs) for key, pairs in earlier.items()}
        else:
            for entry in self._entries:
                self.add(entry, evident_pairs(entry))

    @property
    def pairs(self) -> StatePairs:
        return {key: tuple(pairs) for key, pairs in self._pairs.items() if pairs}

    def of(self, entry: EntryPoint) -> tuple[StatePair, ...]:
        return tuple(self._pairs[entry.key])

    def inputs(self, entry: EntryPoint) -> set[int]:
        return {pair.input for pair in self._pairs[entry.key] if pair.input is not None}

    def outputs(self, entry: EntryPoint) -> set[int]:
        return {pair.output for pair in self._pairs[entry.key] if pair.output is not None}

    def worked_out(self, entry: EntryPoint, lacking: Collection[int]) -> Positions | None:
        """The further pairs that would give all these inputs, if there is one answer."""
        unknown = set(lacking) - self.inputs(entry)
        if not unknown or self.is_declared:
            return None if unknown else {}
        found = pair_up(entry, unknown, self.outputs(entry))
        # Without a result beside the state, the user may just have forgotten one of two images.
        has_result = len(found) + len(self.outputs(entry)) < len(entry.outputs) or bool(self.of(entry))
        is_named = all(
            (own := stem(entry, entry.inputs[at])) and own == stem(entry, entry.outputs[out])
            for at, out in found.items()
        )
        return found if len(found) == len(unknown) and (has_result or is_named) else None

    def with_advice(self, error: DataError, entry: EntryPoint, lacking: Collection[int]) -> DataError:
        guess = likely_pairs(entry, lacking)
        if len(guess) < len(lacking) or not guess:
            return error
        flags = " ".join(
            f"--state {entry.outputs[out].name}={entry.inputs[at].name}" for at, out in sorted(guess.items())
        )
        return DataError(f"{error}. If the model hands its state on, name the pairs, probably with {flags}")

    def add(self, entry: EntryPoint, found: Positions) -> None:
        """A signature that only writes a state, as a prefill may, is found by the state's name."""
        for at, out in found.items():
            name = _state_name(entry, entry.inputs[at])
            own = [pair for pair in self._pairs[entry.key] if pair.output != out and pair.input != at]
            if any(pair.name == name for pair in own):  # Two inputs whose names differ only in direction.
                name += f" {at}"
            self._pairs[entry.key] = [*own, StatePair(name, out, at)]
            for other in (each for each in self._entries if each.key != entry.key):
                outs = [n for n, port in enumerate(other.outputs) if _state_name(other, port) == name]
                is_input = any(_state_name(other, port) == name for port in other.inputs)
                if len(outs) == 1 and not is_input and outs[0] not in self.outputs(other):
                    self._pairs[other.key].append(StatePair(name, outs[0], None))

    def _declare(self, names: Names) -> None:
        for output, input in names:
            outs, ins = self._find(output, "output"), self._find(input, "input")
            both = [entry for entry in self._entries if entry in outs and entry in ins]
            for entry in (each for each in self._entries if each in outs or each in ins):
                out, at = outs.get(entry), ins.get(entry)
                source = entry.outputs[out] if out is not None else entry.inputs[ins[entry]]
                reader = entry if entry in both else next(iter(both or ins))  # It may be another signature.
                target = reader.inputs[ins[reader]]
                if not can_feed(source.tensor, target.tensor):
                    if both and entry not in both:
                        continue
                    raise OptionError(
                        f"--state {output}={input}: {_described(source)} cannot feed {_described(target)}"
                    )
                self._enter(entry, StatePair(_state_name(reader, target), out, at), f"{output}={input}")

    def _enter(self, entry: EntryPoint, new: StatePair, flag: str) -> None:
        """Two flags may each name one end of a state in this signature."""
        own = self._pairs[entry.key]
        if any(p.name == new.name and None not in (p.input, new.input) and p.input != new.input for p in own):
            new = new._replace(name=f"{new.name} {new.input}")
        for old in [pair for pair in own if pair.name == new.name]:
            if any(None not in ends and ends[0] != ends[1] for ends in zip(old[1:], new[1:], strict=True)):
                raise OptionError(f"--state {flag}: another output already feeds that input")
            own.remove(old)
            new = StatePair(new.name, *(b if a is None else a for a, b in zip(old[1:], new[1:], strict=True)))
        if new.output is not None and new.output in self.outputs(entry):
            raise OptionError(f"--state {flag}: that output already feeds another input")
        own.append(new)

    def _find(self, name: str, side: str) -> dict[EntryPoint, int]:
        ports = {entry: getattr(entry, f"{side}s") for entry in self._entries}
        found = {e: at for e, own in ports.items() for at, port in enumerate(own) if port.name_in([name])}
        if not found:
            known = ", ".join(map(repr, dict.fromkeys(port.name for own in ports.values() for port in own)))
            raise OptionError(
                f"--state takes OUTPUT=INPUT, and the model has no {side} {name!r}: it has {known}"
            )
        return found


def _state_name(entry: EntryPoint, port: Port) -> str:
    """Ports of one name and shape in several signatures are one state."""
    return f"{stem(entry, port) or port.name} {list(port.tensor.shape)}"


def _described(port: Port) -> str:
    return f"{port.name!r} ({port.tensor.dtype}{list(port.tensor.dimensions)})"


def names_of(model: Model, pairs: StatePairs) -> list[tuple[str, str]]:
    """As `--state` takes them."""
    ends = [(entry, pair) for entry in entry_points(model) for pair in pairs.get(entry.key, ())]
    inputs: Mapping[str, list[str]] = {
        pair.name: [e.inputs[p.input].name for e, p in ends if p.name == pair.name and p.input is not None]
        for _, pair in ends
    }
    names = (
        (entry.outputs[out].name, inputs[name][0] if at is None else entry.inputs[at].name)
        for entry, (name, out, at) in ends
        if out is not None and inputs[name]
    )
    return sorted(set(names))


def in_words(names: Names) -> str:
    more = f" and {len(names) - _PAIRS_NAMED} more" * (len(names) > _PAIRS_NAMED)
    return ", ".join(f"{output}={input}" for output, input in names[:_PAIRS_NAMED]) + more


def by_names(model: Model, reference: Model, pairs: StatePairs) -> StatePairs:
    """The reference's pairs in another tool's file, whose ports may be in another order."""
    theirs, moved = entry_points(model), {}
    for entry in entry_points(reference):
        if own := next((each for each in theirs if len(theirs) == 1 or each.key == entry.key), None):
            outs, ins = counterparts(entry.outputs, own.outputs), counterparts(entry.inputs, own.inputs)
            moved[own.key] = tuple(
                StatePair(name, None if out is None else outs[out], None if at is None else ins[at])
                for name, out, at in pairs.get(entry.key, ())
            )
    return moved


def set_state(model: Model, pairs: StatePairs) -> None:
    """For the planner, and in the file for `run` and `compare`."""
    model.states = pairs
    model.metadata = [entry for entry in model.metadata if entry[0] != _METADATA]
    if names := names_of(model, pairs):
        model.metadata.append((_METADATA, Buffer(json.dumps(names).encode())))


def recorded_state(model: Model, *files: Model) -> StatePairs | None:
    """The pairs in `model` that the first of these files names, or else the model itself.

    Another tool may have renamed the ports since, or damaged the record, which then counts as none.
    """
    record = next(filter(None, (each.find_metadata(_METADATA) for each in (*files, model))), None)
    try:
        return (
            Pairing(model, [(str(out), str(at)) for out, at in json.loads(record)]).pairs if record else None
        )
    except (ValueError, TypeError):
        return None


def encodings_of(model: Model, pairs: StatePairs) -> dict[str, list[Port]]:
    """For each state, one of its ends in each encoding that it has. There should be only one."""
    found: dict[str, dict[object, Port]] = {}
    for entry in entry_points(model):
        for name, out, at in pairs.get(entry.key, ()):
            ports = [side[n] for side, n in ((entry.inputs, at), (entry.outputs, out)) if n is not None]
            for port in ports:
                found.setdefault(name, {}).setdefault((port.tensor.dtype, port.tensor.qparams), port)
    return {name: list(ports.values()) for name, ports in found.items()}
