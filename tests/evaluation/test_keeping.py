import hashlib

import numpy as np
import pytest

from quantizer._data import Sample
from quantizer._evaluation import SampleKeeper
from quantizer._evaluation.rarity import unusual_samples
from quantizer._graph import EntryPoint, Graph

ENTRY = EntryPoint(None, Graph(), (), ())


def samples_of_many_sizes(count=60):
    rng = np.random.default_rng(0)
    return [Sample(str(n), ENTRY, [rng.random(rng.integers(1, 50), np.float32)]) for n in range(count)]


def keeper_of(samples, in_order=False, **limits):
    keeper = SampleKeeper(in_order=in_order, **limits)
    list(keeper.watch(samples))
    return keeper


def labels(keeper):
    return [sample.label for sample in keeper.samples]


def test_typical_samples_go_by_their_hash_and_none_is_kept_twice():
    samples = samples_of_many_sizes()

    def digest(sample):
        return hashlib.sha256(f"<f4{sample.arrays[0].shape}".encode() + sample.arrays[0].tobytes()).digest()

    keeper = keeper_of(samples * 2, limit=12)
    assert labels(keeper)[:3] == [sample.label for sample in sorted(samples, key=digest)[:3]]
    assert (len(set(labels(keeper))), keeper.seen) == (12, 120)


@pytest.mark.parametrize("seed", range(3))
def test_rare_events_among_a_thousand_are_kept_and_found_unusual(seed):
    rng = np.random.default_rng(seed)
    quiet = [Sample("quiet", ENTRY, [rng.normal(0, 1, 490).astype(np.float32)]) for _ in range(1000)]
    rare = [Sample("rare", ENTRY, [rng.normal(0, 6, 490).astype(np.float32)]) for _ in range(10)]
    kept = keeper_of(quiet + rare, limit=128).samples
    assert [sample.label for sample in unusual_samples(kept)] == ["rare"] * 10
    assert unusual_samples(keeper_of(quiet, limit=128).samples) == []


@pytest.mark.parametrize("limits", [{"limit": 7}, {"max_bytes": 1900}, {"max_bytes": 1}])
def test_any_order_and_any_shards_give_a_prefix_of_the_whole(limits):
    samples = samples_of_many_sizes()
    wanted = labels(keeper_of(samples, **limits))
    assert 0 < len(wanted) < 15
    assert wanted == labels(keeper_of(samples, limit=40))[: len(wanted)]
    for seed in range(20):
        shuffled = [samples[at] for at in np.random.default_rng(seed).permutation(60)]
        assert labels(keeper_of(shuffled, **limits)) == wanted
        merged = keeper_of(shuffled[: seed + 1], **limits)
        merged.merge(keeper_of(shuffled[seed + 1 :], **limits))
        assert (labels(merged), merged.seen) == (wanted, 60)


def test_a_model_with_state_keeps_the_first_samples_with_their_repeats():
    a, b, c = samples_of_many_sizes(3)
    assert labels(keeper_of([c, c, a, b], in_order=True, limit=3)) == ["2", "2", "0"]
