"""Gives each fused recurrent operator a form that the target can run in integers."""

from quantizer._passes.recurrent.choosing import lower_recurrent, unrolling_notices

__all__ = ["lower_recurrent", "unrolling_notices"]
