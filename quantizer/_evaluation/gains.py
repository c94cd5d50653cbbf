"""Finds the factors by which a tool has equalized the channels of inner tensors.

CONV(W) -> x -> CONV(V)    =>    CONV(W * g) -> x * g -> CONV(V / g)

Each layer is run on exact inputs, so errors from upstream do not blur its factors. Those count only if
the layers behind it take them back. Otherwise they are a fault, and must show as one.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantizer._evaluation.errors import Energy
from quantizer._evaluation.isolation import IsolatedLayer, unconverted
from quantizer._evaluation.matching import variables
from quantizer._graph import Graph, Tensor
from quantizer._numerics import Array
from quantizer._ops import Trait, has_trait
from quantizer._ops.conversions import CONVERSIONS

Values = Mapping[Tensor, Array]  # The float model's, under the quantized graph's tensors and in their shapes.

_EXPLAINED = 0.5  # Factors must bring an error's energy down to this share.
_EXACT = 1e-10


def find_gains(
    graph: Graph, isolated_layers: Sequence[IsolatedLayer], samples: Sequence[Values]
) -> dict[Tensor, Array]:
    """The layers are in graph order. Each result broadcasts against its tensor in these samples."""
    gains: dict[Tensor, Array] = {}
    readers = defaultdict(list)
    covered = {isolated.node for isolated in isolated_layers}
    sealed = {unconverted(tensor) for tensor in graph.outputs}  # And what we cannot follow any further.
    for node in graph.nodes:
        if node not in covered and node.op not in CONVERSIONS and any(t in samples[0] for t in node.outputs):
            sealed.update(map(unconverted, variables(node)))

    def fit(isolated: IsolatedLayer) -> None:
        if sealed.issuperset(isolated.node.outputs):
            return
        for tensor, (wanted, got) in _results(isolated, samples, gains).items():
            if tensor not in sealed and (gain := _fit(wanted, got, isolated)) is not None:
                gains[tensor] = gain

    for isolated in isolated_layers:
        for source in isolated.sources:
            readers[source].append(isolated)
        if isolated.has_real_constants or not gains.keys().isdisjoint(isolated.sources):
            fit(isolated)
    for tensor in reversed(list(gains)):
        if not any(_needs(reader, tensor, samples, gains) for reader in readers[tensor]):
            del gains[tensor]
    # An operator without constants passes factors on, even to a branch on which nothing depends.
    for isolated in isolated_layers:
        is_reached = not gains.keys().isdisjoint(isolated.sources)
        if is_reached and not isolated.has_real_constants and gains.keys().isdisjoint(isolated.node.outputs):
            fit(isolated)
    return gains


def _needs(reader: IsolatedLayer, tensor: Tensor, samples: Sequence[Values], gains: Values) -> bool:
    without = {t: gains[t] for t in (*reader.sources, *reader.node.outputs) if t in gains and t is not tensor}
    return _error(reader, samples, gains) < _EXPLAINED * _error(reader, samples, without)


def scaled(values: Array, gain: Array | None) -> Array:
    return values if gain is None else values * gain


def unscaled(values: Array, gain: Array | None) -> Array:
    return values if gain is None else values / gain


def _results(
    isolated: IsolatedLayer, samples: Sequence[Values], gains: Values
) -> dict[Tensor, tuple[list[Array], list[Array]]]:
    """For each real output, the float model's values and the layer's."""
    runs = [isolated({t: scaled(sample[t], gains.get(t)) for t in isolated.sources}) for sample in samples]
    isolated.release()
    return {
        tensor: ([sample[tensor] for sample in samples], [run[tensor] for run in runs])
        for tensor in isolated.node.outputs
        if tensor in samples[0]
        and samples[0][tensor].dtype.kind == "f"
        and all(sample[tensor].shape == run[tensor].shape for sample, run in zip(samples, runs, strict=True))
    }


def _error(isolated: IsolatedLayer, samples: Sequence[Values], gains: Values) -> float:
    return sum(_noise(*pair, gains.get(t)) for t, pair in _results(isolated, samples, gains).items())


def _noise(wanted: Sequence[Array], got: Sequence[Array], gain: Array | None) -> float:
    """Relative to the signal, in the layer's own units."""
    energy = Energy()
    for one, other in zip(wanted, got, strict=True):
        energy.add(scaled(one, gain), other)
    return energy.noise / (energy.signal or 1)


def _fit(wanted: Sequence[Array], got: Sequence[Array], isolated: IsolatedLayer) -> Array | None:
    best, least = None, _noise(wanted, got, None)
    for summed in _ways_to_sum(wanted[0].ndim, isolated):
        if least > _EXACT and (gain := _slopes(wanted, got, summed)) is not None:
            noise = _noise(wanted, got, gain)
            if noise < _EXPLAINED * least:
                best, least = gain, noise
    return best


def _ways_to_sum(rank: int, isolated: IsolatedLayer) -> Iterator[tuple[int, ...]]:
    """Channels start on the last axis. Operators that move data can take them to any other, or to several."""
    for axis in reversed(range(rank)):
        yield tuple(other for other in range(rank) if other != axis)
        if isolated.has_lossy_constants:
            return
    if has_trait(isolated.node, Trait.MOVES_DATA):
        yield ()


def _slopes(wanted: Sequence[Array], got: Sequence[Array], summed: tuple[int, ...]) -> Array | None:
    with np.errstate(all="ignore"):
        products, squares = (
            [np.sum(a * b, summed, np.float64, keepdims=True) for a, b in zip(wanted, others, strict=True)]
            for others in (got, wanted)
        )
        if len({each.shape for each in squares}) > 1:
            return None
        slopes = np.asarray(np.sum(products, 0) / np.sum(squares, 0), np.float32)
    usable = np.isfinite(slopes) & (slopes > 0)
    # A silent channel tells nothing. The largest factor blames it least.
    return np.where(usable, slopes, slopes[usable].max()) if usable.any() else None
