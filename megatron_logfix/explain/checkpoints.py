"""Which checkpoints a log shows, and which of them were saved before the trouble."""

from __future__ import annotations

from typing import NamedTuple

from .records import Run
from .rules.judge import Judgement
from .rules.trouble import BROKEN


class Checkpoint(NamedTuple):
    step: int | None
    name: str | None
    place: int
    trusted: bool


def checkpoints_of(runs: list[Run], judgements: list[Judgement]) -> list[Checkpoint]:
    """Those that the last run stands on, in order, each once."""
    kept: list[Checkpoint] = []
    for run, judgement in zip(runs, judgements):
        # What an earlier run saved beyond this one's starting point belongs to a path that was given up.
        start = run.step(0)
        if start is not None:
            kept = [saved for saved in kept if run.inherited and (saved.step or 0) <= start]
        if kept and judgement.verdict in BROKEN and judgement.troubles[-1].index == 0:
            kept[-1] = kept[-1]._replace(trusted=False)  # most likely the one that it loaded
        kept += _saved_by(run, judgement)
    return kept


def _saved_by(run: Run, judgement: Judgement) -> list[Checkpoint]:
    """One save takes several lines, with no record between them. An unnamed step is the last record's."""
    saves: dict[int, Checkpoint] = {}
    last_index = -1
    for event in run.of_kind("checkpoint"):
        index = run.index_at(event.place)
        step = run.step(index - 1) if event.step is None else event.step
        save = Checkpoint(step, event.name, event.place, _is_trusted(run, judgement, index, event.step))
        if index == last_index:
            key, before = saves.popitem()
            if event.step is None or before.step in (event.step, run.step(index - 1)):
                saves[key] = save._replace(name=before.name or save.name, step=event.step or before.step)
                continue
            saves[key] = before
        saves[event.place] = save
        last_index = index
    return list(saves.values())


def _is_trusted(run: Run, judgement: Judgement, index: int, step: int | None) -> bool:
    """Trusted if it holds no step beyond the last good record."""
    if judgement.verdict not in BROKEN:
        return True
    trouble = judgement.troubles[-1]
    if trouble.weights_intact or trouble.index == len(run):
        return True
    last_good = run.step(trouble.index - 1)
    if step is not None and last_good is not None and index >= trouble.index - 1 and _counts_on(run):
        return step <= last_good
    return index <= trouble.index and trouble.index > 0


def _counts_on(run: Run) -> bool:
    """Whether the steps are counted from the start of training, as a checkpoint's are."""
    return "megatron" in run.traits or run.records.epoch[-1] < 0
