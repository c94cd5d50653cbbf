"""State that a caller hands from a model's outputs back to its inputs."""

from collections.abc import Mapping
from typing import NamedTuple


class StatePair(NamedTuple):
    """One state in one entry point, by position. A signature may only write it, or only read it."""

    name: str  # The same in every signature that hands this state on.
    output: int | None
    input: int | None


StatePairs = Mapping[str | None, tuple[StatePair, ...]]  # By the key of the entry point.
