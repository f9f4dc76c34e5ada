"""Reads blocks of lines into streams of records and a list of events."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from typing import Sequence

from ..records import ABSENT, FIELDS, Event, Records
from .mending import Line, Mender
from .shapes import MASK, Shape, Shapes, Stream
from .sources import Source, Sources, split_lines

_EVERY_ONE_COUNTS = ("overflow", "skipped", "applied")


class Reader:
    """All that has been read so far. It keeps numbers only, and no text but checkpoints' names."""

    def __init__(self) -> None:
        self.sources = Sources()
        self.streams: dict[Stream, Records] = defaultdict(Records)
        self.traits: dict[Stream, set[str]] = defaultdict(set)
        self.events: list[Event] = []
        self._shapes = Shapes()
        self._mender = Mender(self._shapes)
        self._source: Source | None = None
        self._last_record = -1
        self._last_event: dict[str, Event] = {}

    def feed(self, source: Source, block: bytes) -> None:
        if source is not self._source:
            self.finish()
            self.events.append(Event(self.sources.places, "file"))
            self._source = source
        first, text, lines = self.sources.admit(source, block)
        shapes = list(map(self._shapes.__getitem__, split_lines(text.translate(MASK))))
        places = range(first, first + len(lines))
        if self._mender.held or any(shape.cuts or shape.fragment for shape in set(shapes)):
            self._collect_mended(list(self._mender.mend(zip(places, lines, shapes))))
        else:
            self._collect(places, lines, shapes)

    def finish(self) -> None:
        """Take in a last record that was waiting for more lines."""
        self._collect_mended(self._mender.flush())

    def _collect_mended(self, lines: list[Line]) -> None:
        if lines:
            self._collect(*zip(*lines))

    def _collect(self, places: Sequence[int], lines: Sequence[bytes], shapes: Sequence[Shape]) -> None:
        rows: dict[Stream, list[int]] = defaultdict(list)
        distinct = set(shapes)
        adders = {shape: rows[shape.stream].append for shape in distinct if shape.stream}
        has_bars = any(shape.bar for shape in distinct)
        latest = -1
        for row, shape in enumerate(shapes):
            if shape in adders:
                adders[shape](row)
                latest = row
            elif shape.event:
                self._last_record = places[latest] if latest >= 0 else self._last_record
                event = _event(places[row], lines[row], shape)
                if has_bars and event.step is None and event.kind in _EVERY_ONE_COUNTS:
                    done = _bar_count(lines, shapes, (row - 1, row - 2))
                    event = event._replace(step=int(done) + 1) if done else event
                self._add_event(event)
        self._last_record = places[latest] if latest >= 0 else self._last_record

        for shape in adders:
            self.traits[shape.stream] |= shape.traits  # type: ignore[index]
        for stream, chosen in rows.items():
            texts = dict(zip(FIELDS, zip(*[shapes[row].pick(lines[row]) for row in chosen])))
            if has_bars and not stream.step:  # a bar is drawn again, at the same count, after a print
                near = ((row + 1, row + 2, row + 3, row - 1, row - 2, row - 3) for row in chosen)
                texts["step"] = tuple(_bar_count(lines, shapes, around) for around in near)
            records = self.streams[stream]
            records.place.fromlist([places[row] for row in chosen])
            for name, column in texts.items():
                getattr(records, name).extend(_numbers(column, math.nan if name == "loss" else ABSENT))

    def _add_event(self, event: Event) -> None:
        """Keep it, unless it only says again what was said since the last record."""
        last = self._last_event.get(event.kind)
        repeated = last is not None and last.place > self._last_record and last[1:] == event[1:]
        if not repeated or (event.kind in _EVERY_ONE_COUNTS and event.step is None):
            self.events.append(event)
            self._last_event[event.kind] = event


def _event(place: int, line: bytes, shape: Shape) -> Event:
    step, scale, name = (line[shape.spans.get(key, slice(0))] for key in ("step", "scale", "name"))
    return Event(
        place,
        str(shape.event),
        int(step) if step.isdigit() else None,
        float(scale) if scale else None,
        name.decode("utf-8", "replace") or None,
    )


def _bar_count(lines: Sequence[bytes], shapes: Sequence[Shape], rows: Sequence[int]) -> bytes:
    """The count of the first progress bar among these rows."""
    for row in rows:
        if 0 <= row < len(lines) and (bar := shapes[row].bar):
            return lines[row][bar]
    return b""


def _numbers(texts: Sequence[bytes], missing: float) -> array[float]:
    def number(text: bytes) -> float:
        return float(text.replace(b",", b"")) if text and text.lower() != b"null" else missing

    if texts[0] == texts[-1] and texts.count(texts[0]) == len(texts):
        return array("d", [number(texts[0])]) * len(texts)
    try:
        return array("d", list(map(float, texts)))
    except ValueError:
        return array("d", list(map(number, texts)))
