"""One pass over text, as samples that are ready to run.

an encoder          each text, padded or cut     [CLS] a text [SEP] [PAD] [PAD]
a language model    all text, cut into windows   | window | window | window | rest
with a KV cache     each window as a sequence    | prefill, decode, decode, ... |
"""

from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import Any

import numpy as np

from quantizer._data.options import tokenizer_files
from quantizer._data.rows import Row
from quantizer._data.samples import Sample, SampleStream
from quantizer._data.text.feeding import Feed
from quantizer._data.text.texts import Text, Texts
from quantizer._data.text.tokenizer import open_tokenizer
from quantizer._errors import DataError
from quantizer._graph import EntryPoint
from quantizer._notices import Notice
from quantizer._numerics import Array
from quantizer._text import counted

_OPEN_TEXT, _OPEN_WINDOW = 512, 128  # Tokens, where the model leaves their number open.
_DECODED = 63  # Steps behind each prefill. With it, they make one stretch.
_SEQUENCES = 32  # By default. Each step runs a whole model for one token, so a book would take hours.
_PIECE = 2**20  # Characters that are tokenized at once.
_LEAST_SHARE = 0.9  # Of the model's tokens that its own tokenizer knows.

Rows = Iterator[tuple[Row, EntryPoint]]


class TextStream(SampleStream):
    def __init__(self, texts: Texts, *arguments: Any, **keywords: Any) -> None:
        """The other arguments are those of a SampleStream."""
        super().__init__((), *arguments, **keywords)
        self._texts, self._feeds = texts, self._text_feeds()
        self._tokenizer = open_tokenizer(self._options.tokenizer)
        self.files += [*texts.files, *tokenizer_files(self._options.tokenizer)]
        self.ignored_files = texts.ignored_files
        self._count: int | None = None
        self._remark, self._cut = "", 0
        self._start, end = self._tokenizer.frame()
        # A masked language model has logits too, but its tokenizer closes each text.
        has_logits = any(feed.inputs.logits is not None for feed in self._feeds) and not end
        is_looped = any(feed.has_state for feed in self._feeds)
        self._unread = self._sequences() if is_looped else self._windows() if has_logits else self._lines()

    @property
    def expected(self) -> int | None:
        return self._count

    @property
    def preparation(self) -> list[str]:
        cut = f", {self._cut} of them cut short" * bool(self._cut)
        return [f"text: {self._remark}{cut}, by {self._tokenizer.name}", *self.state.remarks]

    def settled(self) -> list[str]:
        return []

    def warnings(self) -> Iterator[Notice]:
        size, rows = self._tokenizer.size, self._feeds[0].inputs.vocabulary
        if not _LEAST_SHARE * rows <= size <= rows / _LEAST_SHARE:
            text = (
                f"the tokenizer has {size:,} tokens and the model {rows:,}: check that it is the model's own"
            )
            yield Notice("tokenizer-differs", text)
        yield from super().warnings()

    def _text_feeds(self) -> list[Feed]:
        """Of the signatures that take text alone."""
        views, feeds, errors = {view.key: view for view in self._views.likely()}, [], []
        for entry in self._entries:
            try:
                feeds.append(Feed.of(views.get(entry.key, entry), has_state=entry.key in self.state.pairs))
            except DataError as error:
                errors.append(error)
        if not feeds:
            raise errors[0]
        return feeds

    def _next_row(self) -> tuple[Row, EntryPoint] | None:
        return next(self._unread, None)

    def _samples_of(self, row: Row, entry: EntryPoint) -> Iterator[Sample]:
        """Tokens need no normalization."""
        self._taken[entry.key] += 1
        if not row.place[0]:  # Single tokens repeat by nature.
            self.state.restart()
            self._suspicions.see(row.label, entry, row.values, is_image_file=False)
        yield self.state.completed(Sample(row.label, entry, row.values, truths=row.truths), row.place)

    def _lines(self) -> Rows:
        tokenizer, self._remark = self._tokenizer, "a sample for each line or record"
        every = self._texts.read(self._options, self._class_names, by_line=True)
        texts: Iterable[Text] = islice(every, self._options.samples)
        if self._texts.files:  # A bad line is found before the work.
            texts = list(texts)
            self._count = len(texts) * len(self._feeds)
        for text in texts:
            truths = () if text.truth is None or self._class_names is None else (text.truth,)
            for feed in self._feeds:
                tokens = tokenizer.encode(text.parts, feed.length or tokenizer.longest or _OPEN_TEXT)
                self._cut += tokens.is_cut
                if tokens.ids:
                    arrays = feed.arrays(tokens.ids, tokens.types, pad=tokenizer.pad)
                    yield Row(text.label, arrays, truths), feed.view

    def _windows(self) -> Rows:
        """What is left at the end is dropped, unless it is all."""
        lengths = [feed.length or _OPEN_WINDOW for feed in self._feeds]
        if (shortest := min(lengths)) <= len(self._start) or shortest < 2:
            raise DataError("the model takes one token at a time, so name its state with --state")
        tokens, limit = self._tokens(max(lengths)), self._options.samples
        steps = [length - len(self._start) for length in lengths]
        starts = [range(0, max(len(tokens) - step, 0) + 1, step)[:limit] for step in steps]
        self._count = sum(map(len, starts))
        self._remark = f"windows of {' and '.join(map(str, dict.fromkeys(lengths)))} tokens"
        for feed, step, own in zip(self._feeds, steps, starts, strict=True):
            for number, start in enumerate(own):
                ids = [*self._start, *tokens[start : start + step].tolist()]
                yield Row(f"window {number} of {self._name}", feed.arrays(ids), ()), feed.view

    def _sequences(self) -> Rows:
        """The prefill signatures take turns. Without any, a sequence is decoded from its start."""
        feeds = [feed for feed in self._feeds if feed.has_state]
        decode = next((feed for feed in feeds if feed.length == 1), None)
        room = decode and decode.cache_size
        plans = []
        for first in [feed for feed in feeds if feed.length != 1] or feeds[:1]:
            length = first.length or min(_OPEN_WINDOW, (room or 2 * _OPEN_WINDOW) // 2)
            steps = min(_DECODED, room - length) if room else _DECODED
            plans.append([(first, length), *[(decode, 1)] * steps] if decode else [(first, length)])

        longest = max(sum(length for _, length in plan) for plan in plans)
        tokens, limit = self._tokens(longest), self._options.samples
        if not (fitting := len(tokens) // (step := max(longest - len(self._start), 1))):
            raise DataError(
                f"{self._name} has {counted(len(tokens), 'token')}, and one sequence takes {step}"
            )
        count = min(fitting, limit or _SEQUENCES)
        windows = range(count) if limit else [at * fitting // count for at in range(count)]
        self._count = sum(map(len, islice(cycle(plans), count)))
        self._remark = f"{counted(count, 'sequence')} of up to {longest} tokens"
        self._remark += f", from all over the {fitting} that it holds" * (count < fitting and not limit)
        for number, plan in zip(windows, cycle(plans)):
            ids, at = [*self._start, *tokens[number * step : (number + 1) * step].tolist()], 0
            for index, (feed, length) in enumerate(plan):
                arrays, at = feed.arrays(ids[at : at + length], start=at), at + length
                label = f"step {index} of window {number} of {self._name}"
                yield Row(label, arrays, (), place=(index, len(plan))), feed.view

    @property
    def _name(self) -> str:
        files = self._texts.files
        return str(self._texts.folder or files[0]) if self._texts.folder or len(files) == 1 else "the text"

    def _tokens(self, window: int) -> Array:
        """Of all texts in one run, or as many as the wanted windows take."""
        texts = self._texts.read(self._options, None, by_line=False)
        parts, total, limit = [], 0, self._options.samples
        for at, text in enumerate(texts):
            for piece in _pieces("\n\n" * bool(at) + "\n".join(text.parts)):
                parts.append(np.array(self._tokenizer.plain(piece), np.int32))
                total += len(parts[-1])
                if limit and total >= limit * window:
                    return np.concatenate(parts)
        if total < 2:
            raise DataError(f"{self._name} holds no text")
        return np.concatenate(parts)


def _pieces(text: str) -> Iterator[str]:
    """A tokenizer needs hundreds of bytes for each token. The cuts are in front of a space."""
    start = 0
    while start < len(text):
        stop = text.find(" ", start + _PIECE, start + 2 * _PIECE)
        stop = stop if stop > 0 else start + 2 * _PIECE
        yield text[start:stop]
        start = stop
