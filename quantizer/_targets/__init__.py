"""What each consumer of a model accepts, as data. The planner, the verifier and the simulator all read it."""

from quantizer._targets.loading import BUILT_IN, is_target, load_target
from quantizer._targets.placement import TargetViolation, host_violation, obstacle_to, violation_of
from quantizer._targets.profile import Costs, Rules, Target

__all__ = [
    "BUILT_IN",
    "Costs",
    "Rules",
    "Target",
    "TargetViolation",
    "host_violation",
    "is_target",
    "load_target",
    "obstacle_to",
    "violation_of",
]
