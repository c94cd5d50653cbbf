"""How far a quantized model's outputs are from the float model's."""

from quantizer._evaluation.fidelity import SampleKeeper, measure_sqnr

__all__ = ["SampleKeeper", "measure_sqnr"]
