"""What the real command does when it crashes, is stopped or runs out of disk."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support.judges import ROOT
from tests.support.net import Net

resource = pytest.importorskip("resource")
MODEL = ROOT / "calibration" / "model.tflite"


def start(*arguments, prelude="", **options):
    code = f"{prelude}\nfrom quantizer._cli import main\nmain()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], cwd=ROOT, **pipes, **options)


def test_a_crash_inside_litert_is_reported_as_such(tmp_path):
    net = Net()  # The reference kernel aborts on 512 equal logits.
    y = net.softmax(net.input(1, 1000, dtype="int8", q=(0.1,)), shape=(1, 1000), q=(1 / 256, -128))
    (tmp_path / "model").write_bytes(net.build(y))
    np.save(tmp_path / "flat.npy", np.zeros((1, 1000), np.int8))
    prelude = (
        "from ai_edge_litert.interpreter import OpResolverType as R\n"
        "from quantizer._runtime.litert import _Session\n"
        "_Session.__init__.__defaults__ = (R.BUILTIN_REF,)"
    )
    arguments = ("run", tmp_path / "model", "--data", tmp_path / "flat.npy", "--device", "litert", "--json")
    process = start(*arguments, prelude=prelude)
    out, err = process.communicate()
    assert process.returncode == 1
    assert err.startswith("error: LiteRT crashed on this model (Abort")
    assert err == f"error: {json.loads(out)['error']}\n"


@pytest.mark.parametrize(
    ("name", "cause"), [("SIGSEGV", "crashed in native code"), ("SIGKILL", "lack of memory")]
)
def test_another_crash_is_not_blamed_on_litert(name, cause):
    crash = f"lambda _: signal.raise_signal(signal.{name})"
    prelude = f"import signal, quantizer._api.model as m\nm.open_model = {crash}"
    process = start("inspect", MODEL, prelude=prelude)
    _, err = process.communicate()
    assert (process.returncode, err.count("\n")) == (1, 1)
    assert cause in err


@pytest.fixture
def earlier(tmp_path):
    (output := tmp_path / "out.circle").write_text("earlier")
    yield output
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.circle": "earlier"}


@pytest.mark.parametrize(
    ("stop", "hook"),
    [
        (lambda process: os.killpg(process.pid, signal.SIGINT), "wait"),
        (subprocess.Popen.terminate, "lambda _: weakref.finalize(set(), wait)"),  # It swallows exceptions.
    ],
    ids=["Ctrl-C", "terminate in a finalizer"],
)
def test_stopping_while_writing_keeps_the_earlier_output(earlier, stop, hook):
    prelude = (
        "import os, signal, time, weakref\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A background job inherits "ignore".
        "wait = lambda *_: (print('writing', flush=True), time.sleep(60))\n"
        f"os.fsync = {hook}"
    )
    process = start("convert", MODEL, "-o", earlier, prelude=prelude, start_new_session=True)
    assert process.stdout.readline() == "writing\n"
    stop(process)
    _, err = process.communicate()
    assert (process.returncode, err) == (1, "error: interrupted\n")


def test_it_may_be_started_by_a_program_that_ignores_its_children():
    process = start("--help", prelude="import signal\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)")
    _, err = process.communicate()
    assert (process.returncode, err) == (0, "")


def test_a_full_disk_keeps_the_earlier_output(earlier):
    prelude = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    process = start("convert", MODEL, "-o", earlier, prelude=prelude)
    _, err = process.communicate()
    assert (process.returncode, err) == (1, f"error: cannot write {earlier}: File too large\n")
