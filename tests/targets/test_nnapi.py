"""Each rule, at the level where it changes. The levels are those of LiteRT's delegate and NNAPI's headers."""

from dataclasses import fields

import numpy as np
import pytest

from quantizer._formats import read_model
from quantizer._targets import Rules, load_target, violation_of
from tests.support.net import RELU, VALID
from tests.support.single import Single

LEVELS = range(27, 32)
BOX = (1, 4, 4, 8)
F, U, S, I32, B = "float32", "uint8", "int8", "int32", "bool"
NEVER = 99
ROWS = []  # The first level that takes it, the rule that it breaks just below, its type, and the operator.


def since(level, rule, dtypes, *makers):
    ROWS.extend((level, rule, dtype, make) for dtype in dtypes.split() for make in makers)


def unary(names, *shape, **more):
    return [lambda s, code=code: s.unary(code, *shape, **more) for code in names.split()]


def binary(names, *shape, **more):
    return [lambda s, code=code: s.binary(code, *shape, **more) for code in names.split()]


def reduce(names, shape=BOX, axes=(1, 2), **more):
    return [lambda s, code=code: s.reduce(code, shape, axes, **more) for code in names.split()]


def moving(code, *operands, result=BOX, **more):
    return lambda s: s.op(code, s.x(*BOX), *operands, shape=result, **more)


def computed(code):
    return lambda s: s.op(code, s.x(*BOX), s.indices(2), shape=BOX)


def resize(code, size=8, **more):
    return lambda s: s.resize(f"RESIZE_{code}", 4, size, **more)


def weighted(**more):
    return [lambda s, name=name: getattr(s, name)(**more) for name in ("conv", "depthwise", "dense")]


def join(code, **more):
    return lambda s: s.op(code, s.x(*BOX), s.x(*BOX), shape=(1, 4, 4, 16), **more)


def split(s):
    return s.op("SPLIT", 3, s.x(*BOX), shape=(1, 4, 4, 4), count=2, numSplits=2)


OTHER = {"q": (0.07, 100)}
PADS, BLOCKS = [[0, 0]] * 4, ([2, 2], [[0, 0]] * 2)
COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"

# Operators.
since(
    27, "", f"{F} {U}", *weighted(), *binary("ADD MUL"), join("CONCATENATION", axis=3), moving("RESHAPE", BOX)
)
since(
    27,
    "",
    f"{F} {U} {S}",
    *unary("RELU RELU6 RELU_N1_TO_1 LOGISTIC SOFTMAX HARD_SWISH SPACE_TO_DEPTH DEPTH_TO_SPACE"),
)
since(27, "", f"{F} {U}", lambda s: s.pool("MAX_POOL_2D"), lambda s: s.pool("AVERAGE_POOL_2D", 16, 16))
since(
    27,
    "",
    F,
    *unary("TANH FLOOR L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION"),
    resize("BILINEAR"),
)
since(27, "", F, lambda s: s.op("EMBEDDING_LOOKUP", s.indices(2), s.codes(4, 8), shape=(2, 8)))
since(27, "", U, *unary("DEQUANTIZE", dtype=F))
since(28, "operators", F, *binary("DIV SUB SQUARED_DIFFERENCE"), *reduce("MEAN"), moving("PAD", PADS))
since(
    28,
    "operators",
    f"{F} {U}",
    moving("SQUEEZE", squeezeDims=[0, 1]),
    lambda s: s.transpose(BOX, (0, 2, 1, 3)),
    lambda s: s.strided(BOX, (1, 2, 2, 1)),
)
since(28, "operators", f"{F} {U}", moving("SPACE_TO_BATCH_ND", *BLOCKS), moving("BATCH_TO_SPACE_ND", *BLOCKS))
since(
    29,
    "operators",
    F,
    *unary("ABS COS EXP LOG LOG_SOFTMAX NEG RSQRT SIN SQRT"),
    *binary("POW"),
    *reduce("SUM REDUCE_PROD"),
)
since(
    29,
    "operators",
    f"{F} {U} {S}",
    *binary("MAXIMUM MINIMUM PRELU"),
    *binary(COMPARISONS, dtype=B),
    *unary("LEAKY_RELU"),
    *reduce("REDUCE_MAX REDUCE_MIN"),
)
since(
    29,
    "operators",
    f"{F} {U}",
    moving("ARG_MAX", 3, dtype=I32),
    moving("ARG_MIN", 3, dtype=I32),
    moving("EXPAND_DIMS", 0),
    moving("GATHER", [0]),
    moving("PADV2", PADS),
    moving("SLICE", [0] * 4, BOX),
    moving("TILE", [1] * 4),
    moving("TOPK_V2", 2),
    split,
    resize("NEAREST_NEIGHBOR"),
    lambda s: s.transposed(),
)
since(
    29,
    "operators",
    F,
    lambda s: s.op("SELECT", s.x(*BOX, dtype=B), s.x(*BOX), s.x(*BOX), shape=BOX),
    *unary("CAST", dtype=I32),
    *unary("QUANTIZE", dtype=U),
)
since(29, "operators", B, *binary("LOGICAL_AND LOGICAL_OR"), *unary("LOGICAL_NOT"), moving("REDUCE_ANY", [0]))
since(30, "operators", F, *unary("ELU"), lambda s: s.op("FILL", BOX, s.x(), shape=BOX))
since(30, "operators", f"{F} {S}", join("PACK", axis=0), moving("UNPACK", axis=0), moving("SPLIT_V", [8], 3))
since(
    NEVER,
    "operators",
    f"{F} {S}",
    *unary("GELU SHAPE"),
    *binary("BATCH_MATMUL"),
    moving("MIRROR_PAD", PADS),
    moving("REVERSE_V2", [1]),
)

# Types.
since(29, "types", S, *weighted())
since(
    29,
    "types",
    f"{U} {S}",
    *unary("TANH L2_NORMALIZATION"),
    *binary("SUB"),
    *reduce("MEAN"),
    moving("PAD", PADS),
    resize("BILINEAR"),
)
since(29, "types", U, *binary("SQUARED_DIFFERENCE"))
since(29, "types", S, *unary("DEQUANTIZE", dtype=F))
since(30, "types", S, *binary("SQUARED_DIFFERENCE"), split)
since(30, "types", I32, *binary("ADD SUB MUL"))
since(30, "output_types", F, *unary("QUANTIZE", dtype=S))
since(30, "symmetric_int8", S, lambda s: s.op("DEQUANTIZE", s.x(*BOX, q=(0.1, 3)), shape=BOX, dtype=F))
since(29, "weight_types", F, *weighted(weights={"dtype": S}))
since(29, "hybrid", F, *weighted(weights={"dtype": U}))
since(NEVER, "types", "int16", *weighted(), *binary("ADD"))
since(
    NEVER,
    "types",
    S,
    *unary("ABS EXP LOG RSQRT ELU"),
    *binary("DIV"),
    *reduce("SUM"),
    moving("TILE", [1] * 4),
)
since(NEVER, "output_types", F, moving("ARG_MAX", 3, dtype="int64"))
since(NEVER, "index_types", F, lambda s: s.op("GATHER", s.x(*BOX), s.x(2, dtype="int64"), shape=BOX))

# Parameters.
since(29, "types", S, *weighted(weights={"per_channel": True})[:2])
since(NEVER, "per_channel", S, weighted(weights={"per_channel": True})[2])
since(NEVER, "per_channel", U, *weighted(weights={"per_channel": True}))
since(29, "multiplier_below_one", U, *weighted(q=(0.0004, 128)), *binary("MUL", q=(0.002, 128)))
since(29, "same_scale", U, join("CONCATENATION", axis=3, **OTHER))
since(29, "operators", U, *binary("MAXIMUM MINIMUM", **OTHER))
since(
    NEVER,
    "same_scale",
    U,
    *unary("RELU RELU6", **OTHER),
    *reduce("MEAN", **OTHER),
    moving("RESHAPE", BOX, **OTHER),
)
since(NEVER, "fixed_output", f"{U} {S}", *unary("SOFTMAX LOGISTIC TANH L2_NORMALIZATION", q=(1 / 255, 0)))

# Options, shapes and versions.
since(29, "max_dilation", F, *weighted(dilation=2)[:2])
since(29, "max_window_area", U, lambda s: s.pool("AVERAGE_POOL_2D", 17, (16, 17), padding=VALID))
since(27, "", F, lambda s: s.pool("AVERAGE_POOL_2D", 17, 17, padding=VALID))
since(29, "ranks", F, *unary("SOFTMAX L2_NORMALIZATION", 2, 3, 4))
since(29, "square_output", F, resize("BILINEAR", (8, 12)))
since(29, "explicit_squeeze", F, moving("SQUEEZE"))
since(29, "max_version", U, *binary("MUL", version=3))
since(
    30,
    "unset_options",
    F,
    lambda s: s.dense(keepNumDims=True),
    *(
        resize(code, **{option: True})
        for code in ("BILINEAR", "NEAREST_NEIGHBOR")
        for option in ("alignCorners", "halfPixelCenters")
    ),
)
since(
    NEVER,
    "max_version",
    F,
    lambda s: s.dense(version=6),
    lambda s: s.conv(version=6),
    lambda s: s.depthwise(version=4),
    *binary("ADD", version=3),
)
since(
    NEVER,
    "max_rank",
    F,
    *binary("ADD SUB MUL DIV", 1, 2, 2, 2, 2),
    moving("RESHAPE", [1, *BOX], result=(1, *BOX)),
)
since(NEVER, "ranks", F, *unary("SOFTMAX", 1, 2, 2, 2, 2))
since(NEVER, "constant_inputs", F, *map(computed, ("RESHAPE", "TRANSPOSE", "RESIZE_BILINEAR", "TOPK_V2")))
since(NEVER, "bias", F, lambda s: s.op("CONV_2D", s.x(*BOX), np.ones((8, 1, 1, 8)), shape=BOX))
since(NEVER, "no_groups", F, lambda s: s.conv(groups=2))
since(NEVER, "no_activation", F, join("CONCATENATION", fusedActivationFunction=RELU))
since(NEVER, "no_scalars", F, *reduce("MEAN SUM", (4,), (0,), keep=False), moving("GATHER", 0))
since(NEVER, "no_crops", F, moving("BATCH_TO_SPACE_ND", [2, 2], [[0, 1], [0, 0]]))
since(NEVER, "no_broadcast", F, lambda s: s.op("SELECT", s.x(1, dtype=B), s.x(*BOX), s.x(*BOX), shape=BOX))
since(NEVER, "constant_scalars", F, *binary("MAXIMUM", other=()))
since(NEVER, "not_last_axis", F, join("PACK", axis=-1), moving("UNPACK", axis=3))
since(NEVER, "no_int32_activation", I32, *binary("ADD SUB MUL", fusedActivationFunction=RELU))
since(NEVER, "no_empty_axes", F, lambda s: s.pad("PAD", (1, 0, 4, 8), (0, 1, 1, 0)))
since(NEVER, "no_empty_axes", F, moving("SPLIT_V", [0, 8], 3, result=(1, 4, 4, 0), count=2))
since(NEVER, "output_types", S, lambda s: s.dense(dtype="int16"), *unary("SOFTMAX", dtype="int16"))
since(NEVER, "ranks", F, *reduce("REDUCE_MAX REDUCE_MIN", (), ()))
since(29, "operators", F, *reduce("REDUCE_MAX REDUCE_MIN", (4,), (0,), keep=False))


def with_bias_scale(factor):
    def make(s):
        bias = s.net.const(np.zeros(8), I32, q=(0.05 * 0.01 * factor,))
        return s.op("FULLY_CONNECTED", s.x(1, 16), s.weights((8, 16))[0], bias, shape=(1, 8))

    return make


since(27, "", U, with_bias_scale(1 + 5e-7))
since(NEVER, "bias_scale", U, with_bias_scale(1 + 2e-6))


def node_of(dtype, make):
    single = Single(dtype)
    (node,) = read_model(single.build(make(single))).nodes()
    return node


@pytest.mark.parametrize(
    ("first", "rule", "dtype", "make"), ROWS, ids=lambda value: "" if callable(value) else None
)
def test_a_rule_holds_up_to_its_level(first, rule, dtype, make):
    node = node_of(dtype, make)
    violations = {level: violation_of(load_target(f"nnapi-{level}"), node) for level in LEVELS}
    assert [level for level in LEVELS if not violations[level]] == [
        level for level in LEVELS if level >= first
    ], node
    if rule:
        violation = violations[min(first - 1, LEVELS[-1])]
        assert (violation.rule, bool(violation.problem), bool(violation.remedy)) == (rule, True, True)


@pytest.mark.parametrize("level", LEVELS)
def test_every_change_in_the_profiles_has_a_row(level):
    now, before = load_target(f"nnapi-{level}"), level > 27 and load_target(f"nnapi-{level - 1}")
    tested = {(node_of(dtype, make).op, rule) for first, rule, dtype, make in ROWS if first == level}
    for op, rules in now.operators.items():
        old = before and before.rules(op)
        if not old:
            assert {(op, ""), (op, "operators")} & tested, op
            continue
        lifted = {
            field.name for field in fields(Rules) if getattr(old, field.name) != getattr(rules, field.name)
        }
        lifted = lifted - {"requires"} | set(old.requires) - set(rules.requires)
        # The others come with a new type, or are set for every operator and matter only to layers.
        lifted -= {
            "fixed_output",
            "per_channel",
            "hybrid",
            "weight_types",
            *["same_scale"] * rules.same_scale,
        }
        assert {(op, rule) for rule in lifted} <= tested
