"""Reports as single HTML pages. The templates escape everything, so names stay text."""

from __future__ import annotations

import math
from importlib import resources
from typing import TYPE_CHECKING

from quantizer._evaluation.results import ErrorOverTime, Histogram, LayerErrors
from quantizer._reporting import comparison as views
from quantizer._text import printable, shorten

if TYPE_CHECKING:
    import jinja2

    from quantizer._reporting.comparison import Comparison

CHART_WIDTH, CHART_HEIGHT, CHART_TOP_DB = 900, 200, 60


def template(name: str) -> jinja2.Template:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.from_string(resources.files(__package__).joinpath(name).read_text("utf-8"))


def render(comparison: Comparison) -> str:
    return template("report.html").render(
        comparison=comparison,
        views=views,
        shorten=shorten,
        points=_points,
        over_time=_over_time,
        bars=_bars,
        chart={"width": CHART_WIDTH, "height": CHART_HEIGHT, "top": CHART_TOP_DB},
    )


def _points(layers: list[LayerErrors], figure: str) -> list[tuple[float, float, LayerErrors]]:
    """Along the depth of the network."""
    deepest = max(max((layer.depth for layer in layers), default=0), 1)
    return [
        (
            round(CHART_WIDTH * layer.depth / deepest, 1),
            _height(db),
            layer,
        )
        for layer in sorted(layers, key=lambda layer: layer.depth)
        if (db := getattr(layer, figure)) is not None
    ]


def _height(db: float) -> float:
    return round(CHART_HEIGHT * (1 - min(max(db, 0) / CHART_TOP_DB, 1)), 1)


def _over_time(curve: ErrorOverTime) -> str:
    """The points of an SVG line."""
    return " ".join(
        f"{CHART_WIDTH * step / curve.steps[-1]:.1f},{_height(db)}"
        for step, db in zip(curve.steps, curve.sqnr_db, strict=True)
    )


def _bars(histogram: Histogram) -> str:
    """An SVG path, one unit wide for each bin and 20 high. On a log scale, so that outliers show."""
    tallest = math.log1p(max(max(histogram.counts), 1))
    return (
        "M0 20"
        + "".join(f"V{20 * (1 - math.log1p(count) / tallest):.1f}h1" for count in histogram.counts)
        + "V20z"
    )
