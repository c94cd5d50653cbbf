"""From a target's name or file to its record."""

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from quantizer._errors import OptionError
from quantizer._targets.profile import (
    Costs,
    Cpu,
    Defaults,
    FixedOutput,
    Kernels,
    Memory,
    Partitions,
    Prices,
    Rules,
    Target,
)
from quantizer._text import read_text

BUILT_IN = (
    "litert",
    "micro",
    *(f"nnapi-{level}" for level in range(27, 32)),
    "edgetpu",
    "ethos-u55",
    "ethos-u65",
    "ethos-u85",
    "circle",
)
_FOLDER = Path(__file__).with_name("profiles")
_SIZE_LIMIT = 1_000_000
_LONGEST_CHAIN = 32
_KINDS_OF_STEP = ("ARRAY", "OTHER", "INTERLEAVE", "SOFTMAX_ROW", "GENTLE_PRELU")
_FREE_TEXT = ("extends", "name", "description", "runtime")
_OPERATOR_LISTS = ("extra_operators", "wrong_in_uint8", "right_in_uint8")
_TARGET_OF_FORMAT = {"tflite": "litert", "circle": "circle"}

Table = dict[str, Any]


def load_target(target: str | os.PathLike[str] | Target) -> Target:
    """Takes a built-in name, in any letter case, or the path of a profile."""
    if isinstance(target, Target):
        return target
    path = _locate(target, Path())
    return _built_in(path) if path.parent == _FOLDER else _checked(path)


@cache
def _built_in(path: Path) -> Target:
    """The tests validate these."""
    return _build(_resolve(path, ()))


def is_target(source: object) -> bool:
    """Whether it is a built-in name, or could be the path of a profile."""
    if isinstance(source, str) and source.strip().lower() in BUILT_IN:
        return True
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".toml")


def _locate(target: str | os.PathLike[str], folder: Path) -> Path:
    if not is_target(target):
        raise OptionError(f"target must be one of {', '.join(BUILT_IN)} or a .toml profile, not {target!r}")
    name = os.fspath(target).strip().lower()
    return _FOLDER / f"{name}.toml" if name in BUILT_IN else folder / target


def _checked(path: Path) -> Target:
    from pydantic import TypeAdapter, ValidationError

    table = _resolve(path, ())
    try:
        TypeAdapter(Target).validate_json(json.dumps(table, default=str), strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        cause = "there is no such key" if fault["type"].startswith("unexpected") else fault["msg"].lower()
        raise OptionError(f"profile {path}: {key}: {cause}") from error
    target = _build(table)
    if target.defaults.scheme not in target.schemes:
        raise OptionError(f"profile {path}: defaults.scheme, {target.defaults.scheme}, is not among schemes")
    _check_names(target, path)
    if not (target.operators or target.unlisted_operators):
        raise OptionError(f"profile {path} has no operators: list them, or name a target under `extends`")
    return target


def _build(table: Table) -> Target:
    common = table.get("every_operator", {})
    kinds = {
        "defaults": Defaults,
        "kernels": Kernels,
        "partitions": Partitions,
        "memory": Memory,
        "costs": Costs,
        "cpu": Cpu,
        "prices": Prices,
    }
    parts: Table = {key: kind(**_frozen(table.get(key, {}))) for key, kind in kinds.items()}
    parts["every_operator"] = _rules(common, {})
    parts["operators"] = {op: _rules(common, own) for op, own in table.get("operators", {}).items()}
    return Target(**_frozen(table) | parts)


def _rules(common: Table, own: Table) -> Rules:
    table: Table = common | own | {"requires": [*common.get("requires", ()), *own.get("requires", ())]}
    table["fixed_output"] = {
        name: FixedOutput(**each) for name, each in table.get("fixed_output", {}).items()
    }
    return Rules(**_frozen(table))


def _frozen(table: Table) -> Table:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in table.items()}


def _resolve(path: Path, heirs: tuple[Path, ...]) -> Table:
    """The file's tables laid over those of the profile that it extends."""
    if path.resolve() in heirs or len(heirs) > _LONGEST_CHAIN:
        raise OptionError(f"profile {path} extends itself, or more than {_LONGEST_CHAIN} others in a row")
    text = read_text(path, OptionError, _SIZE_LIMIT)
    try:
        own: Table = _fold_case(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise OptionError(f"profile {path} is not valid TOML: {error}") from error
    if own.setdefault("version", 1) != 1:
        raise OptionError(f"profile {path} has version {own['version']!r}, and only 1 is read")
    own = {"name": path.stem, "description": ""} | own
    if path.parent != _FOLDER and (plain := _TARGET_OF_FORMAT.get(str(own.get("format")))):
        own = _merge({"kernels": asdict(load_target(plain).kernels)}, own)
    # A built-in capacity is that of a typical chip, whose compiler works around it.
    if path.parent != _FOLDER and isinstance(memory := own.get("memory"), dict) and "capacity" in memory:
        memory.setdefault("is_limit", True)
    if not isinstance(parent := own.get("extends"), str):
        return own
    try:
        source = _locate(parent, path.parent)
    except OptionError as error:
        raise OptionError(f"profile {path}: extends: {error}") from error
    return _merge(_resolve(source, (*heirs, path.resolve())), own)


def _merge(base: Table, own: Table) -> Table:
    both = [key for key in own if isinstance(own[key], dict) and isinstance(base.get(key), dict)]
    return base | own | {key: _merge(base[key], own[key]) for key in both}


def _fold_case(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        fold = _operator_name if key in ("operators", "steps") else str.lower
        if twice := [name for name, count in Counter(map(fold, value)).items() if count > 1]:
            raise ValueError(f"it sets {twice[0]} twice, in different letter case")
        return {fold(name): _fold_case(each, name.lower()) for name, each in value.items()}
    if isinstance(value, list):
        return [_fold_case(each, key) for each in value]
    if not isinstance(value, str) or key in _FREE_TEXT:
        return value
    return _operator_name(value) if key in _OPERATOR_LISTS else value.lower()


def _operator_name(name: str) -> str:
    """What follows "CUSTOM:" is matched as it is."""
    kind, colon, custom = name.partition(":")
    return kind.upper() + colon + custom


def _check_names(target: Target, path: Path) -> None:
    """A misspelt operator would fall to the CPU with no word of why, and a misspelt option never count."""
    from ai_edge_litert import schema_py_generated as schema

    def check(kind: str, names: Iterable[str], known: list[str]) -> None:
        for name in names:
            if name not in known and not name.startswith("CUSTOM:"):
                hint = "".join(f"; did you mean {near}?" for near in get_close_matches(name, known, n=1))
                raise OptionError(f"profile {path}: there is no {kind} {name!r}{hint}")

    operators = [*filter(str.isupper, vars(schema.BuiltinOperator)), *load_target("circle").operators]
    check("operator", target.operators, operators)
    for key in _OPERATOR_LISTS:
        check("operator", getattr(target.kernels, key), operators)
    check("operator", target.costs.steps, [*operators, *_KINDS_OF_STEP])
    tables = [kind() for name, kind in vars(schema).items() if name.endswith("OptionsT")]
    options = [re.sub("(?=[A-Z])", "_", field).lower() for table in tables for field in vars(table)]
    for rules in (target.every_operator, *target.operators.values()):
        check("option", rules.unset_options, options)
