"""From calibrated ranges to a quantized graph: decide everything in a plan, then edit once."""

from quantizer._planning.counts import lower_counts
from quantizer._planning.masks import cut_masks
from quantizer._planning.materialize import materialize
from quantizer._planning.plan import FALLBACKS, IO_TYPES, Plan, Settings, WeightFormat, needs_data
from quantizer._planning.precision import precisions_for
from quantizer._planning.schemes import SCHEMES, Scheme
from quantizer._planning.solve import solve
from quantizer._planning.variances import even_out_variances
from quantizer._planning.verify import Violation, verify
from quantizer._schemes import GRANULARITIES

__all__ = [
    "FALLBACKS",
    "GRANULARITIES",
    "IO_TYPES",
    "SCHEMES",
    "Plan",
    "Scheme",
    "Settings",
    "Violation",
    "WeightFormat",
    "cut_masks",
    "even_out_variances",
    "lower_counts",
    "materialize",
    "needs_data",
    "precisions_for",
    "solve",
    "verify",
]
