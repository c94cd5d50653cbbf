"""Rotation as in QuaRot (Ashkboos et al., 2024): no channel of a transformer stays an outlier."""

from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._numerics import DType
from quantizer._passes.norm_gains import fold_gains, put_gains_last
from quantizer._passes.rotation import ROTATED, rotate
from quantizer._planning.language import head_weights
from quantizer._planning.plan import WeightFormat

_BLOCKS = (64, 16)


def rotate_channels(candidate: Candidate, context: Context) -> Applied:
    candidate = candidate.copy()
    model, plan = candidate.model, candidate.plan
    heads = head_weights(model)
    if not (block := next((each for each in _BLOCKS if all(w.shape[1] % each == 0 for w in heads)), 0)):
        return Applied(None)
    put_gains_last(model)
    # The last gain has the worst outliers, and the rows of the head would inherit them.
    fold_gains(model, {weights.buffer for weights in heads if weights.buffer})
    exact = WeightFormat(DType.FLOAT16 if "fp16" in plan.settings.target.schemes else DType.INT8)
    plan.requested_weights |= dict.fromkeys(rotate(model, block), exact)
    return Applied(candidate if any(node.name.endswith(ROTATED) for node in model.nodes()) else None)


HADAMARD_ROTATION = Algorithm("Hadamard rotation", rotate_channels)
