"""The figures by which models are compared, as they are printed."""

# By their fields, in the order of the columns. The first that a model has is its main one.
FIGURE_TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "map50": "mAP50",
    "map": "mAP",
    "miou": "mIoU",
    "pck": "PCK",
    "recall1": "recall@1",
    "neighbour_recall": "neighbours",
    "cosine": "cosine",
    "psnr": "PSNR dB",
    "perplexity": "perplexity",
    "agreement": "agreement",  # This and the next are against the float model, which has none.
    "kl": "KL",
}
_DIGITS = {"cosine": 4, "kl": 3}


def margin_text(value: float, interval: tuple[float, float] | None, digits: int = 1) -> str:
    """The longer side of an interval, to follow its figure."""
    return f" ±{max(value - interval[0], interval[1] - value):.{digits}f}" if interval else ""


def drop_words(name: str, amount: str) -> str:
    """Of the figure with that name."""
    if name == "perplexity":
        return f"perplexity rises by {amount}%"
    return f"{FIGURE_TITLES[name]} drops by {amount} points"


def figure_text(name: str, value: float | None, interval: tuple[float, float] | None) -> str:
    digits = _DIGITS.get(name, 1)
    return "" if value is None else f"{value:.{digits}f}{margin_text(value, interval, digits)}"
