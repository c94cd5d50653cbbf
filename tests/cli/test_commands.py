import json
import shutil
import subprocess
import sys
from functools import cache

import jsonschema
import numpy as np
import pytest
from PIL import Image

import quantizer
from quantizer._cli import main
from tests.support.judges import REFERENCE, ROOT, LiteRT, Parsed
from tests.support.net import Net, pack, unpack

EXAMPLE = ROOT / "calibration"


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def model(tmp_path):
    return shutil.copy(EXAMPLE / "model.tflite", tmp_path / "model.tflite")


@cache
def example_result():
    return quantizer.quantize(EXAMPLE / "model.tflite", EXAMPLE / "data")


@pytest.fixture
def quantized(model, tmp_path):
    example_result().save(tmp_path / "small.tflite")
    return tmp_path / "small.tflite"


def digits():
    paths = sorted((EXAMPLE / "eval").glob("*/*.png"))
    images = [np.float32(Image.open(path))[None, ..., None] / 255 for path in paths]
    return images, [int(path.parent.name) for path in paths]


def test_the_example_quantizes_and_still_reads_digits(cli, model, tmp_path):
    status, out, err = cli("--calib", EXAMPLE / "data", model)
    assert status == 0
    assert all(
        words in out for words in ("80 samples", "0..1", "58.5 kB ->", "10 in int8, 0 in float", " dB")
    )
    assert err == "Calibrating: 80 samples done\n"

    images, labels = digits()
    judges = LiteRT(model.read_bytes()), LiteRT((tmp_path / "model.int8.tflite").read_bytes())
    before, after = (np.array([judge.raw([image])[0].argmax() for image in images]) for judge in judges)
    assert np.mean(before == labels) > 0.9
    assert np.mean(before == after) > 0.97


def test_a_rerun_in_another_process_gives_the_same_bytes(model, quantized, tmp_path):
    command = [
        sys.executable,
        "-m",
        "quantizer",
        model,
        "--calib",
        EXAMPLE / "data",
        "-o",
        tmp_path / "again.tflite",
    ]
    subprocess.run(command, check=True, capture_output=True, cwd=ROOT)
    assert (tmp_path / "again.tflite").read_bytes() == quantized.read_bytes()


def test_json_is_one_object_that_fits_its_schema(cli, model, tmp_path):
    flags = "--json --io-type int8 --output-type uint8 --mean 0 --std 255 --samples 12 --ranges percentile"
    status, out, err = cli(model, "--calib", EXAMPLE / "data", "-o", tmp_path / "o.tflite", *flags.split())
    report = json.loads(out)
    jsonschema.validate(report, json.loads((ROOT / "schema" / "report.schema.json").read_text()))
    assert (status, report["samples"], report["ranges"]) == (0, 12, "percentile")
    assert "mean 0, std 255 (as given)" in err
    parsed = Parsed((tmp_path / "o.tflite").read_bytes())
    assert (parsed.inputs[0].type, parsed.outputs[0].type) == ("int8", "uint8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.tflite --calib {data}", "missing.tflite: No such file"),
        ("{folder}/earlier.tflite --calib {data}", "not a TFLite or Circle model"),
        ("{folder} --calib {data}", "directory"),
        ("{model}", "--calib"),
        ("{model} --calib {folder}/missing", "does not exist"),
        ("{model} --calib {folder}/wrong.npy", "does not fit the input 'image'"),
        ("{model} --calib {data} -o {model}", "replace the input"),
        ("{model} --calib {data} -o {folder}/missing/out.tflite", "does not exist"),
        ("{quantized} --calib {data}", "already quantized"),
        ("optimize {model} -o {model}", "replace the input"),
        ("run {quantized} --data {folder}/wrong.npy", "does not fit"),
    ],
)
def test_a_failure_is_one_line_and_leaves_every_file_as_it_was(
    cli, model, quantized, tmp_path, arguments, cause
):
    (tmp_path / "earlier.tflite").write_text("an earlier result")
    np.save(tmp_path / "wrong.npy", np.ones((3, 5)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    places = {"model": model, "quantized": quantized, "folder": tmp_path, "data": EXAMPLE / "data"}
    words = [word.format(**places) for word in arguments.split()]
    output = [] if "-o" in words or "earlier" in words[0] else ["-o", tmp_path / "earlier.tflite"]

    status, out, err = cli(*words, *output)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ") and cause in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("flags", ["--effort huge", "--mean a,b", "--std 0", "--samples 0", "--unknown"])
def test_wrong_usage_exits_with_2(cli, model, flags):
    assert cli(model, "--calib", EXAMPLE / "data", *flags.split())[0] == 2


def test_errors_are_json_too_and_debug_shows_the_traceback(cli):
    assert "missing.tflite" in json.loads(cli("inspect", "missing.tflite", "--json")[1])["error"]
    with pytest.raises(quantizer.ModelError):
        main(["inspect", "missing.tflite", "--debug"])


def test_help_loads_no_heavy_library():
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import quantizer.__main__"
    out = subprocess.run(
        [sys.executable, "-c", script, "--help"], capture_output=True, text=True, cwd=ROOT
    ).stdout
    assert "--calib" in out
    assert not {"numpy", "ai_edge_litert", "llvmlite", "PIL"} & set(out.split())


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_run_saves_what_the_reference_kernels_compute(cli, quantized, tmp_path, device):
    status, out, _ = cli(
        "run", quantized, "--data", EXAMPLE / "eval", "-o", tmp_path / "o.npz", "--device", device, "--strict"
    )
    judge = LiteRT(quantized.read_bytes(), REFERENCE)
    expected = np.concatenate([judge.raw([image])[0] for image in digits()[0]])
    np.testing.assert_array_equal(np.load(tmp_path / "o.npz")["output_0"], expected, strict=True)
    assert (status, "0..1" in out) == (0, True)


def test_run_reports_what_litert_ran_unless_strict(cli, tmp_path):
    net = Net()
    (tmp_path / "m.tflite").write_bytes(net.build(net.op("SIGN", net.input(1, 8, 8, 1))))
    arguments = "run", tmp_path / "m.tflite", "--data", EXAMPLE / "eval", "--samples", 2
    status, out, err = cli(*arguments, "--json")
    assert (status, json.loads(out)["outputs"][0]["shape"]) == (0, [2, 8, 8, 1])
    assert "LiteRT ran 1 SIGN: no kernel for this operator" in err
    status, _, err = cli(*arguments, "--strict")
    assert (status, "strict mode" in err) == (1, True)


def test_the_plan_and_the_profile_show_the_fused_regions(cli, quantized):
    out = cli("inspect", quantized, "--plan")[1]
    assert "CONV_2D ADD" in out and "MAX_POOL_2D has a kernel of its own" in out
    plan = json.loads(cli("bench", quantized, "--profile", "--json")[1])["plan"]
    (fused,) = [region for region in plan["regions"] if region["operators"] == ["CONV_2D", "ADD"]]
    assert fused["multiply_adds"] == 8 * 8 * 24 * 24
    assert fused["milliseconds"] > 0 and fused["share_of_peak"] > 0


def test_bench_asks_for_a_sample_where_shapes_are_dynamic(cli, tmp_path):
    net = Net()
    (tmp_path / "m.tflite").write_bytes(net.build(net.op("TANH", net.input(1, -1, -1, 1))))
    assert "dynamic shape [1, -1, -1, 1]" in cli("bench", tmp_path / "m.tflite")[2]
    assert cli("inspect", tmp_path / "m.tflite", "--plan", "--data", EXAMPLE / "eval")[0] == 0


def test_bench_reports_its_runs(cli, quantized):
    result = json.loads(cli("bench", quantized, "--json")[1])
    assert result["runs"] >= 5 and 0 < result["best_ms"] <= result["median_ms"]
    assert {operator["backend"] for operator in result["operators"]} == {"generated"}


def test_optimize_says_what_went(cli, tmp_path):
    net = Net()
    (tmp_path / "m.tflite").write_bytes(net.build(net.op("RELU", net.dense(net.input(1, 4), 4))))
    status, out, _ = cli("optimize", tmp_path / "m.tflite", "-o", tmp_path / "o.tflite")
    assert (status, Parsed((tmp_path / "o.tflite").read_bytes()).names) == (0, ["FULLY_CONNECTED"])
    assert "RELU 1 -> 0" in " ".join(out.split())


def test_inspect_shows_layers_marks_and_broken_rules_and_names_stay_text(cli, quantized, tmp_path):
    status, out, _ = cli("inspect", quantized)
    assert (status, "No rule is broken" in out, "int8[1,8,8,24]" in out) == (0, True, True)

    parsed, tampered = Parsed(quantized.read_bytes()), unpack(quantized.read_bytes())
    pooled = tampered.subgraphs[0].tensors[parsed.tensors.index(parsed.one("MAX_POOL_2D").output)]
    pooled.name, pooled.quantization.scale = b"\x1b[2J\xff", [9.0]
    (tmp_path / "bad.tflite").write_bytes(pack(tampered))
    out = cli("inspect", tmp_path / "bad.tflite")[1]
    assert "must have the same parameters" in out and "\x1b" not in out

    net = Net()
    weights = net.op("DEQUANTIZE", net.const(np.ones((4, 4)), "float16"), dtype="float32")
    (tmp_path / "m.tflite").write_bytes(
        net.build(net.layer_norm(net.op("FULLY_CONNECTED", net.input(1, 4), weights, None)))
    )
    layers = {
        layer["operator"]: layer
        for layer in json.loads(cli("inspect", tmp_path / "m.tflite", "--json")[1])["layers"]
    }
    assert layers["DEQUANTIZE"]["marks"] == ["dequantization", "no-fold"]
    assert [layers["DEQUANTIZE"]["inputs"][0][key] for key in ("bytes", "marks")] == [32, ["keep-precision"]]
    assert layers["RSQRT"]["marks"] == ["sensitive"]


def test_compare_answers_in_one_screen_and_in_json(cli, model, quantized, tmp_path):
    arguments = "compare", model, quantized, model, "--data", EXAMPLE / "eval"
    status, out, _ = cli(*arguments, "--report", tmp_path / "r.html")
    assert (status, "noise" in out, "small.tflite" in (tmp_path / "r.html").read_text("utf-8")) == (
        0,
        True,
        True,
    )
    assert max(len(line) for line in out.splitlines() if not line.startswith("Wrote")) <= 100

    result = json.loads(cli(*arguments, "--json", "--device", "litert")[1])
    jsonschema.validate(result, json.loads((ROOT / "schema" / "comparison.schema.json").read_text()))
    images, labels = digits()
    choices = np.array([LiteRT(model.read_bytes()).raw([image])[0].argmax() for image in images])
    itself = result["models"][1]
    assert (itself["top1"], itself["agreement"], itself["outputs"][0]["sqnr_db"]) == (
        100 * np.mean(choices == labels),
        100,
        200,
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--min-sqnr 20 --max-drop 5", 0), ("--min-sqnr 90", 3), ("--max-drop -5", 3), ("--min-sqnr nan", 3)],
)
def test_the_gate(cli, model, quantized, flags, expected):
    status, out, err = cli(
        "compare", model, quantized, "--data", EXAMPLE / "eval", "--no-layers", "--json", *flags.split()
    )
    assert (status, "goal missed" in err, len(json.loads(out)["models"])) == (expected, expected == 3, 1)


def test_a_gate_on_the_drop_cannot_pass_without_labels(cli, model, quantized):
    status, _, err = cli("compare", model, quantized, "--data", EXAMPLE / "eval" / "3", "--max-drop", 5)
    assert (status, "needs labels" in err) == (1, True)


def test_the_default_action_writes_a_report_with_its_reasons(cli, model, tmp_path):
    assert cli(model, "--calib", EXAMPLE / "data", "--report", tmp_path / "r.html")[0] == 0
    page = (tmp_path / "r.html").read_text("utf-8")
    assert all(words in page for words in ("its calibrated range", "from RESHAPE", "data:image/png"))
    assert cli(model, "--calib", EXAMPLE / "data", "--report", model)[0] == 1


def test_a_circle_target_with_a_tflite_name_is_refused_before_the_work(cli, model, tmp_path):
    status, _, err = cli(model, "--calib", "missing", "--target", "circle", "-o", tmp_path / "out.tflite")
    assert status == 2 and "Circle file" in err
