import json
import math
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest

import quantizer
from quantizer._numerics import DType, QParams
from quantizer._targets import BUILT_IN, load_target
from tests.support.judges import ROOT

PROFILES = ROOT / "quantizer" / "_targets" / "profiles"
VERSION_1 = Path(__file__).with_name("data") / "version_1.toml"


def load_text(tmp_path, text, name="npu.toml"):
    (tmp_path / name).write_text(text)
    return load_target(tmp_path / name)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_profile_passes_as_a_users_own(name, tmp_path):
    text = (PROFILES / f"{name}.toml").read_text()
    own, built_in = load_text(tmp_path, text, f"{name}.toml"), load_target(name.upper())
    assert own.memory.is_limit == ("\ncapacity" in text) and not built_in.memory.is_limit
    assert replace(own, memory=replace(own.memory, is_limit=False)) == built_in


def test_every_profile_is_listed_and_fits_the_schema():
    assert {path.stem for path in PROFILES.iterdir()} == set(BUILT_IN)
    validator = jsonschema.Draft202012Validator(
        json.loads((ROOT / "schema" / "target.schema.json").read_text())
    )
    for path in (*PROFILES.iterdir(), VERSION_1):
        validator.validate(tomllib.loads(path.read_text()))
    assert not validator.is_valid({"operators": {"ADD": {"max_rnak": 4}}})


def test_built_in_profiles_load_without_pydantic():
    code = (
        "import sys, quantizer._targets as t; t.load_target('nnapi-31'); sys.exit('pydantic' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_version_1_file_extends_a_built_in_one():
    target = load_target(VERSION_1)
    assert (target.name, target.host, target.unverified) == ("my NPU", "micro", ("costs",))
    assert (target.costs.macs, target.costs.clock_mhz, target.defaults.fallback) == (256, 500, "none")
    assert (target.costs.steps["ADD"], target.costs.steps["MUL"]) == (2, 3)
    assert target.rules("SOFTMAX") is None
    conv = target.rules("CONV_2D")
    assert (conv.max_stride, conv.max_padded_stride, conv.per_channel) == (2, math.inf, ("int8",))
    assert conv.requires == ("constant_scalars", "no_groups")
    assert target.rules("SQRT").fixed_params(DType.INT8) == QParams.of(DType.INT8, 0.5, -128)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, line_end, tmp_path):
    text = "# Café\n" + VERSION_1.read_text()
    for old, new in (("[costs]", "[Costs]"), ("CONV_2D", "conv_2d"), ("ADD", "add"), ('"int8"', '"INT8"')):
        text = text.replace(old, new)
    text = text.replace("extends", "Extends").replace("ethos-u55", "Ethos-U55").replace('first"', 'First"')
    (tmp_path / "NPU.TOML").write_bytes(text.replace("\n", line_end).encode(encoding))
    loaded = load_target(str(tmp_path / "NPU.TOML"))
    assert vars(loaded) | {"extends": "ethos-u55"} == vars(load_target(VERSION_1))


def test_a_profile_extends_a_file_beside_it(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "edgetpu"\ncosts.macs = 64')
    target = load_text(tmp_path, 'extends = "base.toml"\nmemory.capacity = 100')
    assert (target.name, target.costs.macs, target.memory.capacity, target.host) == ("npu", 64, 100, "litert")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "has version 2, and only 1 is read"),
        ("schemes = [", "is not valid TOML"),
        ("x = " + "[" * 5000, "is not valid TOML"),
        ("operators.ADD.max_rnak = 4", "operators.ADD.max_rnak: there is no such key"),
        ("operators.CONV2D = {}", "no operator 'CONV2D'; did you mean CONV_2D"),
        ("costs.steps.ADDD = 1", "no operator 'ADDD'; did you mean ADD"),
        ('operators.ADD.types = ["int7"]', "operators.ADD.types.0: input should be 'float32'"),
        ('costs.macs = "many"', "costs.macs: input should be a valid number"),
        ("costs.macs = 0", "costs.macs: input should be greater than"),
        ("costs.macs = nan", "costs.macs"),
        ("costs.macs = 1\nCOSTS.macs = 2", "sets costs twice"),
        ("operators = 3", "operators: input should be an object"),
        ('operators.MEAN.unset_options = ["keepdims"]', "no option 'keepdims'; did you mean keep_dims"),
        ("# Nothing yet.", "has no operators"),
        ('schemes = ["uint8"]', "defaults.scheme, int8, is not among schemes"),
        ('extends = "npu.toml"', "extends itself"),
        ('extends = "ethos"', "extends: target must be one of litert, micro"),
        ('extends = "gone.toml"', "cannot read .*gone.toml"),
        ("#" * 1_000_001, "larger than the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_profile_is_refused_with_its_cause(text, message, tmp_path):
    with pytest.raises(quantizer.OptionError, match=message):
        load_text(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "like"),
    [
        ('format = "circle"\nunlisted_operators = true', "circle"),
        ('extends = "litert"\nformat = "circle"', "circle"),
        ('extends = "circle"', "circle"),
        ('extends = "circle"\nformat = "tflite"', "litert"),
    ],
)
def test_a_profile_without_a_table_of_kernels_has_those_of_its_format(text, like, tmp_path):
    (tmp_path / "own.toml").write_text(text)
    assert load_target(tmp_path / "own.toml").kernels == load_target(like).kernels


def test_a_profile_can_change_one_fact_about_its_kernels(tmp_path):
    (tmp_path / "own.toml").write_text(
        'extends = "circle"\nformat = "circle"\nkernels.wrong_in_uint8 = ["add"]'
    )
    kernels = load_target(tmp_path / "own.toml").kernels
    assert (kernels.wrong_in_uint8, kernels.per_channel_uint8) == (("ADD",), True)
