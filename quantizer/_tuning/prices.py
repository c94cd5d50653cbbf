"""One currency for accuracy, time and memory: the amplitude of the noise, as a share of the output's.

Changed answers grow about in proportion to it. So a decibel is worth much at 15 dB, and little at 45.
"""

import math
from dataclasses import dataclass

from quantizer._algorithms.candidate import Built
from quantizer._runtime.footprint import Footprint, footprint
from quantizer._targets.profile import Prices

FREE = Prices(time=0, ram=0, flash=0)
_PAST_FLOAT = 0.1  # What a file pays on top where it is larger than the float one.
_PAST_A_LIMIT = 1e6  # No accuracy makes up for that.


@dataclass(frozen=True)
class Budget:
    """The most bytes that the device has."""

    ram: int | None = None
    flash: int | None = None

    def holds(self, file: Built) -> bool:
        taken = footprint_of(file)
        return not (_excess(taken.ram, self.ram) or _excess(taken.flash, self.flash))


@dataclass(frozen=True)
class Market:
    prices: Prices = FREE
    budget: Budget = Budget()
    float_bytes: int | None = None

    def price(self, taken: Footprint) -> float:
        """Only the difference between two prices means something."""
        prices, budget = self.prices, self.budget
        return (
            prices.time * math.log(taken.milliseconds or 1)
            + prices.ram * math.log(max(taken.ram, 1))
            + prices.flash * math.log(taken.flash)
            + _PAST_FLOAT * _excess(taken.flash, self.float_bytes) * (prices != FREE)
            + _PAST_A_LIMIT * (_excess(taken.ram, budget.ram) + _excess(taken.flash, budget.flash))
        )


def footprint_of(file: Built) -> Footprint:
    return footprint(file.model, len(file.content), file.plan.settings.target)


def amplitude(sqnr_db: float) -> float:
    return float(10 ** (-sqnr_db / 20))


def _excess(count: int, limit: int | None) -> float:
    return math.log(count / limit) if limit and count > limit else 0.0
