"""However the samples are spread, the result is that of one thread."""

import multiprocessing
import os
import signal
import socket
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import quantizer
from quantizer._parallel import workers
from tests.support.judges import ROOT
from tests.support.recipes import named_net

MODEL = named_net()[1]
SAMPLES = np.random.default_rng(0).standard_t(3, (200, 6, 6, 3)).astype(np.float32)
DATA = {"x": SAMPLES, "labels": np.arange(200) % 5}


def statistics(folder, model=MODEL, samples=SAMPLES, **options):
    """The file holds every count and every extreme, so it is the strictest thing to compare."""
    quantizer.calibrate(model, samples, target="litert", **options).save(folder / "stats")
    with np.load(folder / "stats") as arrays:
        return {name: arrays[name].tobytes() for name in arrays.files[1:]}


def comparison(quantized, model=MODEL, data=DATA, **options):
    figures = quantizer.compare(
        model, quantized, data, **{"layers": False, "device": "litert"} | options
    ).to_dict()
    for each in (figures["float_model"], *figures["models"]):
        del each["latency_ms"]
    return figures


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    quantized = quantizer.quantize(MODEL, SAMPLES, effort="fast", jobs=1).to_bytes()
    return statistics(tmp_path_factory.mktemp("serial"), jobs=1), quantized, comparison(quantized, jobs=1)


def assert_as_serial(serial, folder, **options):
    saved, quantized, figures = serial
    assert statistics(folder, **options) == saved
    assert quantizer.quantize(MODEL, SAMPLES, effort="fast", **options).to_bytes() == quantized
    assert comparison(quantized, **options) == figures


def processes():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


def test_jobs(serial, tmp_path):
    assert_as_serial(serial, tmp_path, jobs=3)
    in_full = {"device": "cpu", "layers": True}
    assert comparison(serial[1], jobs=3, **in_full) == comparison(serial[1], **in_full)


@pytest.mark.parametrize("make", [ThreadPoolExecutor, processes])
def test_an_executor_is_used_and_left_open(serial, tmp_path, make):
    with make() as executor:
        assert_as_serial(serial, tmp_path, executor=executor)
        assert executor.submit(abs, -1).result() == 1


@pytest.mark.parametrize("case", ["two_signatures", "dynamic_length"])
def test_signatures_and_dynamic_shapes(case, tmp_path):
    files = [ROOT / "tests" / "cases" / case / name for name in ("model.tflite", "calib.npz")]
    assert statistics(tmp_path, *files, jobs=3) == statistics(tmp_path, *files, jobs=1)


class Lazy(Executor):
    """Works only when a result is asked for, and so shows how much is waiting."""

    submitted = waiting = most_waiting = 0

    def submit(self, function, *arguments):
        def result():
            self.waiting -= 1
            return function(*arguments)

        self.submitted, self.waiting = self.submitted + 1, self.waiting + 1
        self.most_waiting = max(self.most_waiting, self.waiting)
        future = Future()
        future.result = result
        return future


def test_the_work_in_flight_is_bounded():
    quantizer.calibrate(MODEL, SAMPLES, executor=(executor := Lazy()), jobs=2)
    assert (executor.submitted, executor.most_waiting) == (13, 4)


def test_state_and_moving_averages_stay_serial():
    model, data = (ROOT / "tests" / "cases" / "streaming_state" / n for n in ("model.tflite", "calib.npz"))
    options = {"effort": "fast", "executor": (executor := Lazy())}
    average = quantizer.quantize(MODEL, SAMPLES, ranges="moving-average", **options)
    stateful = quantizer.quantize(model, data, **options)
    figures = comparison(stateful.to_bytes(), model, data, executor=executor)
    assert executor.submitted == 0
    assert "moving average" in str(average.report.warnings)
    assert "keeps state" in str(stateful.report.warnings)
    assert "keeps state" in str(figures["warnings"])


def killing_on_the_way(find_victim):
    for at, sample in enumerate(SAMPLES):
        if at == 120:
            os.kill(find_victim(), signal.SIGKILL)
        yield sample


def test_the_death_of_a_pool_is_reported():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        samples = killing_on_the_way(lambda: executor.submit(os.getpid).result())
        with pytest.raises(quantizer.QuantizerError, match="a worker died"):
            quantizer.calibrate(MODEL, samples, executor=executor)


def test_a_dask_cluster_that_loses_a_worker(serial, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        address, victim = cluster.scheduler_address, cluster.workers[0].pid
        samples = killing_on_the_way(lambda: victim)
        assert statistics(tmp_path, samples=samples, scheduler=address) == serial[0]
        assert cluster.workers[0].pid != victim
        assert comparison(serial[1], scheduler=address) == serial[2]


def test_a_scheduler_that_is_not_there(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "_SECONDS_TO_CONNECT", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(quantizer.QuantizerError, match="cannot reach the Dask scheduler"):
            quantizer.calibrate(MODEL, SAMPLES, scheduler=address)
        monkeypatch.setitem(sys.modules, "distributed", None)
        with pytest.raises(quantizer.QuantizerError, match=r"\[dask\]"):
            quantizer.calibrate(MODEL, SAMPLES, scheduler=address)


@pytest.mark.parametrize("options", [{"jobs": 0}, {"jobs": 1.5}, {"executor": 4}, {"scheduler": ""}])
def test_impossible_options_are_refused(options):
    with pytest.raises(quantizer.OptionError, match=next(iter(options))):
        quantizer.calibrate(MODEL, SAMPLES, **options)
