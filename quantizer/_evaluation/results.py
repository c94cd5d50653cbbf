"""What a comparison finds. Rates are in percent, and an SQNR of 200 dB means no difference."""

from dataclasses import dataclass, field
from typing import Literal

Interval = tuple[float, float]  # At 95%.


@dataclass(frozen=True, kw_only=True)
class Estimate:
    value: float
    interval: Interval | None  # One sample gives none.


@dataclass(frozen=True, kw_only=True)
class Errors:
    sqnr_db: float
    cosine: float
    mean_error: float
    max_error: float


@dataclass(frozen=True, kw_only=True)
class WeakSlice(Errors):
    """A part of an output that is far worse than the whole."""

    axis: int
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class BoxFigures:
    """A detector's boxes, with the float model's confident ones as the truth."""

    head: str  # What the outputs were recognized as.
    float_boxes: int
    map50: float
    sqnr_db: float  # Of the scores and the overlaps, at the anchors that are not empty.
    map50_interval: Interval | None = None


@dataclass(frozen=True, kw_only=True)
class TokenFigures:
    """How well a language model tells each next token of the data."""

    count: int
    float_perplexity: float
    perplexity: float
    rise: float  # In percent.
    rise_interval: Interval | None


@dataclass(frozen=True, kw_only=True)
class JudgedOutput:
    """What the summary and `compare` both tell of an output."""

    name: str
    signature: str | None
    sqnr_db: float
    kind: str = "values"  # Or probabilities, logits, confidences or tokens, which have the next two figures.
    agreement: float | None = None
    kl: float | None = None
    in_front_of: str | None = None
    least_sqnr_db: float | None = None  # Of the whole, and of each slice that its figure would hide.
    worst_sample: str | None = None
    worst_sqnr_db: float | None = None
    sqnr_interval: Interval | None = None
    boxes: BoxFigures | None = None  # The same for each output that a detector's boxes are read from.
    tokens: TokenFigures | None = None


@dataclass(frozen=True, kw_only=True)
class OutputErrors(JudgedOutput, Errors):
    """An output, or the tensor in front of a selection. The cosine is the mean over the samples."""

    weak_slices: list[WeakSlice]
    ruin: str | None = None  # What was lost, if the output no longer does its job.


@dataclass(frozen=True, kw_only=True)
class Histogram:
    """Of the float values, from `low` to `high`. The end bins also hold whatever lies beyond."""

    low: float
    high: float
    counts: list[int]


@dataclass(frozen=True, kw_only=True)
class LayerErrors:
    """The three effects are the SQNR of the outputs if that alone were quantized."""

    name: str
    float_name: str
    operator: str
    type: str
    depth: int
    reason: str
    accumulated_sqnr_db: float
    own_sqnr_db: float | None
    effect_db: float | None
    weights_effect_db: float | None
    activation_effect_db: float | None
    cause: Literal["weights", "activation"] | None
    clipped: float | None
    codes_used: float | None
    range: tuple[float, float] | None
    histogram: Histogram | None


@dataclass(frozen=True, kw_only=True)
class DrawnBox:
    corners: list[float]  # Left, top, right and bottom, as fractions of the picture.
    name: str
    score: float | None
    differs: bool  # The other model has no such box.


@dataclass(frozen=True, kw_only=True)
class View:
    """What one model makes of a sample, or what its labels say, to be drawn over its picture."""

    title: str
    overlay: str | None = None  # A PNG as a data URL.
    boxes: list[DrawnBox] = field(default_factory=list)
    points: list[tuple[float, float]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class WorstSample:
    label: str
    sqnr_db: float
    thumbnail: str | None  # A PNG as a data URL.
    note: str | None = None  # What it lost in the model's task.
    picture: str | None = None  # A larger JPEG, if there are views.
    views: list[View] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ErrorOverTime:
    """One output of a model with state. Each figure is of all sequences, from its step up to the next one."""

    name: str
    signature: str | None
    steps: list[int]
    sqnr_db: list[float]


@dataclass(frozen=True, kw_only=True)
class ModelFigures:
    """A task's figures are against the labels, or else against the float model's results."""

    name: str
    bytes: int
    latency_ms: float
    top1: float | None = None
    top5: float | None = None
    metric: float | None = None
    map50: float | None = None
    map: float | None = None  # Over the IoUs from 0.5 to 0.95.
    miou: float | None = None
    pck: float | None = None
    recall1: float | None = None
    neighbour_recall: float | None = None
    cosine: float | None = None
    psnr: float | None = None  # In dB.
    perplexity: float | None = None
    intervals: dict[str, Interval] = field(default_factory=dict)  # By the name of the figure.


@dataclass(frozen=True, kw_only=True)
class QuantizedFigures(ModelFigures):
    """`drop` is in the main figure, with a paired interval. Of a perplexity, it is the rise in percent.

    Layers are ranked by their effect.
    """

    outputs: list[OutputErrors]
    agreement: float | None = None
    kl: float | None = None  # Of a language model, in nats for each token.
    drop: float | None = None
    drop_interval: tuple[float, float] | None = None
    worst_samples: list[WorstSample] = field(default_factory=list)
    layer_samples: int = 0
    layers: list[LayerErrors] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    over_time: list[ErrorOverTime] = field(default_factory=list)
    against_float: dict[str, Estimate] = field(default_factory=dict)  # With its results as the truth.
