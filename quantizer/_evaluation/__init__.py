"""How far a quantized model is from the float one, where the loss arises, and what to do about it."""

from quantizer._evaluation.keeping import SampleKeeper
from quantizer._evaluation.runner import Runner

__all__ = ["Runner", "SampleKeeper"]
