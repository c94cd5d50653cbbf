"""What kind of thing an operator does. Rewrites and analyses ask for these, and not for names."""

from enum import Flag, auto


class Trait(Flag):
    NONE = 0

    # Moving values.
    MOVES_DATA = auto()  # Each output value is an input value. Implied by TIED without `mixes_values`.
    RESHAPES = auto()  # The values stay in their order.
    PERMUTES = auto()
    LAYOUT = RESHAPES | PERMUTES  # Each value appears once, and only its place changes.
    TAKES_PARTS = auto()  # Its outputs are pieces of its input.
    READS_SHAPE = auto()  # It never looks at the values.

    # Computing.
    UNARY = auto()
    BINARY = auto()  # With broadcasting.
    ELEMENTWISE = UNARY | BINARY
    COMPARES = auto()
    CLAMPS = auto()
    REDUCES = auto()  # Over the axes that its second input lists.
    SUMS = auto()  # A reduction that adds values up.
    SPATIAL = auto()  # It combines the pixels of each channel of an image.
    MULTIPLIES_MATRICES = auto()  # Convolutions do too. Implied by `weights`.
    RECURRENT = auto()  # It keeps a state in variable tensors, which it reads and writes.

    # What it does to values, and to their errors.
    HOMOGENEOUS = auto()  # It commutes with a positive scale for each channel: f(s * x) = s * f(x).
    KEEPS_LEVEL = auto()  # Monotonic in magnitude: a louder input gives a larger result.
    ARITHMETIC = auto()  # It can compute coordinates. Unlike a curve, it hides no error of its input.
    BLENDS = auto()  # It adds, scales or averages, and its result is of the order of its inputs.
    TAKES_LARGEST = auto()  # It ignores values that lie below the others.
    PERIODIC = auto()
    GIVES_WHOLE_NUMBERS = auto()

    # Its quantized kernels.
    INTERPOLATES_IN_INT16 = auto()  # It spreads 512 straight segments over its input's range.
    NO_BETTER_IN_INT16 = auto()
    IGNORES_SCALES = auto()  # It computes on the integers as they are.
    TAKES_QUANTIZED_CONSTANT = auto()  # Among data operands that are otherwise float.
    TAKES_BLOCKS = auto()  # Of int4 weights.
