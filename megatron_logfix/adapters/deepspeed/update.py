"""One `_take_model_step` of a DeepSpeed engine: measure, agree, and hold back a bad update."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch

from ...core.adapter import KnownNorm
from ...core.measure import UNCOUNTED
from ...core.models import in_place_of
from ...core.overrides import MissingSeam, Overrides, nothing
from ...core.ranks import to_floats
from ...core.step import FRAMEWORK, REQUESTED, Evidence, Step
from ...core.supervisor import Supervisor
from . import notes
from .gradients import EngineGradients
from .scale import EngineScale
from .state import inner_optimizers


class Update:
    """ZeRO's own norm is reused. The other wrappers miss or double some parameters, so there we measure."""

    def __init__(
        self,
        gradients: EngineGradients,
        scale: EngineScale,
        supervisor: Supervisor,
        evidence: Evidence,
        iteration: int,
    ) -> None:
        self.step: Step | None = None
        self.fatal: str | None = None  # DeepSpeed's own reason to end the run
        self._gradients, self._engine, self._optimizer = gradients, gradients.engine, gradients.optimizer
        self._scale, self._supervisor = scale, supervisor
        self._evidence, self._iteration = evidence, iteration
        self._during = Overrides()
        self._group_norms: list[Any] = []
        self._took_zeros_norm = False

    def make(self, take_model_step: Callable[[], Any]) -> None:
        """Run the engine's update, and hold it back if the supervisor says so."""
        with self._during:
            self._step_scale = self._scale.of_this_step(self._supervisor)
            if not self._listen_to_zero():
                self._decide()
            self._run(take_model_step)
        step = self.step
        assert step and step.grad_norm is not None
        if self._took_zeros_norm and step.loss_scale == 1 and not step.skipped and not step.bad_gradients:
            return  # the engine has the true norm already
        vars(self._engine)["_global_grad_norm"] = in_place_of(self._engine._global_grad_norm, step.grad_norm)

    def discard(self, take_model_step: Callable[[], Any]) -> None:
        """End a replay's step: the engine clears its gradients, and changes nothing else."""
        with self._during:
            self.step = Step(self._iteration, 0.0, reason=REQUESTED)
            self._hold_back()
            self._run(take_model_step)

    def _run(self, take_model_step: Callable[[], Any]) -> None:
        optimizer, during = self._optimizer, self._during
        if self._scale.dynamic and hasattr(optimizer, "_update_scale"):
            during.wrap(optimizer, "_update_scale", self._update_scale)
        if self._gradients.zero:
            during.set(optimizer, "has_overflow", self._has_overflow)
        if self._gradients.wrapped:
            during.wrap(optimizer, "step", self._wrapper_step)
        take_model_step()
        if self.step and self.step.skipped and not self._gradients.wrapped:
            self._gradients.drop()

    def _decide(self, norm_from_zero: Any = None) -> Step:
        gradients, known = self._gradients, None
        if norm_from_zero is not None:
            unseen = gradients.shares()[UNCOUNTED] if gradients.tensor_rank else ()
            known, self._took_zeros_norm = KnownNorm(norm_from_zero, unseen), True
        self.step = self._supervisor.decide(
            self._iteration, gradients, self._evidence, self._step_scale, known
        )
        if self.step.skipped:
            self._hold_back()
        return self.step

    def _hold_back(self) -> None:
        optimizer, during = self._optimizer, self._during
        if not self._gradients.wrapped:
            during.set(optimizer, "step", nothing)
            during.set(optimizer, "overflow", True)  # the engine then counts the skip and holds the rate
            return
        for inner in inner_optimizers(optimizer):
            during.set(inner, "step", nothing)
        during.set(optimizer, "_lazy_init_hp_params_optimizer_state", nothing)  # there may be no state yet

    # ZeRO takes its norm inside its step, so there the decision is made in one of these.

    def _listen_to_zero(self) -> bool:
        optimizer, gradients, during = self._optimizer, self._gradients, self._during
        # In a pipeline, some releases take each stage's norm apart, and others scale each stage differently.
        if not gradients.zero or gradients.stages > 1 or not getattr(optimizer, "compute_grad_norm", True):
            return False
        if gradients.zero_3:
            during.wrap(optimizer, "_get_norm_groups", self._stage3_norms)
            return True
        if self._engine.has_moe_layers:  # it averages the experts' norms where it should add their squares
            return False
        during.wrap(optimizer, gradients.group_norm, self._group_norm)
        during.wrap(optimizer, "scaled_global_norm", self._global_norm)
        return True

    def _has_overflow(self, *args: Any, **kwargs: Any) -> bool:
        """Our measurement takes the place of ZeRO's own pass, on which some releases' ranks disagree."""
        return (self.step or self._decide()).nonfinite_gradients

    def _group_norm(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = compute(*args, **kwargs)
        self._group_norms.append(norm)
        return norm * 1.0 if isinstance(norm, int) else norm  # some releases crash on their own integer -1

    def _global_norm(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = compute(*args, **kwargs)
        # A group's norm is -1 if it is not finite. The square of that is how a dead run comes to read 1.414.
        self.step = self.step or self._decide(_combined(self._group_norms))
        return norm

    def _stage3_norms(self, compute: Callable[[], Any]) -> Any:
        norms = compute()
        step = self.step or self._decide(_combined(norms))
        # Told of an infinite norm, recent releases take their own skip, which covers all their update paths.
        return [norm + math.inf for norm in norms] if step.skipped else norms

    # The scaler and the step of DeepSpeed's wrappers around the optimizer.

    def _update_scale(self, update_scale: Callable[[bool], Any], overflow: bool = False) -> None:
        if self.step and self.step.skipped and not self.step.nonfinite_gradients:
            return  # a skip of finite gradients says nothing of the scale
        try:
            update_scale(overflow)
        except Exception as error:
            if "minimum" not in str(error) or not self._supervisor.settings.skip:
                raise
            self.fatal = f"DeepSpeed's own check ended the run ({error})"
        if not self._scale.autocast_scaler and self._scale.current() > self._step_scale.value:
            self._during.wrap(self._optimizer, "unscale_and_clip_grads", self._unscale_after_growth)

    def _unscale_after_growth(self, unscale: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._supervisor.reporter.note(notes.HALVED_ON_GROWTH)
        return unscale(*args, **kwargs)

    def _wrapper_step(self, wrapper_step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        optimizer, gradients = self._optimizer, self._gradients
        if gradients.zero:
            wrapper_step(*args, **kwargs)
            skipped = optimizer.overflow
            if self._is_our_own_skip():
                for buffer in gradients.lasting_buffers():
                    buffer.detach().zero_()
        elif self._is_our_own_skip():
            gradients.drop()  # BF16_Optimizer's step would die on its assert
            skipped = True
        else:
            skipped = not self._reaches_inner_step(wrapper_step, *args, **kwargs)
        if self.step is None:
            raise MissingSeam(f"a gradient norm during {type(optimizer).__name__}.step")
        if skipped and not self.step.skipped:
            self.step.reason = FRAMEWORK
        if self.step.skipped or getattr(optimizer, "overflow", False):
            # Only until the engine has read it: ZeRO saves this flag, and in bf16 would never clear it again.
            self._during.set(optimizer, "overflow", self.step.skipped)

    def _is_our_own_skip(self) -> bool:
        """An fp16 overflow is left to DeepSpeed, which lowers the scale and clears up as it always does."""
        step = self.step
        return bool(step and step.skipped and not (step.nonfinite_gradients and self._engine.fp16_enabled()))

    def _reaches_inner_step(self, wrapper_step: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
        calls: list[Any] = []
        with Overrides() as during:
            during.wrap(self._optimizer.optimizer, "step", lambda step, *a, **k: calls.append(step(*a, **k)))
            wrapper_step(*args, **kwargs)
        if not calls and self.step and not self.step.bad_gradients and not self._optimizer.overflow:
            self._supervisor.reporter.note(notes.NO_UPDATE)
        return bool(calls)


def _combined(norms: list[Any]) -> Any:
    """The norm of ZeRO's group norms, in which its -1 becomes NaN. Tensors stay on their device, unread."""
    if not all(isinstance(norm, torch.Tensor) for norm in norms):  # old releases give some as numbers
        return math.sqrt(sum(norm * norm if norm >= 0 else math.nan for norm in to_floats(norms)))
    if len(norms) == 1:
        return torch.threshold(norms[0], -0.5, math.nan)
    return torch.threshold(torch.stack(norms), -0.5, math.nan).double().norm()
