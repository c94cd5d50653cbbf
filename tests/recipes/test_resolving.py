"""What the rules of a recipe select."""

import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

import quantizer
from quantizer._passes import legalization, prepare_for_quantizing
from quantizer._passes.driver import run_passes
from quantizer._pipeline.optimize import evaluate_constant
from quantizer._pipeline.recipes import Recipe
from quantizer._text import shorten
from tests.support.judges import ROOT
from tests.support.net import Net
from tests.support.recipes import named_net

VERSION_1 = Path(__file__).with_name("version1.toml")
POOL = "model/pool/Mean;model/pool/reduction_indices"
MODEL = named_net()[1]


def graphs_of(content):
    original = quantizer.load(content)._file.module
    prepared = original.copy()
    prepare_for_quantizing(prepared, evaluate_constant, for_int16=False)
    run_passes(prepared, [legalization.lower_for_int16])
    return original, prepared


def choices_of(source, content=MODEL):
    choices = Recipe(source).choices(*graphs_of(content))
    fields = {key: value for key, value in vars(choices).items() if value and key != "named"}
    return {key: {part.name: choice for part, choice in value.items()} for key, value in fields.items()}


def selected(content=MODEL, **selectors):
    return list(choices_of({"rule": [{**selectors, "type": "int16"}]}, content)["types"])


def test_a_file_of_version_1_is_read_and_fits_the_schema():
    assert choices_of(VERSION_1) == {
        "types": {"block/conv[0]": "int16", "block/conv[1]": "float32"},
        "granularities": {"logits": "layer"},
        "ranges": {"stem/relu": "percentile"},
        "pins": {"image": (0.03125, -5, "input")},
    }
    schema = json.loads((ROOT / "schema" / "recipe.schema.json").read_text())
    jsonschema.validate(tomllib.loads(VERSION_1.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"rule": [{"name": "a", "type": "int7"}]}, schema)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("case", [str, str.upper, str.title])
def test_encodings_line_ends_and_letter_case_do_not_matter(tmp_path, encoding, case):
    text = case("# Café\n" + VERSION_1.read_text()).replace("\n", "\r\n")
    (tmp_path / "r.toml").write_bytes(text.encode(encoding))
    assert choices_of(tmp_path / "r.toml") == choices_of(VERSION_1)


@pytest.mark.parametrize(
    ("selectors", "names"),
    [
        ({"name": "stem/conv"}, ["stem/relu"]),
        ({"name": "stem/norm"}, ["stem/relu"]),
        ({"name": "block/conv[0]"}, ["block/conv[0]"]),
        ({"name": shorten(POOL, 24)}, [POOL]),
        ({"name": "logits_int8"}, ["logits"]),
        ({"name": "logits_key"}, ["logits"]),
        ({"name": ["logits", "stem/relu"]}, ["stem/relu", "logits"]),
        ({"glob": "block/conv[1]"}, ["block/conv[1]"]),
        ({"glob": "[bl]*"}, ["block/conv[0]", "block/conv[1]", "logits"]),
        ({"glob": "*/conv"}, ["stem/relu"]),
        ({"operator": ["mean", "FullyConnected"]}, [POOL, "logits"]),
        ({"operator": "CONV_2D", "glob": "s*"}, ["stem/relu"]),
    ],
)
def test_selectors(selectors, names):
    assert selected(**selectors) == names


def test_a_layer_that_is_rewritten_is_selected_whole():
    net = Net()
    x = net.input(1, 4)
    content = net.build(net.op("SQUARED_DIFFERENCE", x, net.dense(x, 4), name="d"))
    assert selected(content, name="d") == selected(content, operator="SQUARED_DIFFERENCE")
    assert selected(content, name="d") == ["d/difference", "d"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"name": "logit"}, r"rule 1: no layer is named 'logit'\. Did you mean 'logits'"),
        ({"name": ["logits", "block/cnov[1]"]}, r"Did you mean 'block/conv\[1\]'"),
        ({"name": "model/pool/Mean"}, f"Did you mean '{POOL}'"),
        ({"name": "block/*"}, "write glob"),
        ({"name": "conv_2d"}, 'operator = "CONV_2D"'),
        ({"name": "gamma"}, "a constant of the layer 'stem/norm'"),
        ({"name": "needless"}, "removed before quantizing"),
        ({"name": "block...]"}, "could be 2 layers"),
        ({"name": "image"}, "--input-type"),
        ({"name": "logits", "occurrence": 2}, "only 1"),
        ({"name": "stem/conv", "scale": 0.1}, "fused into 'stem/relu'"),
        ({"glob": "blok/*"}, "matches no layer"),
        ({"operator": "CONV_3D"}, "Did you mean 'CONV_2D'"),
        ({"operator": "RELU"}, "every RELU is fused"),
        ({"operator": "MEAN", "glob": "block/*"}, "all of its selectors"),
        ({}, "rule 1: it selects nothing"),
        ({"name": "logits", "type": "int7"}, "rule 1: type should be 'int8', .* not 'int7'"),
        ({"name": "logits", "granularty": "layer"}, "Did you mean 'granularity'"),
        ({"name": "logits", "zero_point": 3}, "needs a scale"),
        ({"name": "logits", "scale": float("nan")}, "scale should be"),
        ({"name": "logits", "scale": 0}, "scale should be"),
        ({"name": 3}, "name should be a text"),
    ],
)
def test_a_faulty_rule_is_explained(rule, message):
    with pytest.raises(quantizer.QuantizerError, match=message):
        choices_of({"rule": [{"type": "int16", **rule}]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("version = 2\nnew = 1", "has version 2"),
        ("[rule]\nname = 'a'", r"\[\[rule\]\]"),
        ("[[rule]]\nname = logits", "not valid TOML.*line 2"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ('{"layers": [', "not valid JSON"),
        ('{"layers": [{"dtype": "int16"}]}', "layer 1: it needs name"),
        ('{"layers": [{"names": ["a", "a"], "dtype": "int16"}]}', "'a' is listed twice"),
    ],
    ids=range(8),
)
def test_a_faulty_file_is_explained(tmp_path, text, message):
    (tmp_path / "r").write_text(text)
    with pytest.raises(quantizer.QuantizerError, match=message):
        Recipe(tmp_path / "r")


def test_the_layer_configuration_of_one(tmp_path):
    alternate = {"v2": ["block/conv[0]", "block/conv[1]"], "v3": ["block/conv[0]", "c"]}
    layers = [
        {"name": "logits", "dtype": "uint8", "granularity": "layer"},
        {"names": ["a", "b"], "dtype": "int16", "granularity": "channel", "alternate": alternate},
    ]
    table = {"default_quantization_dtype": "uint8", "default_granularity": "channel", "layers": layers}
    path = tmp_path / "qconf.json"
    path.write_text(json.dumps(table | {"model_path": "m.circle"}))
    assert (Recipe(path).scheme, Recipe(path).granularity) == ("uint8", "channel")
    assert choices_of(path) == {
        "types": {"logits": "uint8", "block/conv[0]": "int16", "block/conv[1]": "int16"},
        "granularities": {"logits": "layer", "block/conv[0]": "channel", "block/conv[1]": "channel"},
    }
    alternate["v3"] = ["stem/relu"]
    with pytest.raises(quantizer.QuantizerError, match="several of its lists"):
        choices_of(table)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_written_recipe_reads_back_whatever_the_names_hold(tmp_path, step):
    names = [
        "a",
        "a",
        "A",
        "",
        "",
        "a*",
        "[a]",
        'q"\\\r\n\0',
        "é\ufeff",
        b"\xff",
        "a_int8",
        "x...y",
        " a",
        "a/b",
    ]
    net = Net()
    x = net.input(1, 4, name="a")
    for name in names:
        x = net.op("TANH", x)
        net.graph.tensors[x.index].name = name
    original, prepared = graphs_of(net.build(net.op("SQUARED_DIFFERENCE", x, 1.0, name="d")))
    types = {node: ("int16", "float32")[at % 2] for at, node in enumerate(list(prepared.nodes())[::-step])}
    base = Recipe({"scheme": "int8", "rule": [{"name": "d", "scale": 0.5}]})
    (tmp_path / "r.toml").write_bytes(base.text_with(types, original, prepared).encode())
    recipe = Recipe(tmp_path / "r.toml")
    choices = recipe.choices(original, prepared)
    assert (choices.types, choices.pins, recipe.scheme) == (
        types,
        base.choices(original, prepared).pins,
        "int8",
    )
