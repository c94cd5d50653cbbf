"""Rewrites that let a target run more of a float model."""

from quantizer._passes.targeting.choosing import rewrite_for_integers, rewrite_for_target
from quantizer._passes.targeting.merging import merge_as_compiler
from quantizer._passes.targeting.shapes import misshapen, sized_while_running, write_static_shapes

__all__ = [
    "merge_as_compiler",
    "misshapen",
    "rewrite_for_integers",
    "rewrite_for_target",
    "sized_while_running",
    "write_static_shapes",
]
