"""Which checkpoints a log shows, and which of them were saved before the trouble."""

from __future__ import annotations

from typing import NamedTuple

from .records import Run
from .rules.judge import Judgement
from .rules.trouble import BROKEN


class Checkpoint(NamedTuple):
    step: int | None  # as the log states it
    name: str | None
    after_step: int | None  # that of the last record before it
    place: int
    trusted: bool

    def as_dict(self) -> dict[str, object]:
        return {"step": self.step, "name": self.name, "after_step": self.after_step}


def checkpoints_of(runs: list[Run], judgements: list[Judgement]) -> list[Checkpoint]:
    """Those that the last run stands on, in order, each once."""
    kept: list[Checkpoint] = []
    for run, judgement in zip(runs, judgements):
        # What an earlier run saved beyond this one's starting point belongs to a path that was given up.
        start = run.step(0)
        if start is not None:
            kept = [
                saved for saved in kept if run.inherited and (saved.step or saved.after_step or 0) <= start
            ]
        if kept and judgement.verdict in BROKEN and judgement.troubles[-1].row == 0:
            kept[-1] = kept[-1]._replace(trusted=False)  # most likely the one that it loaded
        kept += _saved_by(run, judgement)
    return kept


def _saved_by(run: Run, judgement: Judgement) -> list[Checkpoint]:
    """One save takes several lines, which name the same step or have no record between them."""
    saves: list[Checkpoint] = []
    for event in run.of_kind("checkpoint"):
        index = run.index_at(event.place)
        step, name, place = event.step, event.name, event.place
        if saves:
            last = saves[-1]
            both_stated = step is not None and last.step is not None
            if step == last.step if both_stated else run.index_at(last.place) == index:
                step, name, place = last.step if step is None else step, last.name or name, saves.pop().place
        index = run.index_at(place)
        saves.append(
            Checkpoint(step, name, run.step(index - 1), place, _is_trusted(run, judgement, index, step))
        )
    return saves


def _is_trusted(run: Run, judgement: Judgement, index: int, step: int | None) -> bool:
    """Trusted if it holds no step beyond the last good record."""
    if judgement.verdict not in BROKEN:
        return True
    trouble = judgement.troubles[-1]
    if trouble.weights_intact or trouble.row == len(run):
        return True
    last_good = run.step(trouble.row - 1)
    if step is not None and last_good is not None and index >= trouble.row - 1 and _counts_on(run):
        return step <= last_good
    return index <= trouble.row and trouble.row > 0


def _counts_on(run: Run) -> bool:
    """Whether the steps are counted from the start of training, as a checkpoint's are."""
    return "megatron" in run.traits or run.records.epoch[-1] < 0
