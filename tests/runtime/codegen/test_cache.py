import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantizer
from quantizer._runtime.codegen import backend, cache, jit
from quantizer._runtime.codegen.isa import Isa, host_isa
from tests.support.judges import LiteRT
from tests.support.net import Net


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Runs a model against LiteRT, and says how many kernels that had to compile."""
    net = Net()
    content, (sample,) = net.build(net.dense(net.conv(net.input(1, 4, 4, 3), 5), 2)), net.samples(1)
    quantizer.Runtime(content)  # The launcher is compiled once for the process.
    monkeypatch.setenv("QUANTIZER_CACHE_DIR", str(tmp_path / "cache"))
    calls, compile_object = [], jit.compile_object
    monkeypatch.setattr(
        jit, "compile_object", lambda *arguments: calls.append(1) or compile_object(*arguments)
    )

    def run():
        before = len(calls)
        (actual,) = quantizer.Runtime(content).run(sample).values()
        np.testing.assert_allclose(actual, LiteRT(content).raw(sample)[0], atol=1e-5)
        return len(calls) - before

    return run


def test_code_is_compiled_once_for_each_cpu(compiled, monkeypatch):
    assert [compiled(), compiled()] == [2, 0]
    monkeypatch.setattr(backend, "host_isa", lambda: Isa(host_isa().triple, "generic"))
    assert [compiled(), compiled()] == [2, 0]


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "swapped"])
def test_a_damaged_entry_only_costs_a_recompile(compiled, tmp_path, damage):
    compiled()
    first, second = (tmp_path / "cache").iterdir()
    content = first.read_bytes()
    flipped = content[:200] + bytes([content[200] ^ 1]) + content[201:]
    first.write_bytes(
        {"empty": b"", "truncated": content[:-9], "flipped": flipped, "swapped": second.read_bytes()}[damage]
    )
    assert [compiled(), compiled()] == [1, 0]


def test_so_does_a_cache_that_cannot_be_written(compiled, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert [compiled(), compiled()] == [2, 2]


def test_the_entries_that_were_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTIZER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("QUANTIZER_CACHE_MB", "0.01")
    (tmp_path / "notes.o").write_bytes(bytes(20_000))
    built = []
    for number in range(30):
        for key in ("often", str(number)):
            cache.cached(key, lambda key=key: built.append(key) or bytes(1000))
            for path in tmp_path.iterdir():  # A second passes.
                os.utime(path, ns=(0, path.stat().st_mtime_ns - 10**9))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 30_000
    assert (built.count("often"), (tmp_path / "notes.o").stat().st_size) == (1, 20_000)
    assert [cache.cached(key, lambda: b"anew") for key in ("28", "0")] == [bytes(1000), b"anew"]


def test_a_limit_of_zero_keeps_nothing(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTIZER_CACHE_MB", "0")
    assert (compiled(), compiled(), list((tmp_path / "cache").iterdir())) == (2, 2, [])


def test_a_limit_that_is_no_number_is_refused(compiled, monkeypatch):
    monkeypatch.setenv("QUANTIZER_CACHE_MB", "1GB")
    with pytest.raises(quantizer.OptionError, match="QUANTIZER_CACHE_MB must be a number"):
        compiled()


def test_concurrent_writers_leave_whole_entries(compiled, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: compiled(), range(4)))
    assert (compiled(), len(list((tmp_path / "cache").iterdir()))) == (0, 2)
