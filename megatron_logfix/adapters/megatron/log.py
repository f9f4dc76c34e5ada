"""Runs a fork's own `training_log` on true values, and corrects the line on its way to the printer."""

from __future__ import annotations

import logging
import math
import sys
from collections import Counter
from dataclasses import replace
from numbers import Real
from typing import Any, Callable

import torch

from ...core import line
from ...core.models import in_place_of
from ...core.overrides import MissingSeam, Overrides, nothing
from ...core.step import REQUESTED, Step
from ...core.supervisor import Supervisor
from ...core.window import Window

LINE_NOT_SEEN = (
    "training_log did not print its line through a printer that the patch knows, so that line is not "
    "corrected (see docs/forks.md). Bad steps are still skipped and reported"
)
_LAST_RANK_PRINTERS = ("print_rank_last", "print_all_nodes")
_ADVANCED, _SKIPPED = "advanced iterations", "skipped iterations"
_NAN_KEYS = ("nan iterations", "got nan")


class Log:
    def __init__(self, home: Any) -> None:
        """`home` is the module that defines `training_log`."""
        self._home = home
        self._printers = [
            (home, name) for name in (*_LAST_RANK_PRINTERS, "print_rank_0") if hasattr(home, name)
        ]
        loggers = [getattr(home, name, None) for name in ("log", "logger")]
        self._printers += [(logger, "info") for logger in loggers if hasattr(logger, "info")]
        if not self._printers:
            raise MissingSeam(f"{home.__name__}.print_rank_last")
        self.last_rank_prints = self._printers[0][1] in _LAST_RANK_PRINTERS
        self._window = Window()
        self._forks_totals: Any = None
        self._last_losses: Any = None
        self._left_out: Counter[str] = Counter()  # see _Totals
        # These belong to one call of `training_log`.
        self._printed = False
        self._totals: _Totals | None = None
        self._supervisor: Supervisor | None = None

    def write(
        self,
        training_log: Callable[..., Any],
        given: dict[str, Any],
        step: Step | None,
        args: Any,
        supervisor: Supervisor | None,
    ) -> Any:
        window = self._window
        if given["total_loss_dict"] is not self._forks_totals:  # another training loop has begun
            self._forks_totals = given["total_loss_dict"]
            window.reset()
        step = self._hand_over(given, step)
        due = step.iteration % args.log_interval == 0 or given.get("is_first_iteration")
        self._supervisor, self._totals, self._printed = supervisor, None, False
        if tells := (due or step.skipped or step.counts_as_nan):
            window.read()
        if tells and type(self._forks_totals) is dict:  # we cannot stand in for another kind
            self._totals = _Totals(self._forks_totals, window, step, self._left_out)
            given["total_loss_dict"] = self._totals
        with Overrides() as during:
            for owner, name in self._printers:
                during.wrap(owner, name, self._print)
            result = training_log(given)
        if self._totals is not None:
            self._forks_totals.clear()
            self._forks_totals.update(self._totals.items())
        if tells:
            self._send_totals(step, args)
        if due and not self._printed and supervisor:
            supervisor.reporter.note(LINE_NOT_SEEN)
        if self._printed or due:
            window.reset()
            self._left_out.clear()
        return result

    def _print(self, printer: Callable[..., Any], text: Any = "", *args: Any, **kwargs: Any) -> Any:
        if getattr(printer, "__func__", None) is logging.Logger.info:
            kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1  # its prefix may name the caller
            if args and line.is_log_line(text):
                text, args = logging.LogRecord("", 0, "", 0, text, args, None).getMessage(), ()
        if line.is_log_line(text) and not self._printed:
            self._printed, supervisor = True, self._supervisor
            text = line.corrected(text, self._window, self._totals.other_losses if self._totals else {})
            while supervisor and self._window.unannounced:
                late = self._window.unannounced.pop(0)
                supervisor.reporter.bad_step(late, streak=0, last_update=supervisor.saves.last_update)
        return printer(text, *args, **kwargs)

    def _hand_over(self, given: dict[str, Any], step: Step | None) -> Step:
        """Add the step to the window, and put its true values among the fork's arguments."""
        losses = given["loss_dict"]
        repeated, self._last_losses = losses is self._last_losses, losses
        if step is None or step.grad_norm is None:
            # No update was reached, and the fork may be handing on the last step's values.
            if repeated and given["skipped_iter"]:
                losses, given["grad_norm"] = {}, None
            norm, scale = given.get("grad_norm"), float(given["loss_scale"] or 1)
            reason = step.reason if step else REQUESTED if given["skipped_iter"] else None
            step = Step(given["iteration"], norm if norm is None else float(norm), scale, reason)
        if step.iteration != given["iteration"]:
            step = replace(step, iteration=given["iteration"])
        self._window.add(step, losses)
        given["skipped_iter"] = int(step.skipped)
        if step.skipped:  # the forks then call tensor methods on each loss
            numbers = {key: torch.as_tensor(loss) for key, loss in losses.items() if isinstance(loss, Real)}
            given["loss_dict"] = {**losses, **numbers}
        if "grad_norm" in given:
            given["grad_norm"] = in_place_of(given["grad_norm"], step.grad_norm)
        if given["loss_scale"] is not None:
            given["loss_scale"] = in_place_of(given["loss_scale"], step.loss_scale)
        return step

    def _send_totals(self, step: Step, args: Any) -> None:
        """Running totals to alert on. They go out with each line and each bad step, whatever the interval."""
        totals = self._window.totals
        writer: Any = (
            getattr(args, "tensorboard_writer", None)
            or getattr(self._home, "get_tensorboard_writer", nothing)()
        )
        for tag, total in totals.items() if writer else ():
            writer.add_scalar(tag, total, step.iteration)
        if step.counts_towards_stop and hasattr(writer, "flush"):  # a stop may follow
            writer.flush()
        if run := getattr(sys.modules.get("wandb"), "run", None):
            # Without a step: W&B drops what a fork logs later under a step below one that it has seen.
            run.log({**totals, "logfix/iteration": step.iteration}, commit=False)


class _Totals(dict):  # type: ignore[type-arg]
    """The fork's running totals, during one call of `training_log` that prints or follows a bad step.

    Some forks send them to W&B, so our losses and the nan count read true. The fork also adds up losses of
    its own here, such as a router's. It counts skipped steps in the sum but not in the divisor, and one NaN
    would spoil the whole window, so those are averaged here.
    """

    def __init__(self, totals: dict[str, Any], window: Window, step: Step, left_out: Counter[str]) -> None:
        super().__init__(totals)
        self._window, self._left_out, self._ours = window, left_out, window.losses
        self._on_bad_step = step.skipped or step.counts_as_nan
        others = (key for key, total in totals.items() if self._is_another_loss(key, total))
        self._before = {key: totals[key].clone() for key in others} if self._on_bad_step else {}
        self._sums: dict[str, tuple[torch.Tensor, int]] = {}

    def __getitem__(self, key: str) -> Any:
        window, total = self._window, super().__getitem__(key)
        if key in _NAN_KEYS:
            return window.nan
        if key in self._ours and _ADVANCED in self and (window.nan or window.skipped):
            return in_place_of(total, self._ours[key] * max(1, self[_ADVANCED]))
        return total

    def __setitem__(self, key: str, total: Any) -> None:
        if self._is_another_loss(key, total) and key not in self._sums:
            if self._on_bad_step and not total.isfinite().all():
                total = self._before.get(key, torch.zeros_like(total))
                self._left_out[key] += 1
            self._sums[key] = total, self.get(_ADVANCED, 0) + self.get(_SKIPPED, 0) - self._left_out[key]
        super().__setitem__(key, total)

    @property
    def other_losses(self) -> dict[str, float]:
        return {
            key: float(total) / steps if steps > 0 else math.nan for key, (total, steps) in self._sums.items()
        }

    def _is_another_loss(self, key: str, total: Any) -> bool:
        return torch.is_tensor(total) and total.numel() == 1 and key not in self._ours
