import pytest

import quantizer
from quantizer._algorithms.candidate import Candidate, build
from quantizer._numerics import DType, QParams
from quantizer._planning import precisions_for, solve
from tests.support.judges import Parsed, worst_sqnr
from tests.support.net import Net
from tests.support.planning import calibrated, quantize_fast


def test_a_request_wins_in_both_directions():
    net = Net()
    model = net.build(net.dense(net.layer_norm(net.dense(net.input(4, 32), 32)), 8))
    graphs, plan = calibrated(model, net.samples())
    first, *norm, last = graphs.nodes()
    plan.requested = dict.fromkeys(norm, (DType.INT8, "asked"))
    plan.requested |= {first: (DType.INT16, "asked"), last: (DType.FLOAT32, "asked")}
    content = build(Candidate(graphs, plan)).content
    parsed = Parsed(content)
    assert [layer.inputs[0].type for layer in parsed.all("FULLY_CONNECTED")] == ["int16", "float32"]
    assert parsed.one("RSQRT").inputs[0].type == "int8"
    assert worst_sqnr(model, content, net.samples()) > 20


def test_an_impossible_request_names_the_operator():
    net = Net()
    graphs, plan = calibrated(net.build(net.op("SIN", net.input(1, 8))), net.samples())
    (sine,) = graphs.nodes()
    assert precisions_for(sine, plan) == [DType.FLOAT32]
    plan.requested[sine] = DType.INT8, "asked"
    with pytest.raises(quantizer.ModelError, match=r"SIN.*cannot be int8.*no int8 kernel"):
        solve(graphs, plan)


def test_given_weight_scales_are_used_and_clip_at_127():
    net = Net()
    graphs, plan = calibrated(net.build(net.dense(net.input(1, 64), 2)), net.samples())
    plan.weight_params[next(graphs.nodes())] = QParams.of(DType.INT8, [2**-10, 2**-12])
    weights = Parsed(build(Candidate(graphs, plan)).content).one("FULLY_CONNECTED").inputs[1]
    assert list(weights.scales) == [2**-10, 2**-12]
    assert (weights.value.min(), weights.value.max()) == (-127, 127)


def test_a_fresh_plan_solves_to_the_same_result():
    net = Net()
    graphs, plan = calibrated(net.build(net.op("SQRT", net.input(1, 50))), net.samples())
    plan.warnings.append("from before")
    solve(graphs, plan)
    assert [warning.code for warning in plan.warnings[1:]] == ["nan-in-float-model"]
    again = plan.fresh()
    assert (again.warnings, again.stored) == (["from before"], {})
    solve(graphs, again)
    assert again == plan


def with_recipe(*rules, **options):
    net = Net()
    first = net.dense(net.input(2, 64, name="x"), 64, name="first")
    flat = net.op("TRANSPOSE", net.op("TANH", first, name="squashed"), [0, 1], name="same")
    wave = net.op("SIN", net.dense(flat, 64, name="second"), name="wave")
    halves = net.op("SLICE", net.dense(wave, 8, name="third"), [0, 0], [2, 4], name="half")
    model, samples = net.build(halves), net.samples()
    recipe = {"version": 1, "rule": list(rules)}
    result = quantize_fast(model, samples, recipe=recipe, **options)
    return Parsed(result.to_bytes()), result.report, worst_sqnr(model, result.to_bytes(), samples)


@pytest.mark.parametrize("default", ["int8", "w8"])
def test_a_recipe_mixes_schemes_by_layer(default):
    parsed, _, fidelity = with_recipe(
        {"name": "first", "type": "int16", "granularity": "layer"},
        {"name": "second", "type": "w4", "block_size": 32},
        {"name": "third", "type": "uint8"},
        scheme=default,
    )
    layers = parsed.all("FULLY_CONNECTED")
    assert [(each.inputs[0].type, each.inputs[1].type) for each in layers] == [
        ("int16", "int8"),
        ("float32", "int4"),
        ("uint8", "uint8"),
    ]
    assert len(layers[0].inputs[1].scales) == 1
    assert fidelity > 15


def test_a_layer_that_is_left_to_the_host_may_have_its_schemes():
    net = Net()
    model = net.build(net.op("EXP", net.dense(net.input(1, 8), 8, name="dense"), name="exp"))

    def in_int16(name):
        recipe = {"rule": [{"name": name, "type": "int16"}]}
        return quantize_fast(model, net.samples(), target="nnapi-28", recipe=recipe).to_bytes()

    assert Parsed(in_int16("exp")).reading("int16") == ["EXP"]
    with pytest.raises(quantizer.ModelError, match="nnapi-28 runs only uint8"):
        in_int16("dense")


def test_a_recipe_wins_over_the_fallback():
    parsed, _, _ = with_recipe({"name": ["wave", "third"], "type": "float32"}, fallback="none")
    assert parsed.reading("float32") == ["SIN", "FULLY_CONNECTED"]


@pytest.mark.parametrize(("name", "op"), [("x", "QUANTIZE"), ("first", "FULLY_CONNECTED"), ("half", "SLICE")])
def test_pinned_parameters_are_in_the_file(name, op):
    parsed, _, fidelity = with_recipe({"name": name, "scale": 2**-5, "zero_point": 3})
    assert parsed.all(op)[0].output.params == (2**-5, 3)
    assert len(parsed.requantizations) == 0 and fidelity > 28


@pytest.mark.parametrize("scheme", ["int8", "uint8", "int16x8"])
@pytest.mark.parametrize(
    ("io_type", "scale", "zero_point"), [("int8", 2**-5, 3), ("uint8", 2**-5, 131), ("int16", 2**-12, 0)]
)
def test_a_pin_on_an_input_or_output_is_in_the_type_that_the_caller_sees(scheme, io_type, scale, zero_point):
    net = Net()
    model = net.build(net.dense(net.input(1, 32, name="x"), 8, name="y"))
    recipe = {"rule": [{"name": ["x", "y"], "scale": scale, "zero_point": zero_point}]}
    content = quantize_fast(model, net.samples(), scheme=scheme, io_type=io_type, recipe=recipe).to_bytes()
    ends = [*Parsed(content).inputs, *Parsed(content).outputs]
    assert [(end.type, *end.params) for end in ends] == [(io_type, scale, zero_point)] * 2
    assert worst_sqnr(model, content, net.samples()) > 30


def test_two_pins_on_tied_tensors_get_a_conversion_between_them():
    parsed, _, fidelity = with_recipe({"name": "third", "scale": 2**-5}, {"name": "half", "scale": 0.025})
    assert [each.output.params for each in parsed.requantizations] == [parsed.one("SLICE").output.params]
    assert fidelity > 28


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ({"name": "wave", "type": "int8"}, {}, r"int8 at SIN 'wave', but it has no int8 kernel"),
        ({"name": "wave", "type": "w8"}, {}, "no float weights"),
        ({"name": "first", "type": "w8"}, {"target": "micro"}, "micro runs only int8, int16x8"),
        ({"name": "first", "granularity": "channel"}, {"target": "nnapi-30"}, "must be per-tensor"),
        ({"name": "first", "type": "w4", "block_size": 96}, {}, "rows of 64"),
        ({"name": "first", "type": "w8", "block_size": 32}, {}, "only w4 weights come in blocks"),
        ({"name": "squashed", "scale": 0.1}, {}, r"must have others.*fixed"),
        ({"name": "first", "scale": 0.1, "zero_point": 200}, {}, "from -128 to 127"),
        ({"name": "first", "scale": 1e-9}, {}, "a scale of at least"),
        ({"name": "first", "scale": 0.1}, {"scheme": "w8"}, "stays float"),
    ],
)
def test_an_impossible_choice_is_an_error_with_its_cause(rule, options, message):
    with pytest.raises(quantizer.ModelError, match=message):
        with_recipe(rule, **options)


def test_a_pattern_that_sweeps_up_too_much_gets_one_warning():
    parsed, report, _ = with_recipe({"glob": "*", "type": "int16"})
    assert parsed.reading("float32") == ["SIN"] and parsed.reading("int16").count("FULLY_CONNECTED") == 3
    assert (
        len([each for each in report.warnings if "cannot have the recipe's int16" in each and "SIN" in each])
        == 1
    )
