"""The `simulate` command, and the other commands on a target."""

import json
from html.parser import HTMLParser

import jsonschema
import numpy as np
import pytest

from quantizer._cli import main
from tests.support.judges import ROOT
from tests.support.net import Net
from tests.support.planning import best_result

NAME = '<script>alert("é")</script>\x1b[2J'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("simulate"), Net()
    turned = net.op("REVERSE_V2", net.conv(net.input(1, 8, 8, 3), 16), [1], name=NAME)
    model = net.build(net.conv(turned, 4, name="last"))
    (folder / "float.tflite").write_bytes(model)
    best_result(model, net.samples(4), io_type="int8", effort="fast").save(folder / "int8.tflite")
    np.save(folder / "x.npy", np.concatenate([x for (x,) in net.samples(4)]))
    (folder / "npu.toml").write_text(
        'extends = "ethos-u55"\nmemory.capacity = 1000\noperators.REVERSE_V2 = {}'
    )
    return folder


@pytest.fixture
def command(folder, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit) as exit_:
            main(line.split())
        return exit_.value.code, *capsys.readouterr()

    monkeypatch.chdir(folder)
    return run


def test_the_json_gives_placements_reasons_and_estimates(command):
    status, out, _ = command("simulate int8.tflite --target ethos-u55 --json")
    report = json.loads(out)
    jsonschema.validate(report, json.loads((ROOT / "schema" / "simulation.schema.json").read_text()))
    first, turned, last = report["operators"]
    assert (status, first["placement"], first["reason"], last["output"]) == (0, "accelerator", "", "last")
    assert (turned["output"], turned["placement"], turned["reason"]) == (
        NAME,
        "cpu",
        "ethos-u55 has no REVERSE_V2",
    )
    assert first["multiply_adds"] == 8 * 8 * 16 * 27
    assert (report["cycles"], report["cpu_cycles"]) == (first["cycles"] + last["cycles"], turned["cycles"])
    sizes = [(each["bytes_in"], each["bytes_out"], each["peak_bytes"]) for each in report["partitions"]]
    assert sizes == [(192, 1024, 1216), (1024, 256, 1280)]
    assert report["peak_bytes"] == 1280


def test_require_full_fails_on_a_fallback_and_still_reports(command):
    status, out, err = command("simulate int8.tflite --target ethos-u55 --require-full")
    assert (status, err) == (1, "error: ethos-u55 does not take 1 operator\n")
    assert "2 of 3 operators on the accelerator, in 2 partitions" in out
    assert all("estimate" in line for line in out.splitlines() if " cycles, " in line)
    assert "\x1b" not in out


def test_a_users_profile_changes_the_outcome(command):
    status, out, err = command("simulate int8.tflite --target npu.toml --require-full")
    assert (status, "3 of 3 operators on the accelerator, in 1 partition" in out) == (0, True)
    assert "take an estimated 2.0 kB, and the chip has 1.0 kB" in err


def test_a_target_without_an_accelerator_says_what_it_runs(command):
    status, out, _ = command("simulate int8.tflite --target micro --require-full")
    assert (status, "it runs all 3 operators" in out) == (0, True)


def test_a_file_in_a_format_that_the_target_does_not_read_is_called_out(command):
    assert "circle reads .circle files" in command("simulate int8.tflite --target circle")[2]
    assert command("simulate int8.tflite --target micro")[2] == ""


@pytest.mark.parametrize("axis", [0, 1])
def test_a_stored_size_of_minus_one_counts_as_one(axis, command, folder):
    net = Net()
    result = net.conv(net.input(1, 1, 8, 3), 4)
    net.graph.tensors[0].shape[axis] = net.graph.tensors[-1].shape[axis] = -1
    (folder / "open.tflite").write_bytes(net.build(result))
    (partition,) = json.loads(command("simulate open.tflite --target nnapi-30 --json")[1])["partitions"]
    assert (partition["bytes_in"], partition["bytes_out"]) == (96, 128)
    if axis == 0:
        assert command("bench open.tflite")[0] == 0


def test_the_page_shows_the_partitions_and_keeps_names_as_text(command, folder):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes).get("class")))

    tags = []
    command("simulate int8.tflite --target ethos-u55 --report page.html")
    Page().feed(page := (folder / "page.html").read_text("utf-8"))
    assert [kind for tag, kind in tags if tag == "tbody"] == ["accelerator", "cpu", "accelerator"]
    assert "script" not in dict(tags)
    assert "&lt;script&gt;alert(&#34;é&#34;)" in page


@pytest.mark.parametrize("destination", ["int8.tflite", "npu.toml"])
def test_the_page_never_replaces_an_input(destination, command, folder):
    before = (folder / destination).read_bytes()
    assert command(f"simulate int8.tflite --target npu.toml --report {destination}")[0] == 1
    assert (folder / destination).read_bytes() == before


def test_the_other_commands_take_a_target(command):
    status, _, err = command("run int8.tflite --data x.npy --device ethos-u55")
    assert (status, "note: the CPU ran 1 REVERSE_V2: ethos-u55 has no REVERSE_V2" in err) == (0, True)
    (violation,) = json.loads(command("inspect int8.tflite --target ethos-u55 --json")[1])["violations"]
    assert "ethos-u55 has no REVERSE_V2" in violation
    line = "compare float.tflite int8.tflite --data x.npy --no-layers --json --device"
    on_npu, on_cpu = (json.loads(command(f"{line} {device}")[1]) for device in ("npu.toml", "cpu"))
    assert on_npu["device"] == "npu.toml"
    assert on_npu["models"][0]["outputs"] == on_cpu["models"][0]["outputs"]
    assert command("simulate int8.tflite --target gpu")[0] == 2
