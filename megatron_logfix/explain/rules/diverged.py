"""The rule for a loss that went up and stayed up. Where the loss ends decides, not a spike's size."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from ..records import Run
from .trouble import Trouble, count, final_streak, from_record, jitter, median

LASTING_RECORDS = 8
LASTING_STEPS = 200
WIDEST_WINDOW = 100
NARROW_WINDOW = 3
MOST_WINDOWS = 200
STEADY_RECORDS = 5
RUNAWAY = 1e6  # times the first values, for a grad norm or a negative loss


class _Best(NamedTuple):
    """The lowest level of the loss. A level is the median of a window of records."""

    level: float
    at: int
    start: float  # the first level
    noise: float
    width: int  # of a window


class _Rise(NamedTuple):
    first: int  # from here on, the loss is above `high`
    high: float
    mild: bool


def diverged(run: Run) -> Trouble | None:
    rows, own = _usable_losses(run)
    losses = [*run.inherited, *own] if run.inherited else own
    if not own or len(losses) < 2:
        return None
    width = min(max(1, len(losses) // 8), WIDEST_WINDOW)
    best = _best(losses, width, logs_first_update=run.step(1) == 2)
    rises = [(best, find(losses, best)) for find in (_rise_of_records, _rise_of_level, _quiet_rise)]
    if width > NARROW_WINDOW:  # the good stretch may be shorter than one window
        early = _best(losses[: 2 * width], NARROW_WINDOW, logs_first_update=False)
        rise = _rise_of_records(losses, early)
        rises.insert(0, (early, rise if rise and rise.first < 2 * width else None))
    troubles = [_judge(run, rows, losses, base, rise) for base, rise in rises if rise]
    troubles += [_steady_climb(run, rows, own, best), _runaway(run, rows, own), _above_start(run, rows, own)]
    return min(filter(None, troubles), key=lambda trouble: trouble.verdict == "unknown", default=None)


def _steady_climb(run: Run, rows: Sequence[int], losses: Sequence[float], best: _Best) -> Trouble | None:
    """A loss that rises at every record, to its highest, is no noise, however large its changes."""
    low = final_streak(len(losses) - 1, lambda at: losses[at] < losses[at + 1])
    rises = len(losses) - 1 - low
    rise, telling = losses[-1] - losses[low], _telling_rise(best)
    if rises < STEADY_RECORDS or rise < telling / 2 or losses[-1] < max(losses[min(best.at, low) :]):
        return None
    summary = (
        f"the loss rises at each of the last {rises} records, from {losses[low]:.4g} to {losses[-1]:.4g}"
    )
    verdict, rule = (
        ("diverged", "diverged") if rises >= LASTING_RECORDS and rise >= telling else ("unknown", "spike")
    )
    return from_record(run, rows[low + 1], verdict, rule, summary)


def _above_start(run: Run, rows: Sequence[int], losses: Sequence[float]) -> Trouble | None:
    """However noisy, a loss whose whole second half lies well above its start is not known to be fine."""
    start = max(losses[: max(2, len(losses) // 5)])
    first = final_streak(len(losses), lambda at: losses[at] > 1.25 * start)
    if start < 0.01 or len(losses) - first < max(STEADY_RECORDS, len(losses) / 2):
        return None
    summary = f"the loss rose from {start:.4g} and stands at {losses[-1]:.4g}"
    return from_record(run, rows[first], "unknown", "spike", summary)


def _runaway(run: Run, rows: Sequence[int], losses: Sequence[float]) -> Trouble | None:
    """The loss runs off below 0, or the grad norm has exploded while the loss has yet to follow."""
    floor = -RUNAWAY * max(abs(losses[0]), 1)
    first = final_streak(len(losses), lambda at: losses[at] < floor)
    if len(losses) - first >= 3:
        return from_record(
            run, rows[first], "diverged", "diverged", f"the loss has run off to {losses[-1]:.4g}"
        )
    norms = run.records.norm
    ceiling = RUNAWAY * median([norm for norm in norms[:5] if 0 < norm < math.inf] or [math.inf])
    first = final_streak(len(run), lambda at: ceiling < norms[at] < math.inf)
    if len(run) - first >= 3:
        return from_record(run, first, "unknown", "spike", f"the grad norm has risen to {norms[-1]:.4g}")
    return None


def _judge(
    run: Run, rows: Sequence[int], losses: Sequence[float], best: _Best, rise: _Rise
) -> Trouble | None:
    raised = losses[rise.first :]
    near = best.level + (rise.high - best.level) / 4
    onset = max(final_streak(rise.first, lambda at: losses[at] > near), rise.first - 10 * best.width)
    if _has_recovered_from(losses[best.at : onset], raised, rise.high):
        return None

    row = rows[max(0, onset - len(run.inherited))]
    later = count(len(run) - row, "record")
    summary = f"the loss rose from {best.level:.4g} and stands at {median(raised[-3:]):.4g} after {later}"
    long = len(raised) >= 2 and len(losses) - onset >= 3 and run.steps_between(row, rows[-1]) >= LASTING_STEPS
    doubled = len(raised) >= STEADY_RECORDS and min(raised[-STEADY_RECORDS:]) > 2 * best.level > 0
    doubled = doubled and max(raised) - raised[-1] < 0.2 * (max(raised) - best.level)
    climbed = len(raised) >= STEADY_RECORDS and len(losses) - onset >= LASTING_RECORDS
    lasting = long or doubled or climbed or len(raised) >= LASTING_RECORDS
    exploded = len(raised) >= 3 and min(raised[-3:]) > 10 * max(abs(best.start), abs(best.level), 1)
    if (lasting and exploded) or ((lasting or exploded) and not rise.mild and not _recovering(raised, best)):
        return from_record(run, row, "diverged", "diverged", summary)
    return from_record(run, row, "unknown", "spike", summary)


def _usable_losses(run: Run) -> tuple[Sequence[int], Sequence[float]]:
    """The finite losses and their records. A loss of exactly 0 is most often a stand-in."""
    losses = run.records.loss
    if not run.has_loss:
        return (), ()
    if math.isfinite(sum(losses)) and all(losses):
        return range(len(run)), losses
    rows = [row for row, loss in enumerate(losses) if loss and math.isfinite(loss)]
    return rows, [losses[row] for row in rows]


def _best(losses: Sequence[float], width: int, logs_first_update: bool) -> _Best:
    stride = max(width, len(losses) // MOST_WINDOWS)
    levels = {at: median(losses[at : at + width]) for at in range(0, len(losses) - width + 1, stride)}
    at = min(levels, key=levels.__getitem__)
    level, start = levels[at], levels[0]
    if logs_first_update and 0 < losses[0] < level / 2 and level > 0.9 * start:
        level, at, start = losses[0], 0, losses[0]  # the very first update did the damage
    noise = jitter(losses[max(0, at - 20) : at + width + 20]) if len(losses) > 3 else 0.0
    if 3 < len(losses) < 3 * LASTING_RECORDS:  # too few for the small changes alone to be a fair measure
        changes = [abs(after - before) for before, after in zip(losses, losses[1:])]
        noise = max(noise, min(median(changes), 0.15 * abs(level)))
    return _Best(level, at, start, min(noise, max(abs(start), abs(level))), width)


def _telling_rise(best: _Best) -> float:
    """Half as much again as the best level, and a fair part of what training had gained."""
    gain, size = best.start - best.level, abs(best.level)
    if abs(best.start) < 0.01 or best.start * best.level <= 0 or -0.5 < best.level < 0:  # ratios mean nothing
        return max(1.0, 0.5 * size, 0.5 * gain)
    if 0.15 * size <= 0.8 * gain < 0.5 * size:  # little was gained, and nearly all of it is lost again
        return 0.8 * gain
    return max(0.5 * size, min(0.2 * gain, math.sqrt(best.start * best.level) - size))


def _rise_of_records(losses: Sequence[float], best: _Best) -> _Rise | None:
    """The last records stand out from the noise, one by one."""
    high = best.level + max(_telling_rise(best), 4.5 * best.noise)
    if losses[-1] <= high:
        return None
    first = final_streak(
        len(losses), lambda at: losses[at] > high or (at > 0 and median(losses[at - 1 : at + 2]) > high)
    )
    return _Rise(first, high, mild=False)


def _quiet_rise(losses: Sequence[float], best: _Best) -> _Rise | None:
    """A smaller rise counts if it is far above the noise, undoes half of the gain, and lasts."""
    high = best.level + max(0.2 * best.level, 0.5 * (best.start - best.level), 10 * best.noise)
    first = final_streak(len(losses), lambda at: losses[at] > high)
    lasts = len(losses) - first >= LASTING_RECORDS
    return _Rise(first, high, mild=False) if lasts and min(best.start, best.level) > 0.01 else None


def _rise_of_level(losses: Sequence[float], best: _Best) -> _Rise | None:
    """No single record stands out, but the last level does."""
    width, telling = min(max(best.width, NARROW_WINDOW), len(losses)), _telling_rise(best)
    rise = median(losses[-width:]) - best.level
    if best.width == 1:  # the best level is one lucky record, so go by the lowest of the last few too
        rise = min(losses[-width:]) - best.level
    if rise <= max(0.6 * telling, best.noise * min(2.5, 9 / math.sqrt(best.width))):
        return None
    if min(losses[-1] + 2 * best.noise, median(losses[-3:]) + best.noise) < best.level + rise / 2:
        return None  # a spike that filled the window, and is over
    high, first = best.level + 0.6 * rise, len(losses) - width
    while first >= width and median(losses[first - width : first]) > high:
        first -= width
    return _Rise(first, high, mild=rise < telling)


def _recovering(raised: Sequence[float], best: _Best) -> bool:
    """Whether the last quarter has closed a tenth of the gap, or the last five records fall steadily."""
    quarter = max(1, len(raised) // 4)
    last, before = median(raised[-quarter:]), median(raised[-2 * quarter : -quarter] or raised)
    gap = before - best.level
    noise = 3 * jitter(raised[-2 * quarter :]) / math.sqrt(quarter) if quarter > 1 else 0.2 * gap
    tail = raised[-5:]
    steady = len(tail) == 5 and list(tail) == sorted(tail, reverse=True) and tail[0] - tail[-1] > 0.2 * gap
    return steady or before - last > max(0.1 * gap, noise)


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
