"""Takes the regions that a rule raised as a precaution back to the scheme's type.

Only those whose loss shows on any sample. The other rules guard against inputs that calibration may lack.
"""

from functools import partial

from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._planning.support import target_refusal
from quantizer._reasons import Cause


def narrow(candidate: Candidate, context: Context, *, cause: Cause) -> Applied:
    plan, dtype = candidate.solved(), candidate.plan.settings.scheme.activations
    nodes = [node for node, reason in plan.reasons.items() if reason.cause is cause]
    if not nodes or any(target_refusal(node, dtype, plan) for node in nodes):
        return Applied(None)
    plan = candidate.plan.fresh()
    plan.requested |= dict.fromkeys(nodes, (dtype, "more bits would not pay"))
    return Applied(Candidate(candidate.model, plan))


NARROW_ISLANDS = [
    Algorithm("narrow normalizations", partial(narrow, cause=Cause.NORMALIZATION)),
    Algorithm("narrow sums of exponentials", partial(narrow, cause=Cause.EXPONENTIALS)),
]
