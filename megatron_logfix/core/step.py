"""What happened in one training step, in terms that no framework owns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

# Adam squares each gradient in float32, which holds squares up to (1.84e19)**2.
LARGEST_NORM = 1.8e19

# Why an update was not applied.
NONFINITE = "nonfinite"
TOO_LARGE = "too_large"
SPIKE = "spike"
REQUESTED = "skip_steps"
FRAMEWORK = "framework"


class BadBatch(NamedTuple):
    rank: int
    micro_batch: int
    samples: tuple[int, int] | None


@dataclass
class Origin:
    """Where a bad step came from. A field is None where it is not known."""

    rank: int | None = None
    micro_batch: int | None = None
    samples: tuple[int, int] | None = None  # first and last, counted as consumed samples
    place: str | None = None  # "data", "weight", "forward", "loss" or "backward"
    module: str | None = None  # qualified name; "" is the model itself
    weight: str | None = None
    value: str | None = None  # "nan" or "inf", as it first appeared
    note: str | None = None  # why there is no place, or a caveat on it
    parameters: list[str] = field(default_factory=list)  # with bad gradients, before clipping
    gradient_ranks: list[int] = field(default_factory=list)  # the ranks that held those gradients
    host: str | None = None  # of `rank`
    reproduced: bool | None = None  # whether a replay met the fault again; None if none ran to its end
    alone: bool = False  # the fault is known to have arisen on `rank`, and on no other
    all_parameters: bool = False  # every gradient was bad, so their names tell nothing
    bad_batches: list[BadBatch] = field(default_factory=list)  # the first few with a non-finite loss


@dataclass
class Step:
    iteration: int
    grad_norm: float | None  # None only where the framework never reached its optimizer
    loss_scale: float = 1.0
    reason: str | None = None  # why the update was not applied, if it was not
    loss: float | None = None  # the mean over ranks and micro-batches; None if it was left on the device
    dynamic_scale: bool = False
    at_minimum_scale: bool = False
    usual_norm: float | None = None  # set if this step's norm is a spike
    origin: Origin | None = None

    @property
    def skipped(self) -> bool:
        return self.reason is not None

    @property
    def nonfinite_loss(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)

    @property
    def nonfinite_gradients(self) -> bool:
        return self.grad_norm is not None and not math.isfinite(self.grad_norm)

    @property
    def bad_gradients(self) -> bool:
        return self.grad_norm is not None and unusable(self.grad_norm)

    @property
    def overflow(self) -> bool:
        """A dynamic loss scale was too high for this step: skipped, but not counted as nan."""
        return self.dynamic_scale and self.skipped and self.nonfinite_gradients and not self.nonfinite_loss

    @property
    def routine(self) -> bool:
        """An overflow that the scaler can still cure."""
        return self.overflow and self.loss_scale > 1 and not self.at_minimum_scale

    @property
    def counts_as_nan(self) -> bool:
        return self.nonfinite_loss or (self.nonfinite_gradients and not self.overflow)

    @property
    def counts_towards_stop(self) -> bool:
        return self.reason in (NONFINITE, TOO_LARGE, FRAMEWORK) and not self.routine


@dataclass
class Evidence:
    """What one rank keeps of a step while it runs, in case it turns out bad."""

    losses: list[Any] = field(default_factory=list)  # one for each micro-batch, on the device
    tape: Any = None  # a locate.tape.Tape, when the step's batches are kept
    # From a micro-batch's index, or None for the whole step, to its first and last sample.
    samples: Callable[[int | None], tuple[int, int] | None] = lambda micro_batch: None
    step_loss: Any = None  # where the micro-batches' own losses are not known
    parameters: dict[str, bool] = field(default_factory=dict)  # whether each one's gradient was bad

    def saw(self, loss: Any) -> None:
        """Take the loss of the next micro-batch."""
        self.losses.append(loss.detach() if loss.ndim == 0 else loss.detach().mean())
        if self.tape:
            self.tape.produced(loss)


def unusable(norm: float) -> bool:
    """Whether gradients of this norm would leave the weights or the optimizer's state non-finite."""
    return not norm < LARGEST_NORM
