"""The two ways in which the Trainer updates: through Accelerate, or through a DeepSpeed engine."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable

import torch

from ...core.adapter import KnownNorm, Loop
from ...core.models import has_fsdp1, parameters_of
from ...core.overrides import Overrides, nothing
from ...core.policy import Policy
from ...core.ranks import Ranks
from ...core.settings import Settings
from ...core.step import Evidence, Step
from ...core.supervisor import Supervisor
from ..parameters import ParameterGradients, called_module, scale_of, was_unscaled, without_accelerate

NO_GRADIENTS = (
    "warning: the Trainer's optimizer was handed no gradients. If the weights are updated elsewhere, as LOMO "
    "and layerwise optimizers do in the backward pass, they are unguarded, and a NaN would reach them"
)
CLOSURE = (
    "warning: the Trainer's optimizer was handed a closure, and the gradients that it makes are unguarded"
)
# The second half of torch's clipping, as Accelerate and as `clip_grad_norm_` call it.
_SCALINGS = (
    (torch.nn.utils, "clip_grads_with_norm_"),
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
)


class TorchUpdate:
    """The update of a torch optimizer under Accelerate: on one rank, with DDP or with FSDP."""

    def __init__(self, trainer: Any, settings: Settings, for_the_run: Overrides) -> None:
        self.trainer, self.model, self._for_the_run = trainer, trainer.model_wrapped, for_the_run
        ranks = Ranks([None] if trainer.args.world_size > 1 else [], trainer.args.device)
        self.loop = Loop(None, ranks, [self.model], lambda: [self._optimizer()])
        layout = getattr(trainer.accelerator, "parallelism_config", None)
        self.loop.splits_model = getattr(layout, "non_data_parallel_size", 1) > 1
        self._is_fsdp1 = has_fsdp1(self.model)
        self._recorder: Any = None
        self._step: Step | None = None

    def follow(self, supervisor: Supervisor, iteration: int, evidence: Evidence, during: Overrides) -> None:
        trainer = self.trainer
        self._supervisor, self._iteration, self._evidence = supervisor, iteration, evidence
        self._during, self._norm = during, None
        if supervisor.locator and not self._recorder:
            self._recorder = supervisor.locator.recorder(called_module(self.model))
            self._for_the_run.on_undo(self._recorder.close)
        during.wrap(trainer.accelerator, "clip_grad_norm_", self._clip_parameters)
        if hasattr(trainer, "_mixed_mesh_grad_norm"):
            during.wrap(trainer, "_mixed_mesh_grad_norm", self._clip_model)
        during.patch(trainer.optimizer, "step", self._optimizer_step)  # a scheduler looks for its mark on it

    def after_micro_batch(self, loss: torch.Tensor) -> None:
        self._evidence.saw(loss)
        self._norm = None
        if self._step:  # a subclass has stepped inside `training_step`, before this loss was known
            self._step.loss = None

    def outcome(self) -> tuple[Step | None, str | None]:
        step, self._step = self._step, None
        if self._recorder:
            self._evidence.tape = self._recorder.take()
        if step and step.skipped:
            self._optimizer().zero_grad()  # the Trainer clears only the model's gradients
        return step, None

    def _optimizer(self) -> Any:
        return without_accelerate(self.trainer.optimizer)

    def _clip_model(self, clip: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        return self._clip(partial(clip, model, *args, **kwargs), list(model.parameters()))

    def _clip_parameters(self, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if torch.is_tensor(parameters) else list(parameters)
        return self._clip(partial(clip, parameters, *args, **kwargs), parameters)

    def _clip(self, clip: Callable[[], Any], parameters: list[Any]) -> Any:
        with Overrides() as during:
            for owner, name in _SCALINGS if self._supervisor.settings.skip else ():
                if hasattr(owner, name):
                    during.wrap(owner, name, _scale_if_finite)
            self._norm = clip()
        self._measured = {(id(p.grad), p.grad._version) for p in parameters if p.grad is not None}
        return self._norm

    def _optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        optimizer, scaler = self._optimizer(), self.trainer.accelerator.scaler
        step = self._step = self._decide(optimizer, scaler)
        if any(map(callable, (*args, *kwargs.values()))):
            self._supervisor.reporter.once(CLOSURE, CLOSURE)
        if not (step and step.skipped and self._supervisor.settings.skip):
            Policy.updating = step is not None
            try:
                return original(*args, **kwargs)
            finally:
                Policy.updating = False  # an optimizer that a callback steps next is not guarded
        if scaler is not None and scaler.is_enabled():  # it goes by the verdict of all ranks
            if not was_unscaled(scaler, optimizer):
                scaler.unscale_(optimizer)
            for found in scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values():
                found.fill_(float(step.nonfinite_gradients))
            if step.routine:
                return original(*args, **kwargs)
            scaler.update()
        self._during.set(self.trainer.optimizer, "_is_overflow", True)  # how Accelerate tells of a skip
        _hold_the_rate(self.trainer, self._during)  # a second `train()` may not ask Accelerate
        return None

    def _decide(self, optimizer: Any, scaler: Any) -> Step | None:
        supervisor, ranks = self._supervisor, self.loop.ranks
        gradients = ParameterGradients(parameters_of([optimizer]), ranks)
        if self._step and (self._step.skipped or not gradients.tensors):  # a subclass has stepped already
            return self._step
        if not supervisor.policy.has_updated and not ranks.total([len(gradients.tensors)])[0]:
            supervisor.reporter.once(NO_GRADIENTS, NO_GRADIENTS)
            return None
        known, scale = self._known_norm(gradients), scale_of(scaler, [optimizer], ranks.device)
        return supervisor.decide(self._iteration, gradients, self._evidence, scale, known)

    def _known_norm(self, gradients: ParameterGradients) -> KnownNorm | None:
        if self._norm is None and self._is_fsdp1:  # only it knows which of its gradients are shards
            self.trainer.accelerator.clip_grad_norm_(self.model.parameters(), math.inf)
        if self._norm is None:
            return None
        # A callback between the clip and the update may write gradients through `.data`, leaving no trace.
        handler = self.trainer.callback_handler
        hooks = [getattr(callback, "on_pre_optimizer_step", nothing) for callback in handler.callbacks]
        trusted = all(
            getattr(hook, "__module__", "") in ("transformers.trainer_callback", nothing.__module__)
            for hook in hooks
        )
        unseen = [g for g in gradients.tensors if not trusted or (id(g), g._version) not in self._measured]
        norm = self._norm.full_tensor() if hasattr(self._norm, "full_tensor") else self._norm
        return KnownNorm(norm, unseen, clipped=True)


def _scale_if_finite(
    scale: Any, parameters: Any, max_norm: float, norm: Any, *args: Any, **kwargs: Any
) -> Any:
    """Clipping by a NaN would spread it to every gradient, and hide which ones it came from."""
    return scale(parameters, max_norm, norm.nan_to_num(0, 0), *args, **kwargs)


class EngineUpdate:
    """DeepSpeed's update, which is made inside `training_step`. The engine's own watch holds it back."""

    def __init__(self, trainer: Any, settings: Settings, for_the_run: Overrides) -> None:
        from ..deepspeed.engine import watch_of

        self.trainer, self._watch = trainer, watch_of(trainer.model_wrapped, settings)
        self.loop = self._watch.supervisor.loop
        self._logs_another_loss = False
        if self._watch.replays:
            for_the_run.on_undo(self._watch.replays.close)

    def follow(self, supervisor: Supervisor, iteration: int, evidence: Evidence, during: Overrides) -> None:
        watch, self._iteration, self._evidence, self._during = self._watch, iteration, evidence, during
        watch.follow(supervisor, iteration, evidence, during)
        during.wrap(watch.engine, "backward", self._backward)
        during.patch(self.trainer.optimizer, "step", self._optimizer_step)
        if watch.replays:
            watch.replays.record_calls()

    def after_micro_batch(self, loss: torch.Tensor) -> None:
        self._evidence.losses[-1:] = [loss.detach()]  # the number that the Trainer logs

    def outcome(self) -> tuple[Step | None, str | None]:
        step, fatal = self._watch.outcome()
        if step and self._logs_another_loss:
            step.loss = None
        self._evidence.tape = self._watch.replays and self._watch.replays.take_calls()
        return step, fatal

    def _backward(self, original: Callable[..., Any], loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._evidence.saw(loss)  # now, because the last micro-batch's update comes before its return
        accumulates = self._watch.engine.gradient_accumulation_steps() > 1
        self._logs_another_loss = accumulates and kwargs.get("scale_wrt_gas", True)  # as early 4.x does
        return original(loss, *args, **kwargs)

    def _optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        supervisor = self._watch.supervisor
        step = supervisor.last_step
        if step and step.iteration == self._iteration and step.skipped and supervisor.settings.skip:
            _hold_the_rate(self.trainer, self._during)
        return original(*args, **kwargs)


def _hold_the_rate(trainer: Any, during: Overrides) -> None:
    during.set(trainer, "lr_scheduler", _IdleScheduler(trainer.lr_scheduler))


class _IdleScheduler:
    """Stands in for a scheduler. A `step` of ours on the scheduler itself would reach its `state_dict`."""

    step = staticmethod(nothing)

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)
