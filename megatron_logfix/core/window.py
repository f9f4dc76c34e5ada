"""The steps between two log lines, and the figures that the line reports for them."""

from __future__ import annotations

import math
from dataclasses import replace
from numbers import Real
from typing import Any, Mapping

from torch import Tensor

from .ranks import to_floats
from .step import Step

_MOST_UNREAD = 1000  # steps; keeps memory flat however long the window is


class Window:
    """Call `read()` before using the counters or `losses`: until then, losses stay on their device."""

    def __init__(self) -> None:
        self.skipped_in_all = self.nan_in_all = 0  # these two outlast a reset
        self.reset()

    def reset(self) -> None:
        self.last: Step | None = None
        self.skipped = self.nan = 0
        self.unannounced: list[Step] = []  # steps whose non-finite loss only `read()` found
        self._unread: list[tuple[Step, dict[str, Any]]] = []
        self._finite: dict[str, list[float]] = {}  # sum and count
        self._nonfinite: dict[str, float] = {}

    def add(self, step: Step, losses: Mapping[str, Any]) -> None:
        """Whatever in `losses` is not a single number is passed over."""
        self.last = step
        kept: dict[str, Any] = {}
        for key, loss in losses.items():
            if isinstance(loss, Tensor) and loss.numel() == 1:
                # A framework may write its next loss into the same tensor.
                kept[key] = (loss.detach() if loss.requires_grad else loss).clone()
            elif isinstance(loss, Real):
                kept[key] = loss
        self._unread.append((step, kept))
        if len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> None:
        if not self._unread:
            return
        unread, self._unread = self._unread, []
        values = iter(to_floats([value for _, losses in unread for value in losses.values()]))
        for step, losses in unread:
            self._count(step, dict(zip(losses, values)))

    @property
    def losses(self) -> dict[str, float]:
        """Each key's mean over its finite steps, or nan or inf if it had none."""
        return {key: total / n if n else self._nonfinite[key] for key, (total, n) in self._finite.items()}

    @property
    def totals(self) -> dict[str, int]:
        """The running totals, under the names that trackers show."""
        return {"logfix/skipped-iterations": self.skipped_in_all, "logfix/nan-iterations": self.nan_in_all}

    def _count(self, step: Step, losses: dict[str, float]) -> None:
        for key, loss in losses.items():
            total = self._finite.setdefault(key, [0.0, 0])
            if math.isfinite(loss):
                total[0] += loss
                total[1] += 1
                continue
            self._nonfinite[key] = self._nonfinite.get(key, 0.0) + loss
            if not step.nonfinite_loss:
                step = replace(step, loss=loss)
                if not step.bad_gradients:
                    self.unannounced.append(step)
        self.skipped += step.skipped
        self.skipped_in_all += step.skipped
        self.nan += step.counts_as_nan
        self.nan_in_all += step.counts_as_nan
