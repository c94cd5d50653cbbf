"""Gives a layer's weights one scale in place of one for each channel.

A channel's scale takes 12 bytes of the file for its weights and 12 for its bias. In tflite-micro, that of a
FULLY_CONNECTED also takes 8 bytes of RAM.
"""

import math
from functools import partial

import numpy as np

from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._graph import Use
from quantizer._ops import definition_of

_ALIKE = 2.0  # One scale then raises the noise of a layer's weights by at most this factor.


def share_scales(candidate: Candidate, context: Context, *, are_dense: bool, most_noise: float) -> Applied:
    if candidate.plan.settings.granularity:  # The user has chosen.
        return Applied(None)
    plan, chosen = candidate.solved(), []
    for node in plan.types:
        roles = definition_of(node).weights
        if roles and (node.op == "FULLY_CONNECTED") == are_dense and node not in plan.choices.granularities:
            squares = np.square(plan.reads[Use(node, roles.position)].params.scales)
            chosen += [node] * bool(len(squares) > 1 and squares.max() <= most_noise * squares.mean())
    if not chosen:
        return Applied(None)
    plan = candidate.plan.fresh()
    plan.choices.granularities.update(dict.fromkeys(chosen, "layer"))
    return Applied(Candidate(candidate.model, plan))


# Where it costs too much for all layers of a kind, it may still pay for those whose channels are alike.
PER_TENSOR_SCALES = [
    Algorithm(
        f"per-tensor scales for {which}{kind}", partial(share_scales, are_dense=dense, most_noise=noise)
    )
    for kind, dense in (("dense layers", True), ("convolutions", False))
    for which, noise in (("", math.inf), ("some ", _ALIKE))
]
