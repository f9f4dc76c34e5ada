"""Rules for NaN and inf: an error that says so, and a loss or a grad norm that stays so."""

from __future__ import annotations

import math

from ..records import Event, Run
from .overflow import FATAL_IN_A_ROW
from .skips import Chain
from .trouble import Trouble, count, falls, final_streak, from_event, from_record, to_the_end

LASTING = 3  # records
LASTING_NORM = 5  # records, while the loss is still finite
CERTAIN = 10  # records; fewer do if the update is known to be applied, or if they cover many steps
CERTAIN_STEPS = 50
# DeepSpeed marks a non-finite group with a norm of -1 and sums the squares. 1 and 2 are usual clip values.
SENTINELS = [math.sqrt(groups) for groups in (2, 3, 5, 6, 7, 8)]


def is_sentinel(norm: float) -> bool:
    return any(abs(norm - root) < 5e-4 for root in SENTINELS)


def bad_norm(run: Run, index: int) -> bool:
    norm = run.records.norm[index]
    return not math.isfinite(norm) or norm == -1


def bad_loss(run: Run, index: int) -> bool:
    """NaN, inf, left out, or a 0 that stands in for one of these."""
    records = run.records
    if not run.has_loss:
        return False
    if records.loss[index] == 0:
        return bad_norm(run, index) or records.skipped[index] > 0 or records.nans[index] > 0
    return not math.isfinite(records.loss[index])


def lasting_loss(run: Run, chain: Chain | None) -> Trouble | None:
    """The loss is not finite from some record to the end."""
    end = len(run)
    first = final_streak(end, lambda index: bad_loss(run, index))
    if first == end or _only_overflows(run, first, chain):
        return None
    hidden = "hidden loss" in run.traits
    if first == 0 and hidden and len(set(filter(math.isfinite, run.records.norm[-5:]))) > 1:
        summary = "the lines show no loss, though the grad norm is finite and moves"
        return from_record(run, 0, "unknown", "no loss", summary)

    length = end - first
    value = run.records.loss[-1]
    state = "is missing" if hidden else "is printed as 0" if value == 0 else f"is {value}"
    norm = f" and the grad norm is {run.records.norm[-1]}" if bad_norm(run, end - 1) else ""
    summary = f"the loss {state}{norm} {to_the_end(run, first)}"
    skips = chain if chain and chain.length >= min(length, LASTING) else None  # if they cover these steps
    may_pass = skips is not None and skips.length < FATAL_IN_A_ROW and not _scale_spent(skips)
    if length < LASTING and (may_pass or _came_back(run, first, length)):
        return from_record(run, first, "unknown", "too early", summary)

    if skips:  # the weights are whole, so better data can still save the run
        rule, certain = "skipping", skips.at_floor >= CERTAIN
    else:
        rule, certain = "nonfinite", _is_beyond_recovery(run, first)
    trouble = from_record(run, _with_leading_norms(run, first), "nonfinite", rule, summary, certain)
    return _with_exact_step(run, trouble, chain)


def _is_beyond_recovery(run: Run, first: int) -> bool:
    """Whether the bad losses from here to the end are enough to be sure that the weights are lost."""
    last, length = len(run) - 1, len(run) - first
    applied = bad_norm(run, last) and run.records.skipped[last] == 0 and run.records.scale[last] <= 1
    enough = LASTING if applied or run.steps_between(first, last) >= CERTAIN_STEPS else CERTAIN
    return length >= enough and not _came_back(run, first, length)


def _scale_spent(chain: Chain) -> bool:
    """Whether a scaler has overflowed at its minimum, so that it cannot make the next step fit."""
    return chain.at_floor > 0 and chain.skips[-1].kind == "overflow"


def _only_overflows(run: Run, first: int, chain: Chain | None) -> bool:
    """Whether Megatron left the loss out, or printed 0, only because the scaler skipped those steps."""
    records = run.records
    shows_nan = "hidden loss" not in run.traits and records.loss[-1] != 0
    if shows_nan or "megatron" not in run.traits or max(records.nans[first:]) > 0:
        return False
    if chain is None:  # DeepSpeed's hysteresis: the first overflow leaves both scale and counter alone
        return first == len(run) - 1 and records.scale[-1] > 1 and not bad_norm(run, first)
    return chain.scale is not None and (chain.scale > 1 or max(records.scale) > 1)


def _came_back(run: Run, first: int, length: int) -> bool:
    """Whether the run has already recovered from as many bad losses in a row."""
    streak = 0
    for index in range(max(0, first - 5000), first):
        streak = streak + 1 if bad_loss(run, index) and not run.records.skipped[index] > 0 else 0
        if streak >= length:
            return True
    return False


def _with_leading_norms(run: Run, first: int) -> int:
    """Gradients go bad one step before the loss does. A norm that was often bad before is no sign."""
    norms = run.records.norm
    fixed = norms[first] if is_sentinel(norms[first]) else None
    onset = final_streak(first, lambda index: bad_norm(run, index) or norms[index] == fixed)
    return first if first - onset > LASTING and falls(run.records.loss[onset:first]) else onset


def _with_exact_step(run: Run, trouble: Trouble, chain: Chain | None) -> Trouble:
    """A message may name the step, where a record only closes a log interval."""
    if chain and chain.skips[0].kind == "skipped" and not run.of_kind("applied"):
        trouble = trouble._replace(weights_intact=True)
    told = [
        event
        for event in run.of_kind("applied", "nonfinite", "error")
        if run.index_at(event.place) == trouble.row
    ]
    told += [skip for skip in chain.skips[:1] if skip.kind == "skipped"] if chain else []
    for event in sorted(told, key=lambda event: event.place):
        if event.step is not None and (trouble.step is None or event.step <= trouble.step):
            index = min(trouble.row, run.index_at(event.place))
            return trouble._replace(step=event.step, row=index, evidence=[event.place, *trouble.evidence])
    return trouble


def lasting_norm(run: Run, chain: Chain | None) -> Trouble | None:
    """The grad norm stays non-finite, or at DeepSpeed's stand-in for that, and the loss does not fall."""
    end, records = len(run), run.records
    if not end:
        return None
    last = records.norm[-1]
    if is_sentinel(last):
        first = final_streak(end, lambda index: records.norm[index] == last)
        if end - first < LASTING:
            return None
        summary = f"the grad norm is fixed at {last:.3f} {to_the_end(run, first)}"
    else:
        first = final_streak(end, lambda index: bad_norm(run, index))
        summary = f"the grad norm is {last} {to_the_end(run, first)}"
    if first == end or (run.has_loss and falls(records.loss[first:])):
        return None
    scaler_copes = records.scale[-1] > 1 and records.scale[-1] >= records.scale[first] / 4
    if scaler_copes or (chain and (chain.scale or 0) > 1):
        return None
    unchecked = records.skipped[-1] == 0 and chain is None
    if end - first >= (LASTING_NORM if run.has_loss else LASTING) or unchecked or is_sentinel(last):
        trouble = from_record(run, first, "nonfinite", "nonfinite" if chain is None else "skipping", summary)
        return _with_exact_step(run, trouble, chain)
    if chain is None and not all(map(math.isfinite, records.norm[:first])) and end - first < LASTING:
        return None  # it has come and gone before
    return from_record(run, first, "unknown", "too early", summary)


def reported(run: Run, chain: Chain | None) -> Trouble | None:
    """A message says that something was not finite, and training does not go on after it."""
    late = [
        event
        for event in run.of_kind("stopped", "error", "nonfinite")
        if run.index_at(event.place) >= len(run) - (event.kind != "nonfinite")
    ]
    fatal = [event for event in late if event.kind != "nonfinite"]
    if not fatal and not (late and len(run)):
        return None
    event = (fatal or late)[0]
    if event.kind == "stopped":
        return _stopped(run, event, chain)
    summary = "the run stopped on a NaN or inf" if fatal else "the log ends with a report of a NaN or inf"
    trouble = from_event(run, event, "nonfinite", "error", summary, certain=bool(fatal))
    step = next((other.step for other in late if other.step is not None), None)
    last = run.step(len(run) - 1)
    if "megatron" in run.traits and len(run) > 1 and run.interval == 1 and last and step == last + 2:
        step = last + 1  # every step is logged, and some NVIDIA releases count one ahead in this message
    return trouble._replace(step=step, certain=trouble.certain and trouble.row == len(run))


def _stopped(run: Run, stop: Event, chain: Chain | None) -> Trouble:
    """`TrainingDiverged`: a collapse if the scale fell to its minimum under a finite loss."""
    first = chain.skips[0] if chain else stop
    fell = chain is not None and chain.at_floor > 0 and first.kind == "overflow" and (first.scale or 0) > 1
    nan_loss = len(run) > 0 and run.records.nans[-1] > 0 and bad_loss(run, len(run) - 1)
    collapsed = fell and not nan_loss
    summary = "too many steps in a row were skipped, so the run was stopped"
    trouble = from_event(run, first, "scale_collapse" if collapsed else "nonfinite", "stopped", summary, True)
    step = next((event.step for event in run.of_kind("first bad") if event.place >= stop.place), first.step)
    step = first.step if collapsed else step  # the message leaves out the overflows above the minimum
    return trouble._replace(step=step, evidence=[*trouble.evidence, stop.place], weights_intact=True)


def lasting_skips(run: Run, chain: Chain | None) -> Trouble | None:
    """The log ends on steps that were reported as non-finite, with no good one after them."""
    if chain and chain.skips[-1].kind == "skipped":
        summary = f"the log ends with {count(chain.length, 'non-finite step')}, skipped"
        verdict, rule = (
            ("nonfinite", "skipping") if chain.length >= LASTING_NORM else ("unknown", "too early")
        )
        return from_event(run, chain.skips[0], verdict, rule, summary)._replace(weights_intact=True)
    for event in run.of_kind("applied"):
        if run.index_at(event.place) == len(run):
            return from_event(
                run, event, "unknown", "too early", "the log ends with a non-finite step, applied"
            )
    evaluations = run.of_kind("eval")
    if not run.has_loss and len(run) and evaluations and run.index_at(evaluations[-1].place) == len(run):
        summary = "the last evaluation is not finite, and no training loss is printed"
        return from_event(run, evaluations[0], "nonfinite", "nonfinite", summary)
    return None


def frequent(run: Run, skips: list[Event]) -> Trouble | None:
    """The loss keeps coming back, but most of the last records are not finite, and nothing shows a skip."""
    recent = range(max(0, len(run) - 2 * CERTAIN), len(run))
    bad = [index for index in recent if bad_loss(run, index)]
    if skips or run.of_kind("applied") or len(bad) < LASTING_NORM or 2 * len(bad) <= len(recent):
        return None
    summary = f"the loss is not finite in {len(bad)} of the last {len(recent)} records"
    return from_record(run, bad[0], "unknown", "too early", summary)
