"""The Hugging Face Trainer: follows a call of `train()` through the instance's methods, not its class's."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Callable

import torch

from ..core.adapter import KnownNorm, Loop
from ..core.models import has_fsdp1, is_engine, parameters_of
from ..core.overrides import Overrides, nothing
from ..core.policy import Policy
from ..core.ranks import Ranks
from ..core.saves import Checkpoint
from ..core.settings import Settings
from ..core.step import Evidence, Step
from ..core.stopping import fail_again
from ..core.supervisor import Supervisor
from ..core.window import Window
from .parameters import ParameterGradients, called_module, scale_of, was_unscaled, without_accelerate

NO_GRADIENTS = (
    "warning: the Trainer's optimizer was handed no gradients. If the weights are updated elsewhere, as LOMO "
    "and layerwise optimizers do in the backward pass, they are unguarded, and a NaN would reach them"
)
CLOSURE = (
    "warning: the Trainer's optimizer was handed a closure, and the gradients that it makes are unguarded"
)
_SEAMS = ("accelerator", "_inner_training_loop", "_maybe_log_save_evaluate", "_save_checkpoint")
# The second half of torch's clipping, as Accelerate and as `clip_grad_norm_` call it.
_SCALINGS = (
    (torch.nn.utils, "clip_grads_with_norm_"),
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
)


def patch(module: Any, settings: Settings, overrides: Overrides) -> None:
    def train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with Overrides() as during:
            if _can_follow(module, trainer):  # if not, unguarded.py warns at the first update
                during.patch(trainer, "_inner_training_loop", partial(attempt, trainer))
            return original(trainer, *args, **kwargs)

    def attempt(trainer: Any, loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """With `auto_find_batch_size`, one `train()` makes several."""
        run = _Run(module, trainer, settings, kwargs.get("resume_from_checkpoint"), kwargs.get("trial"))
        return run.follow(partial(loop, *args, **kwargs))

    overrides.patch(module.Trainer, "train", train)


def _can_follow(module: Any, trainer: Any) -> bool:
    """Not where the gradients are still unreduced at the update, or are kept out of our sight."""
    return (
        all(hasattr(trainer, name) for name in _SEAMS)
        and trainer.accelerator.distributed_type not in ("XLA", "TPU", "MEGATRON_LM")
        and not getattr(trainer, "use_apex", False)
        and not getattr(module, "is_sagemaker_mp_enabled", nothing)()
    )


class _Run:
    """Each method that takes `original` stands in for the Trainer's, or its callback handler's."""

    supervisor: Supervisor  # from `on_train_begin` on, when the model and the optimizer are ready

    def __init__(self, module: Any, trainer: Any, settings: Settings, resume_from: Any, trial: Any) -> None:
        self.module, self.trainer, self.settings = module, trainer, settings
        self.resume_from, self.trial = resume_from, trial
        self._for_the_run, self._for_the_step = Overrides(), Overrides()
        self._evidence: Evidence | None = None  # of the step under way
        self._line, self._whole_run = Window(), Window()
        self._shows_totals = False
        self._saved: Checkpoint | None = None

    def follow(self, loop: Callable[[], Any]) -> Any:
        with self._for_the_run as during, self._for_the_step:
            during.patch(self.trainer.callback_handler, "on_train_begin", self.on_train_begin)
            output = loop()
            if not hasattr(self, "supervisor"):
                return output
            self.supervisor.stopper.end_job()
        if self._whole_run.nan_in_all and hasattr(output, "training_loss"):
            return output._replace(training_loss=output.metrics["train_loss"])
        if self.settings.skip and self.resume_from and not self._whole_run.last:
            fail_again(Checkpoint(Path(self.resume_from), self.trainer.state.global_step))
        return output

    def on_train_begin(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, during = self.trainer, self._for_the_run
        kind = _EngineUpdate if is_engine(trainer.model_wrapped) else _TorchUpdate
        self._update = kind(trainer, self.settings, during)
        folder = Path(trainer._get_output_dir(self.trial))
        loop = replace(self._update.loop, save_folder=folder, stop_deleting=self._stop_deleting)
        self.supervisor = Supervisor(self.settings, replace(loop, name="the Hugging Face Trainer"))
        if self.resume_from:
            self.supervisor.resumed(Checkpoint(Path(self.resume_from), trainer.state.global_step))
        during.patch(trainer, "training_step", self.training_step)
        during.patch(trainer.callback_handler, "on_step_end", self.on_step_end)
        during.patch(trainer, "_maybe_log_save_evaluate", self.log_save_evaluate)
        during.patch(trainer, "log", self.log)
        return original(*args, **kwargs)

    # A step.

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._evidence is None:
            self._evidence = Evidence()
            self.supervisor.begin()
            iteration, during = self.trainer.state.global_step + 1, self._for_the_step
            self._update.follow(self.supervisor, iteration, self._evidence, during)
            # The filter reads the device twice for each micro-batch, to log a made-up number for a NaN.
            during.set(self.trainer.args, "logging_nan_inf_filter", False)
        loss = original(*args, **kwargs)
        self._update.after_micro_batch(loss)
        return loss.nan_to_num(0, 0, 0)  # the Trainer's running sum would never lose a NaN; `log` mends it

    def on_step_end(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        supervisor, evidence, self._evidence = self.supervisor, self._evidence, None
        if evidence is None:  # a subclass's loop that does not call `training_step`
            return original(*args, **kwargs)
        self._for_the_step.undo()
        decided, fatal = self._update.outcome()
        step = decided or Step(self.trainer.state.global_step, None)
        if step.loss is None:
            total, count = supervisor.ranks.total([sum(evidence.losses), len(evidence.losses)])
            step.loss = total / max(1, count)
        if decided:
            supervisor.conclude(step, evidence, fatal)
        for window in (self._line, self._whole_run):  # each micro-batch's loss is its share of the step's
            window.add(step, {"loss": step.loss * len(evidence.losses)})
        self._shows_totals |= step.counts_as_nan or (step.skipped and not step.routine)
        return original(*args, **kwargs)

    # The log.

    def log(self, original: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        trainer, step = self.trainer, self._line.last
        if "loss" in logs and step and trainer._globalstep_last_logged == trainer.state.global_step:
            if step.grad_norm is not None and (step.bad_gradients or logs.get("grad_norm") is None):
                logs["grad_norm"] = step.grad_norm
            self._mend(logs, "loss", self._line)
            self._line.reset()
        elif "train_loss" in logs and "train_runtime" in logs:
            self._mend(logs, "train_loss", self._whole_run)
        return original(logs, *args, **kwargs)

    def _mend(self, logs: dict[str, Any], key: str, window: Window) -> None:
        """Until a step goes wrong, the Trainer's own numbers stand, and none is added."""
        if not self._shows_totals:
            return
        window.read()
        self._whole_run.read()
        if window.nan:
            logs[key] = window.losses["loss"]
        logs.update(self._whole_run.totals)

    # Saving and stopping.

    def log_save_evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """All ranks come here together, which a callback that saves on a signal does not promise."""
        trainer = self.trainer
        best = {name: value for name, value in vars(trainer.state).items() if name.startswith("best_")}

        def save_checkpoint(write: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            if not self._save(partial(write, *args, **kwargs)):  # so nothing may point to that checkpoint
                vars(trainer.state).update(best)
                trainer.control.should_save = False
                during.set(trainer.callback_handler, "on_save", lambda *_, **__: trainer.control)

        with Overrides() as during:
            during.wrap(trainer, "_save_checkpoint", save_checkpoint)
            result = original(*args, **kwargs)
        if trainer.control.should_training_stop:
            self.supervisor.end_of_run()
        self.supervisor.stopper.stop_if_due(self._save_at_stop)
        if trainer.control.should_training_stop:  # `save_model` may follow, on one rank alone
            self.supervisor.stopper.stop_if_damaged(trainer.state.global_step)
        return result

    def _save(self, write: Callable[[], Any]) -> bool:
        trainer, iteration = self.trainer, self.trainer.state.global_step
        checkpoint = Checkpoint(
            Path(trainer._get_output_dir(self.trial), f"checkpoint-{iteration}"), iteration
        )

        def write_and_note() -> None:
            write()
            self._saved = checkpoint

        with Overrides() as during:
            for owner, name in ((trainer, "_rotate_checkpoints"), (self.module, "rotate_checkpoints")):
                if hasattr(owner, name):
                    during.wrap(owner, name, self._delete_once_proven)
            self.supervisor.stopper.save(checkpoint, write_and_note)
        return self._saved is checkpoint

    def _save_at_stop(self) -> Checkpoint:
        trainer = self.trainer
        if not self._saved or self._saved.iteration != trainer.state.global_step:
            self._save(partial(trainer._save_checkpoint, trainer.model_wrapped, self.trial))
        assert self._saved
        return self._saved

    def _delete_once_proven(self, delete_old: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        saves = self.supervisor.saves
        saves.delete_once_proven(delete_old, *args, **kwargs)
        is_guarded = self.settings.skip and self.supervisor.policy.has_updated
        if self.trainer.control.should_training_stop or not is_guarded:
            saves.delete_old()

    def _stop_deleting(self, until_proven: Overrides) -> None:
        until_proven.set(self.trainer.args, "save_total_limit", None)
        self._for_the_run.on_undo(until_proven.undo)


class _TorchUpdate:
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


class _EngineUpdate:
    """DeepSpeed's update, which is made inside `training_step`. The engine's own watch holds it back."""

    def __init__(self, trainer: Any, settings: Settings, for_the_run: Overrides) -> None:
        from .deepspeed.engine import watch_of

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
