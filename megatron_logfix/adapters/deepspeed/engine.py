"""DeepSpeed: gives each engine a watch that follows its micro-batches and concludes its steps."""

from __future__ import annotations

import weakref
from functools import partial, wraps
from pathlib import Path
from typing import Any, Callable

import torch

from ...core import incidents, marks
from ...core.adapter import Loop
from ...core.overrides import Overrides, cannot_hold_back, require
from ...core.policy import Policy
from ...core.saves import Checkpoint
from ...core.settings import Settings
from ...core.step import Evidence, Step
from ...core.supervisor import Supervisor
from . import notes
from .averaging import AveragingAudit
from .exit_code import fail_at_exit
from .gradients import EngineGradients
from .scale import EngineScale
from .state import optimizers_of
from .update import Update

_METHODS = {
    "DeepSpeedEngine": "forward backward step _take_model_step save_checkpoint load_checkpoint",
    "PipelineEngine": "train_batch",
}
_WATCH = "_logfix_watch"
_watched: weakref.WeakSet[Any] = weakref.WeakSet()


def patch(deepspeed: Any, settings: Settings, overrides: Overrides) -> None:
    for class_name, methods in _METHODS.items():
        require(deepspeed, class_name)
        engine_class = getattr(deepspeed, class_name)
        for name in methods.split():
            require(engine_class, name)
            original, method = getattr(engine_class, name), getattr(EngineWatch, name.lstrip("_"))
            overrides.set(engine_class, name, _through_watch(original, method, settings))
    overrides.on_undo(_forget_engines)


def watch_of(engine: Any, settings: Settings) -> EngineWatch:
    watch: EngineWatch | None = vars(engine).get(_WATCH)
    if watch is None or watch.engine is not engine:  # a shallow copy of an engine has its original's watch
        watch = vars(engine)[_WATCH] = EngineWatch(engine, settings)
        _watched.add(engine)
    elif not _is_or_wraps(engine.optimizer, watch.gradients.optimizer):
        watch.close()
        watch.take_optimizer()
    return watch


def _is_or_wraps(optimizer: Any, known: Any) -> bool:
    return optimizer is known or optimizer.param_groups is known.param_groups


def _through_watch(original: Any, method: Any, settings: Settings) -> Any:
    @wraps(original)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch = self.__dict__.get(_WATCH)
        if watch is None or watch.engine is not self or watch.gradients.optimizer is not self.optimizer:
            if not hasattr(self.optimizer, "step"):  # an engine for inference, such as a reference model
                return original(self, *args, **kwargs)
            watch = watch_of(self, settings)
        return method(watch, original, *args, **kwargs)

    return wrapper


def watches() -> list[EngineWatch]:
    return [vars(engine)[_WATCH] for engine in _watched]


def _forget_engines() -> None:
    for engine in list(_watched):
        vars(engine).pop(_WATCH).close()
    _watched.clear()


class EngineWatch:
    """Each method that takes `original` stands in for the engine's method of the same name.

    It concludes the engine's steps itself, unless a loop that knows more, such as Megatron's, leads them.
    """

    def __init__(self, engine: Any, settings: Settings) -> None:
        self.engine = engine
        self.replays: Any = None
        self._at_exit = Overrides()
        self.take_optimizer()
        gradients = self.gradients
        self.runs_the_schedule = hasattr(type(engine), "train_batch")
        loop = Loop("a DeepSpeed engine", gradients.ranks, [engine.module], self.optimizers)
        loop.splits_model = gradients.ranks.size > gradients.replicas
        self.supervisor = Supervisor(settings, loop)
        self.evidence = Evidence()
        if self.supervisor.locator:
            from .replay import Replays

            self.replays = Replays(self)
        self._update: Update | None = None
        self._led = False  # whether another loop leads the present step
        self._led_iteration = 0
        self._begun = self._discarding = False

    def take_optimizer(self) -> None:
        """The engine's present one. A loop may give it another for a new phase of training."""
        self.gradients = gradients = EngineGradients(self.engine)
        self.scale = EngineScale(self.engine, gradients.ranks)
        self.shards_weights, self._out_of_reach = gradients.zero_3, gradients.out_of_reach()
        self._averaging = AveragingAudit(gradients)

    def close(self) -> None:
        """Take our hooks off the model, which may outlive its engine."""
        self._at_exit.undo()
        self._averaging.close()
        if self.replays:
            self.replays.close()

    def __del__(self) -> None:
        if hasattr(self, "_averaging"):  # else the constructor failed
            self.close()

    def __reduce__(self) -> Any:
        """In a deep copy or a pickle of the engine, the watch is None."""
        return type(None), ()

    # What a leading loop asks of a watch: see megatron/watch.py.

    audit: Any = None  # `backward` sees the losses

    def optimizers(self) -> list[Any]:
        return optimizers_of(self.engine.optimizer)

    def follow(self, supervisor: Supervisor, iteration: int, evidence: Evidence, during: Overrides) -> None:
        self.supervisor, self.evidence, self._update = supervisor, evidence, None
        if self.replays:
            self.replays.close()
        self._led_iteration = iteration
        during.set(self, "_led", True)

    def outcome(self) -> tuple[Step | None, str | None]:
        update, self._update, self.evidence, self._begun = self._update, None, Evidence(), False
        return (update.step, update.fatal) if update else (None, None)

    def discard_updates(self, during: Overrides) -> None:
        during.set(self, "_led", True)
        during.set(self, "_discarding", True)
        during.set(self.engine.monitor, "enabled", False)

    def state(self) -> list[Any]:
        return [self.engine, self.engine.tput_timer]

    # The engine's methods.

    def forward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._begin()
        forward = partial(original, self.engine, *args, **kwargs)
        if self.scale.auditing:
            forward = partial(self.scale.audit_forward, forward)
        if self.runs_the_schedule and self.replays and self.evidence.tape:
            return self.replays.stage_forward(self.evidence.tape, forward)
        return forward()

    def backward(self, original: Callable[..., Any], /, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._refuse_if_out_of_reach()
        self._begin()  # for a loop that calls the module, or a method of it, in the engine's place
        if self.runs_the_schedule or not self._led:
            self.evidence.saw(loss)
        if self.scale.auditing and not self._discarding:
            loss = self.scale.audited(loss, kwargs.get("scale_wrt_gas", True))
        with self._averaging:
            return original(self.engine, loss, *args, **kwargs)

    def take_model_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        take_model_step = partial(original, self.engine, *args, **kwargs)
        if self._out_of_reach:
            self._step_unchecked(take_model_step)
            return
        iteration = self._led_iteration if self._led else self.engine.global_steps + 1
        update = Update(self.gradients, self.scale, self.supervisor, self.evidence, iteration)
        if self._discarding:
            self._averaging.forget_this_step()
            update.discard(take_model_step)
        else:
            self._averaging.settle(self.supervisor)
            update.make(take_model_step)
            self._update = update
            Policy.updating = False  # an optimizer that steps next is not guarded

    def step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._averaging:
                result = original(self.engine, *args, **kwargs)
        except Exception as error:
            if self._led:  # a fork may swallow it, and count the step as skipped without a word
                self.supervisor.reporter.note(f"engine.step() raised {error!r}")
            raise
        if self._update and not self._led:
            self.evidence.tape = self.replays and self.replays.take_calls()
            self._conclude()
        return result

    def train_batch(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._refuse_if_out_of_reach()  # here, because only the last stage calls `backward`
        with Overrides() as during, self._averaging:
            if self.replays:
                self.evidence.tape = self.replays.record_schedule(original, during)
            result = original(self.engine, *args, **kwargs)
        if not self._led:
            self._conclude()
        return result

    def save_checkpoint(
        self, original: Callable[..., Any], /, save_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        steps = self.engine.global_steps
        checkpoint = Checkpoint(Path(save_dir, f"global_step{steps}" if tag is None else str(tag)), steps)
        write = partial(original, self.engine, save_dir, tag, *args, **kwargs)
        return self.supervisor.stopper.save(checkpoint, write)

    def load_checkpoint(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path, client_state = original(self.engine, *args, **kwargs)
        if path:
            folder, loop = Path(path).parent, self.supervisor.loop
            # Only a trace of ours shows that this is the run's own folder, and not someone's released model.
            if (folder / marks.FILE).exists() or (folder.parent / incidents.FOLDER).exists():
                loop.save_folder = loop.save_folder or folder.parent
            self.supervisor.resumed(Checkpoint(folder, self.engine.global_steps))
        return path, client_state

    def _begin(self) -> None:
        if not self._begun and not self._led:
            self._begun = True
            self.supervisor.begin()
            if self.replays and not self.runs_the_schedule and not self._out_of_reach:
                self.replays.record_calls()

    def _conclude(self) -> None:
        supervisor, evidence = self.supervisor, self.evidence
        step, fatal = self.outcome()
        if step:
            supervisor.conclude(step, evidence, fatal)
            self._at_exit.undo()
            if supervisor.trouble:
                supervisor.stopper.stop_if_due()
                fail_at_exit(supervisor, self._at_exit)

    def _refuse_if_out_of_reach(self) -> None:
        if self._out_of_reach and self.supervisor.settings.skip:
            raise cannot_hold_back(self._out_of_reach)

    def _step_unchecked(self, take_model_step: Callable[[], Any]) -> None:
        self._refuse_if_out_of_reach()  # for a loop that calls `loss.backward()` itself
        self.supervisor.reporter.note(notes.UNMEASURED.format(self._out_of_reach))
        self._averaging.close()
        self.evidence.losses.clear()
        with Overrides() as during:
            during.set(Policy, "updating", True)  # the note says more than the warning of an unguarded step
            take_model_step()
