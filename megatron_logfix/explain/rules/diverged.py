"""The rules for a loss that went up and stayed up. Where the loss ends decides, not a spike's size."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from ..records import Run
from .baseline import NEAR_ZERO, Baseline, baseline_of, window_width
from .rises import LASTING_RECORDS, Rise, rises
from .trouble import Trouble, count, final_streak, from_record, jitter, median

LASTING_STEPS = 200
STEADY_RECORDS = 5
RUNAWAY = 1e6  # times the first values, for a grad norm or a negative loss
RUNAWAY_RECORDS = 3


class _Curve(NamedTuple):
    """A run's usable losses, and the record that each comes from."""

    run: Run
    rows: Sequence[int]
    losses: Sequence[float]

    def trouble(self, at: int, summary: str, lasting: bool) -> Trouble:
        """A divergence from this loss on, or a spike that is too early to judge."""
        verdict, rule = ("diverged", "diverged") if lasting else ("unknown", "spike")
        return from_record(self.run, self.rows[at], verdict, rule, summary)


def diverged(run: Run) -> Trouble | None:
    """The first rule that finds a divergence, or else the first that has a doubt."""
    curve = _curve_of(run)
    history = [*run.inherited, *curve.losses] if run.inherited else curve.losses
    if not curve.losses or len(history) < 2:
        return None
    best = baseline_of(history, window_width(history), logs_first_update=run.step(1) == 2)
    found = [
        *(_stayed_up(curve, history, rise) for rise in rises(history, best)),
        _steady_climb(curve, best),
        _runaway_loss(curve),
        _runaway_norm(run),
        _above_start(curve),
    ]
    return min(filter(None, found), key=lambda trouble: trouble.verdict == "unknown", default=None)


def _curve_of(run: Run) -> _Curve:
    """The finite losses, without those of exactly 0, which are most often a stand-in."""
    losses = run.records.loss
    if not run.has_loss:
        return _Curve(run, (), ())
    if math.isfinite(sum(losses)) and all(losses):
        return _Curve(run, range(len(run)), losses)
    rows = [row for row, loss in enumerate(losses) if loss and math.isfinite(loss)]
    return _Curve(run, rows, [losses[row] for row in rows])


def _stayed_up(curve: _Curve, history: Sequence[float], rise: Rise) -> Trouble | None:
    """A rise is a divergence if it lasts or is huge, and is not coming down; if both, in any case."""
    best, raised = rise.best, history[rise.first :]
    onset = _onset(history, rise)
    if _has_recovered_from(history[best.at : onset], raised, rise.high):
        return None
    run = curve.run
    at = max(0, onset - len(run.inherited))
    lasting = _lasts(raised, best, len(history) - onset, run.steps_between(curve.rows[at], curve.rows[-1]))
    huge = len(raised) >= 3 and min(raised[-3:]) > 10 * max(abs(best.start), abs(best.level), 1)
    broken = (lasting and huge) or ((lasting or huge) and not rise.mild and not _recovering(raised, best))
    later = count(len(run) - curve.rows[at], "record")
    summary = f"the loss rose from {best.level:.4g} and stands at {median(raised[-3:]):.4g} after {later}"
    return curve.trouble(at, summary, broken)


def _onset(history: Sequence[float], rise: Rise) -> int:
    """Where the loss last passed a quarter of the way up, at most ten windows back."""
    quarter_up = rise.best.level + (rise.high - rise.best.level) / 4
    onset = final_streak(rise.first, lambda at: history[at] > quarter_up)
    return max(onset, rise.first - 10 * rise.best.width)


def _lasts(raised: Sequence[float], best: Baseline, records: int, steps: int) -> bool:
    """Whether a rise has gone on for long enough to judge. `records` and `steps` count from its onset."""
    if len(raised) < STEADY_RECORDS:
        return len(raised) >= 2 and records >= 3 and steps >= LASTING_STEPS
    if records >= LASTING_RECORDS or steps >= LASTING_STEPS:
        return True
    doubled = min(raised[-STEADY_RECORDS:]) > 2 * best.level > 0
    near_peak = max(raised) - raised[-1] < 0.2 * (max(raised) - best.level)
    return doubled and near_peak


def _recovering(raised: Sequence[float], best: Baseline) -> bool:
    """Whether the last quarter has closed a tenth of the gap, or the last five records fall steadily."""
    quarter = max(1, len(raised) // 4)
    last, before = median(raised[-quarter:]), median(raised[-2 * quarter : -quarter] or raised)
    gap = before - best.level
    by_chance = 3 * jitter(raised[-2 * quarter :]) / math.sqrt(quarter) if quarter > 1 else 0.2 * gap
    if before - last > max(0.1 * gap, by_chance):
        return True
    tail = list(raised[-STEADY_RECORDS:])
    steady = len(tail) == STEADY_RECORDS and tail == sorted(tail, reverse=True)
    return steady and tail[0] - tail[-1] > 0.2 * gap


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


def _steady_climb(curve: _Curve, best: Baseline) -> Trouble | None:
    """A loss that rises at every record, to its highest since its best, is no noise."""
    losses = curve.losses
    low = final_streak(len(losses) - 1, lambda at: losses[at] < losses[at + 1])
    records, height = len(losses) - 1 - low, losses[-1] - losses[low]
    if records < STEADY_RECORDS or height < best.telling_rise / 2:
        return None
    if losses[-1] < max(losses[min(best.at, low) :]):
        return None
    summary = (
        f"the loss rises at each of the last {records} records, from {losses[low]:.4g} to {losses[-1]:.4g}"
    )
    return curve.trouble(low + 1, summary, lasting=records >= LASTING_RECORDS and height >= best.telling_rise)


def _runaway_loss(curve: _Curve) -> Trouble | None:
    """The loss runs off below 0."""
    losses = curve.losses
    floor = -RUNAWAY * max(abs(losses[0]), 1)
    first = final_streak(len(losses), lambda at: losses[at] < floor)
    if len(losses) - first < RUNAWAY_RECORDS:
        return None
    return curve.trouble(first, f"the loss has run off to {losses[-1]:.4g}", lasting=True)


def _runaway_norm(run: Run) -> Trouble | None:
    """The grad norm has exploded, and the loss has yet to follow."""
    norms = run.records.norm
    ceiling = RUNAWAY * median([norm for norm in norms[:5] if 0 < norm < math.inf] or [math.inf])
    first = final_streak(len(run), lambda at: ceiling < norms[at] < math.inf)
    if len(run) - first < RUNAWAY_RECORDS:
        return None
    return from_record(run, first, "unknown", "spike", f"the grad norm has risen to {norms[-1]:.4g}")


def _above_start(curve: _Curve) -> Trouble | None:
    """However noisy, a loss whose whole second half lies well above its start is not known to be fine."""
    losses = curve.losses
    start = max(losses[: max(2, len(losses) // 5)])
    first = final_streak(len(losses), lambda at: losses[at] > 1.25 * start)
    if start < NEAR_ZERO or len(losses) - first < max(STEADY_RECORDS, len(losses) / 2):
        return None
    summary = f"the loss rose from {start:.4g} and stands at {losses[-1]:.4g}"
    return curve.trouble(first, summary, lasting=False)
