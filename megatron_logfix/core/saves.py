"""Which checkpoint is the last good one, and keeping it so.

Weights are proven once a healthy step has been taken from them. If they fail a step first, their
checkpoints are marked as suspect, and the loop deletes no checkpoint, until a healthy step clears them.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple

from . import marks
from .adapter import Loop
from .overrides import Overrides
from .step import Step


class Checkpoint(NamedTuple):
    folder: Path
    iteration: int

    def __str__(self) -> str:
        return f"iteration {self.iteration} in {self.folder}"


class Saves:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.loaded: Checkpoint | None = None
        self.last_good: Checkpoint | None = None
        self.last_update: int | None = None  # the iteration that made the present weights
        self.first_bad: int | None = None  # the first that they failed, in this job or an earlier one
        self._unproven: list[Checkpoint] = []  # the checkpoints of the present weights
        self._deletion = Overrides()
        self._put_off: dict[Any, Callable[[], Any]] = {}  # the loop's deletions, until a healthy step

    def resumed(self, checkpoint: Checkpoint) -> None:
        """The mark in a suspect checkpoint carries the trouble on from an earlier job."""
        mark = marks.read(checkpoint.folder) or {}
        self.loaded, self.last_good = checkpoint, last_good_of(mark, checkpoint.folder)
        self.last_update = mark.get("last_update", checkpoint.iteration)
        self.first_bad = mark.get("first_bad")
        same = [name for name in mark.get("same_weights", ()) if name != checkpoint.folder.name]
        self._unproven = [checkpoint._replace(folder=checkpoint.folder.with_name(name)) for name in same]
        self._unproven.append(checkpoint)
        self._put_off.clear()
        self._deletion.undo()
        if mark:
            self._loop.stop_deleting(self._deletion)

    def saved(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.folder.exists():  # the loop put this one somewhere of its own
            return
        if self.last_good and self.last_good.folder == checkpoint.folder:  # one name for every save
            self.last_good = None
        self._unproven = [each for each in self._unproven if each.folder != checkpoint.folder] + [checkpoint]
        if self.first_bad is None:
            self._unmark([checkpoint])

    def passed(self, step: Step) -> None:
        """The present weights have made a healthy step, and are replaced by its update."""
        if self.first_bad is not None:
            self._unmark(self._unproven)
            self._deletion.undo()
        if self._unproven:
            self.last_good, self._unproven = self._unproven[-1], []
        self.last_update, self.first_bad = step.iteration, None
        self.delete_old()

    def delete_once_proven(self, delete: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Put off a save's deletion of older checkpoints, since the last update may have ruined its weights.

        Of several calls of one function, only the last is made.
        """
        self._put_off[delete] = partial(delete, *args, **kwargs)

    def delete_old(self) -> None:
        """Make the deletions that were put off, unless the weights have failed."""
        while self._put_off and self.first_bad is None:
            self._put_off.popitem()[1]()

    def failed(self, step: Step) -> None:
        if self.first_bad is None:
            self.first_bad = step.iteration
            self._loop.stop_deleting(self._deletion)
            self.mark()

    def mark(self, stopped: bool = False) -> None:
        """Mark the present weights' checkpoints, if they have failed. Others' folders are left alone."""
        home = self._loop.save_folder
        if self.first_bad is None or home is None or not self._loop.ranks.speaks:
            return
        own = [each.folder for each in self._unproven if each.folder.parent.resolve() == home.resolve()]
        details = {**self.trouble(), "stopped": stopped, "same_weights": [folder.name for folder in own]}
        for folder in own:
            with suppress(OSError):
                marks.write(folder, details)

    def trouble(self) -> dict[str, Any]:
        """What a mark, and a stop in the record, tell a later job."""
        good = self.last_good and {
            "folder": str(self.last_good.folder),
            "iteration": self.last_good.iteration,
        }
        return {"first_bad": self.first_bad, "last_update": self.last_update, "last_good": good}

    def _unmark(self, checkpoints: list[Checkpoint]) -> None:
        for checkpoint in checkpoints if self._loop.ranks.speaks else ():
            with suppress(OSError):
                marks.remove(checkpoint.folder)


def last_good_of(mark: dict[str, Any], marked: Path) -> Checkpoint | None:
    if not mark.get("last_good"):
        return None
    folder = Path(mark["last_good"]["folder"])
    moved = marked.with_name(folder.name)  # the run's whole folder may have moved since
    return Checkpoint(folder if folder.exists() else moved, mark["last_good"]["iteration"])
