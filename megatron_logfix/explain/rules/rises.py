"""Finds the stretch at the end of a loss curve that stands above its best level. `diverged` judges it."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple, Sequence

from .baseline import NEAR_ZERO, Baseline, baseline_of
from .trouble import final_streak, median

LASTING_RECORDS = 8
NARROW_WINDOW = 3


class Rise(NamedTuple):
    best: Baseline  # what the loss rose from
    first: int  # from here on, the loss is above `high`
    high: float
    mild: bool = False  # short of a telling rise


def rises(losses: Sequence[float], best: Baseline) -> Iterator[Rise]:
    """Each way in which the last losses are high, the one that looks furthest back first."""
    for find in (_early_rise, _rise_of_records, _rise_of_level, _quiet_rise):
        if rise := find(losses, best):
            yield rise


def _early_rise(losses: Sequence[float], best: Baseline) -> Rise | None:
    """The good stretch was at the start, and too short to fill a window."""
    if best.width <= NARROW_WINDOW:
        return None
    opening = losses[: 2 * best.width]
    rise = _rise_of_records(losses, baseline_of(opening, NARROW_WINDOW))
    return rise if rise and rise.first < len(opening) else None


def _rise_of_records(losses: Sequence[float], best: Baseline) -> Rise | None:
    """The last records stand out from the noise, one by one. A lone dip does not end the stretch."""
    high = best.level + max(best.telling_rise, 4.5 * best.noise)

    def is_high(at: int) -> bool:
        return losses[at] > high or (at > 0 and median(losses[at - 1 : at + 2]) > high)

    return Rise(best, final_streak(len(losses), is_high), high) if losses[-1] > high else None


def _rise_of_level(losses: Sequence[float], best: Baseline) -> Rise | None:
    """No single record stands out, but the last level does."""
    width = min(max(best.width, NARROW_WINDOW), len(losses))
    # With windows of 1 the best level is one lucky record, so the lowest of the last few stands against it.
    last_level = min(losses[-width:]) if best.width == 1 else median(losses[-width:])
    height = last_level - best.level
    by_chance = best.noise * min(2.5, 9 / math.sqrt(best.width))
    if height <= max(0.6 * best.telling_rise, by_chance):
        return None
    now_at_most = min(losses[-1] + 2 * best.noise, median(losses[-3:]) + best.noise)
    if now_at_most < best.level + height / 2:
        return None  # a spike that filled the window, and is over
    high, first = best.level + 0.6 * height, len(losses) - width
    while first >= width and median(losses[first - width : first]) > high:
        first -= width
    return Rise(best, first, high, mild=height < best.telling_rise)


def _quiet_rise(losses: Sequence[float], best: Baseline) -> Rise | None:
    """A rise of a fifth counts if it is far above the noise, undoes half of the gain, and lasts."""
    if min(best.start, best.level) <= NEAR_ZERO:
        return None
    high = best.level + max(0.2 * best.level, 0.5 * best.gain, 10 * best.noise)
    first = final_streak(len(losses), lambda at: losses[at] > high)
    return Rise(best, first, high) if len(losses) - first >= LASTING_RECORDS else None
