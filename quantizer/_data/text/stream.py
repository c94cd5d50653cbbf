"""One pass over text, as samples that are ready to run.

an encoder          each text, padded or cut     [CLS] a text [SEP] [PAD] [PAD]
a language model    all text, cut into windows   | window | window | window | rest
with a KV cache     each window as a sequence    | prefill, decode, decode, ... |
"""

import math
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import Any

import numpy as np

from quantizer._data.options import tokenizer_files
from quantizer._data.rows import Row
from quantizer._data.samples import Sample, SampleStream
from quantizer._data.text.caches import sharing_caches
from quantizer._data.text.feeding import Feed
from quantizer._data.text.texts import Text, Texts
from quantizer._data.text.tokenizer import open_tokenizer
from quantizer._errors import DataError
from quantizer._graph import EntryPoint
from quantizer._notices import Notice
from quantizer._numerics import Array
from quantizer._text import counted

_OPEN_TEXT, _OPEN_WINDOW = 512, 128  # Tokens, where the model leaves their number open.
# Each decode step runs the whole model for one token, so a book would take hours. These are the defaults.
_SEQUENCES, _DECODED = 16, 63  # With its prefill, such a sequence is one stretch.
_PREFILLS = 64  # In calibration, where a prefill alone shows most layers many tokens at once.
_CACHE_BYTES = 2**28  # For the sequences of calibration, of which each leaves a cache in memory.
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
        self._is_looped = any(feed.has_state for feed in self._feeds)
        self._unread = (
            self._sequences() if self._is_looped else self._windows() if has_logits else self._lines()
        )

    @property
    def expected(self) -> int | None:
        return self._count

    @property
    def preparation(self) -> list[str]:
        cut = f", {self._cut} of them cut short" * bool(self._cut)
        return [f"text: {self._remark}{cut}, by {self._tokenizer.name}", *self.state.remarks]

    def __iter__(self) -> Iterator[Sample]:
        return sharing_caches(super().__iter__()) if self._is_looped else super().__iter__()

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
            self._suspicions.see(row.label, entry, row.values, is_image_file=False)
        sample = Sample(row.label, entry, row.values, truths=row.truths)
        yield self.state.completed(sample, row.place, is_last=row.place[0] + 1 == row.place[1])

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
        """Unless their number is given, they are taken from all over the text."""
        limit = self._options.samples
        count = limit or (_PREFILLS if self._is_calibration else _SEQUENCES)
        plans = self._plans(count)
        longest = max(sum(length for _, length in plan) for plan in plans)
        tokens, step = self._tokens(longest), max(longest - len(self._start), 1)
        if not (fitting := len(tokens) // step):
            raise DataError(
                f"{self._name} has {counted(len(tokens), 'token')}, and one sequence takes {step}"
            )
        plans = plans[:fitting]
        self._count = sum(map(len, plans))
        self._remark = (
            f"{counted(len(plans), 'sequence')} of up to {longest} tokens, of the {fitting} that it holds"
        )
        numbers = range(len(plans)) if limit else np.random.RandomState(0).permutation(fitting).tolist()
        for number, plan in zip(numbers, plans, strict=False):
            ids, at = [*self._start, *tokens[number * step : (number + 1) * step].tolist()], 0
            for index, (feed, length) in enumerate(plan):
                arrays, at = feed.arrays(ids[at : at + length], start=at), at + length
                label = f"step {index} of window {number} of {self._name}"
                yield Row(label, arrays, (), place=(index, len(plan))), feed.view

    def _plans(self, count: int) -> list[list[tuple[Feed, int]]]:
        """For each sequence, its calls with their numbers of tokens.

        The prefill signatures take turns. Without any, a sequence is decoded from its start.
        """
        feeds = [feed for feed in self._feeds if feed.has_state]
        firsts = [feed for feed in feeds if feed.length != 1] or feeds[:1]
        decode = next((feed for feed in feeds if feed.length == 1), None)
        room, decoded, steps = decode and decode.cache_size, count, _DECODED
        if decode and self._is_calibration:  # Where caches are large, there are fewer and longer sequences.
            inputs = set(decode.view.graph.inputs) - {port.tensor for port in decode.view.inputs}
            size = sum(4 * math.prod(tensor.shape) for tensor in inputs)
            decoded = min(max(_CACHE_BYTES // max(size, 1), 2), _SEQUENCES)
            steps = _DECODED * _SEQUENCES // decoded
        plans = []
        for turn, first in zip(range(count), cycle(firsts)):
            length = first.length or min(_OPEN_WINDOW, (room or 2 * _OPEN_WINDOW) // 2)
            own = min(steps, room - length if room else steps) * (turn < decoded)
            plans.append([(first, length), *[(decode, 1)] * own] if decode else [(first, length)])
        return plans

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
