"""The rule for a loss that went up and stayed up. Where the loss ends decides, not a spike's size."""

from __future__ import annotations

import math
from typing import Sequence

from ..records import Run
from .nonfinite import bad_loss
from .trouble import Trouble, count, final_streak, from_record, jitter, median

LASTING_RECORDS = 8
LASTING_STEPS = 200
WIDEST_WINDOW = 25
MOST_WINDOWS = 400


def diverged(run: Run) -> Trouble | None:
    rows, losses = _usable_losses(run)
    own = len(losses)
    losses = [*run.inherited, *losses] if run.inherited else losses
    if not own or len(losses) < 2:
        return None
    width = min(max(1, len(losses) // 8), WIDEST_WINDOW)
    stride = max(width, len(losses) // MOST_WINDOWS)
    levels = {at: median(losses[at : at + width]) for at in range(0, len(losses) - width + 1, stride)}
    best_at = min(levels, key=levels.__getitem__)
    best, start = levels[best_at], levels[0]
    if run.step(1) == 2 and 0 < losses[0] < best / 2 and best > 0.9 * start:
        best, best_at, start = losses[0], 0, losses[0]  # the very first update did the damage
    noise = jitter(losses[max(0, best_at - 20) : best_at + width + 20]) if len(losses) > 3 else 0.0
    rise = _telling_rise(start, best)

    high = best + max(rise, 4.5 * noise)
    first = final_streak(len(losses), lambda at: median(losses[max(0, at - 1) : at + 2]) > high)
    level = median(losses[-width:])
    if first == len(losses) or losses[-1] <= high:
        # In a noisy loss no single record stands out, but the level does.
        if (
            level - best <= max(0.6 * rise, 2.5 * noise)
            or min(losses[-1], median(losses[-3:])) < (best + level) / 2
        ):
            return None
        high = best + 0.6 * (level - best)
        first = final_streak(len(losses), lambda at: median(losses[at : at + width]) > high)
        mild = level - best < rise
    else:
        mild = False
    raised = losses[min(first, len(losses) - 1) :]
    near = best + (high - best) / 4
    onset = final_streak(min(first + 1, len(losses)), lambda at: losses[at] > near)
    onset = max(onset, first - 10 * width)
    index = rows[min(max(0, onset - (len(losses) - own)), own - 1)]
    length = len(losses) - onset

    end = median(raised[-3:])
    summary = (
        f"the loss rose from {best:.4g} and ends at {end:.4g}, {count(len(run) - index, 'record')} later"
    )
    lasting = len(raised) >= LASTING_RECORDS or (
        length >= 3 and len(raised) >= 2 and run.steps_between(index, rows[-1]) >= LASTING_STEPS
    )
    if _has_recovered_from(losses[best_at:onset], raised, high):
        return None
    exploded = len(raised) >= 3 and min(raised[-3:]) > 10 * max(abs(start), abs(best), 1)
    if mild or not (lasting or exploded) or (_recovering(raised, best) and not (exploded and lasting)):
        return from_record(run, index, "unknown", "spike", summary)
    return from_record(run, index, "diverged", "diverged", summary)


def _usable_losses(run: Run) -> tuple[Sequence[int], Sequence[float]]:
    """The finite losses and their records. A loss of exactly 0 is most often a stand-in."""
    losses = run.records.loss
    if not run.has_loss:
        return (), ()
    if math.isfinite(sum(losses)) and all(losses):
        return range(len(run)), losses
    rows = [row for row, loss in enumerate(losses) if loss and math.isfinite(loss) and not bad_loss(run, row)]
    return rows, [losses[row] for row in rows]


def _telling_rise(start: float, best: float) -> float:
    """Half as much again as the best level, and a fair part of what training had gained."""
    gain, size = start - best, abs(best)
    if abs(start) < 0.01 or start * best <= 0:  # near 0, as in reinforcement learning, ratios mean nothing
        return max(1.0, 0.5 * size, 0.5 * gain)
    if 0.15 * size <= 0.8 * gain < 0.5 * size:  # little was gained, and nearly all of it is lost again
        return 0.8 * gain
    return max(0.5 * size, min(0.2 * gain, math.sqrt(start * best) - size))


def _recovering(raised: Sequence[float], best: float) -> bool:
    """Whether the last quarter has closed a tenth of the gap that the quarter before it had."""
    quarter = max(1, len(raised) // 4)
    last, before = median(raised[-quarter:]), median(raised[-2 * quarter : -quarter] or raised)
    noise = 3 * jitter(raised[-2 * quarter :]) / math.sqrt(quarter) if quarter > 1 else 0.2 * (before - best)
    return before - last > max(0.1 * (before - best), noise)


def _has_recovered_from(earlier: Sequence[float], raised: Sequence[float], high: float) -> bool:
    """Whether this is a short spike, and the run came back from two as long and about as high."""
    if len(raised) >= LASTING_RECORDS:
        return False
    height = max(high, 0.7 * median(raised))
    recoveries = streak = 0
    for loss in earlier[-5000:]:
        streak = streak + 1 if loss > height else 0
        recoveries += streak == len(raised)
    return recoveries >= 2
