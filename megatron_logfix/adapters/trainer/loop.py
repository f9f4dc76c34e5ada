"""The Hugging Face Trainer: follows a call of `train()` through the instance's methods, not its class's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Callable

from ...core.models import is_engine
from ...core.overrides import Overrides, nothing
from ...core.saves import Checkpoint
from ...core.settings import Settings
from ...core.step import Evidence, Step
from ...core.stopping import fail_again
from ...core.supervisor import Supervisor
from ...core.window import Window
from .updates import EngineUpdate, TorchUpdate

_SEAMS = ("accelerator", "_inner_training_loop", "_maybe_log_save_evaluate", "_save_checkpoint")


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
        kind = EngineUpdate if is_engine(trainer.model_wrapped) else TorchUpdate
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
