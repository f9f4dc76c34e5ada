"""The best level that a loss has reached, and how far above it a rise must go to mean something."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from .trouble import jitter, median

WIDEST_WINDOW = 100
MOST_WINDOWS = 200
NOISE_REACH = 20  # records on each side of the best window, from which the noise is taken
FEW_RECORDS = 24
NEAR_ZERO = 0.01


class Baseline(NamedTuple):
    """A level is the median of a window of records."""

    level: float  # the lowest
    at: int  # where its window begins
    start: float  # the first level
    noise: float
    width: int  # of a window

    @property
    def gain(self) -> float:
        return self.start - self.level

    @property
    def telling_rise(self) -> float:
        """Half as much again as the best level, and a fair part of what training had gained."""
        size = abs(self.level)
        near_zero = abs(self.start) < NEAR_ZERO or self.start * self.level <= 0 or -0.5 < self.level < 0
        if near_zero:  # ratios mean nothing there
            return max(1.0, 0.5 * size, 0.5 * self.gain)
        if 0.15 * size <= 0.8 * self.gain < 0.5 * size:  # little was gained, and nearly all is lost again
            return 0.8 * self.gain
        halfway_back = math.sqrt(self.start * self.level) - size  # on a log scale
        return max(0.5 * size, min(0.2 * self.gain, halfway_back))


def window_width(losses: Sequence[float]) -> int:
    return min(max(1, len(losses) // 8), WIDEST_WINDOW)


def baseline_of(losses: Sequence[float], width: int, logs_first_update: bool = False) -> Baseline:
    stride = max(width, len(losses) // MOST_WINDOWS)
    levels = {at: median(losses[at : at + width]) for at in range(0, len(losses) - width + 1, stride)}
    at = min(levels, key=levels.__getitem__)
    level, start = levels[at], levels[0]
    if logs_first_update and 0 < losses[0] < level / 2 and level > 0.9 * start:
        level, at, start = losses[0], 0, losses[0]  # the very first update did the damage
    noise = _noise(losses, at, width, level)
    return Baseline(level, at, start, min(noise, max(abs(start), abs(level))), width)


def _noise(losses: Sequence[float], at: int, width: int, level: float) -> float:
    if len(losses) <= 3:
        return 0.0
    noise = jitter(losses[max(0, at - NOISE_REACH) : at + width + NOISE_REACH])
    if len(losses) >= FEW_RECORDS:
        return noise
    # Among a few changes the small ones are small by chance, so the usual change counts too.
    usual = median([abs(after - before) for before, after in zip(losses, losses[1:])])
    return max(noise, min(usual, 0.15 * abs(level)))
