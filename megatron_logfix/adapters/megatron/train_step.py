"""One call of a fork's `train_step`, from its micro-batches to the supervisor's conclusion."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any, Callable

import torch

from ...core.adapter import Loop
from ...core.models import in_place_of, is_engine
from ...core.overrides import Overrides, nothing, require
from ...core.ranks import Ranks
from ...core.saves import Checkpoint
from ...core.settings import Settings
from ...core.step import FRAMEWORK, Evidence, Step
from ...core.supervisor import Supervisor
from . import cleaners, own_check, passes
from .gradients import parts_of
from .native import NativeWatch
from .watch import Watch

SHUFFLED = (
    "this loader shuffles, so sample numbers are positions in the run and not indices into the dataset. "
    "To see a bad batch, set keep_batches"
)


def checkpoint_in(root: Any, iteration: int, deepspeed: bool) -> Checkpoint:
    return Checkpoint(
        Path(root, f"global_step{iteration}" if deepspeed else f"iter_{iteration:07d}"), iteration
    )


class Stepper:
    """Lives as long as one model and its optimizer. `given` are the arguments of `train_step`, by name."""

    def __init__(
        self, training: Any, args: Any, given: dict[str, Any], settings: Settings, last_speaks: bool
    ) -> None:
        require(args, "log_interval", "save")
        self.training, self.args, self.optimizer = training, args, given["optimizer"]
        self.progress = _ask(training, "get_train_state") or args  # where the loop keeps its counts
        self.lasting_arguments = {name: value for name, value in given.items() if name != "data_iterator"}
        self.iteration = self._reported = self._reported_iteration(given)
        self._config = _ask(training, "get_run_config")  # from 0.19 on, some settings are copied into this
        models = given["model"] if isinstance(given["model"], list) else [given["model"]]
        self.has_engine = is_engine(models[0])
        device = models[0].device if self.has_engine else next(models[0].parameters()).device
        ranks = Ranks([None], torch.device(device), last_speaks)
        self._watch = watch = self._new_watch(models, ranks, settings)
        loop = Loop(
            f"{training.__name__}.train_step",
            ranks,
            models,
            watch.optimizers,
            passes.splits_model(args),
            Path(args.save) if args.save else None,
            partial(cleaners.switch_off, [args, getattr(self._config, "checkpoint", None)]),
            partial(getattr(training, "maybe_finalize_async_save", nothing), blocking=True),
        )
        self.supervisor = supervisor = Supervisor(settings, loop)
        self._replays = None
        if supervisor.locator and not watch.runs_the_schedule:
            from .replay import Replays

            self._replays = Replays(supervisor, watch, args, getattr(training, "mpu", None), self._changeable)
        if getattr(args, "load", None) and self.iteration:
            supervisor.resumed(checkpoint_in(args.load, self.iteration, self.has_engine))

    def switch_own_check_off(self, overrides: Overrides) -> None:
        supervisor = self.supervisor
        configs = [self.args, getattr(self._config, "rerun_state_machine", None), *parts_of(self.optimizer)]
        if supervisor.settings.skip and own_check.switch_off(configs, supervisor.loop.models, overrides):
            supervisor.reporter.note(own_check.SWITCHED_OFF)

    def run(self, train_step: Callable[..., Any], given: dict[str, Any]) -> tuple[Any, Step]:
        # Some loops, such as the forks' fine-tuning, count by themselves and leave the run's count as it was.
        reported = self._reported_iteration(given)
        self.iteration = (self.iteration if reported == self._reported else reported) + 1
        self._reported = reported
        consumed = getattr(self.progress, "consumed_train_samples", None)
        evidence = Evidence(samples=partial(self._samples, self.iteration, consumed))
        if self._replays:
            evidence.tape = self._replays.new_tape(partial(self._call, train_step, given))
        self.supervisor.begin()
        with Overrides() as during:
            self._watch.follow(self.supervisor, self.iteration, evidence, during)
            if getattr(self.args, "qk_clip", False) and hasattr(self.training, "clip_qk"):
                during.wrap(self.training, "clip_qk", self._clip_qk_unless_skipped)
            forward = partial(passes.forward, evidence, self._watch.audit)
            result = self._call(train_step, given, forward, during)
        step, fatal = self._watch.outcome()
        if step is None:  # the fork gave the step up, or swallowed an error, before the update
            step = Step(self.iteration, None, reason=FRAMEWORK if result[1] else None)
            self.supervisor.conclude(step, evidence)
            return result, step
        self.supervisor.conclude(step, evidence, fatal)
        if step.origin and step.origin.samples and getattr(self.args, "dataloader_type", None) == "cyclic":
            self.supervisor.reporter.note(SHUFFLED)
        if not self.has_engine:  # the fork passes on what its optimizer said, which was true
            return result, step
        if len(result) == 4:  # these forks return a constant flag and no norm
            return (result[0], int(step.skipped), in_place_of(result[2], step.grad_norm), result[3]), step
        return (result[0], int(step.skipped), *result[2:]), step

    def _new_watch(self, models: list[Any], ranks: Ranks, settings: Settings) -> Watch:
        if self.has_engine:
            from ..deepspeed.engine import watch_of

            return watch_of(models[0], settings)
        vars(self.optimizer).get("_logfix_release", nothing)()  # megatron_core.py had taken it over
        return NativeWatch(self.optimizer, models, self.args, ranks, wants_loss=False)

    def _call(self, train_step: Any, given: dict[str, Any], forward: Any, during: Overrides) -> Any:
        """Run the fork's step, with `forward` around each call of its `forward_step`."""
        if self._watch.runs_the_schedule:
            return train_step(given)
        if "forward_step_func" in given:
            given = {**given, "forward_step_func": passes.StandIn(given["forward_step_func"], forward)}
        else:
            during.set(self.training, "forward_step", passes.StandIn(self.training.forward_step, forward))
        return train_step(given)

    def _clip_qk_unless_skipped(self, clip_qk: Callable[..., Any], model: Any, **kwargs: Any) -> Any:
        """It rescales weights after the update, by logits that a bad step has spoilt."""
        if not (isinstance(self._watch, NativeWatch) and self._watch.holding()):
            return clip_qk(model, **kwargs)
        largest = clip_qk(model, log_max_only=True)
        for module in (module for chunk in model for module in chunk.modules()):
            if hasattr(module, "current_max_attn_logits"):
                module.current_max_attn_logits = None
        return largest

    def _changeable(self) -> list[Any]:
        """The objects whose attributes `train_step` may change, and a replay must put back."""
        given = self.lasting_arguments
        timers = given.get("timers") or _ask(self.training, "get_timers")
        named = getattr(timers, "_timers", None) or getattr(timers, "timers", {})
        others = [_ask(self.training, name) for name in ("get_counters", "get_rerun_state_machine")]
        return [self.args, self.progress, given.get("config"), *named.values(), *others]

    def _reported_iteration(self, given: dict[str, Any]) -> int:
        """How many iterations are done, by the loop's own count."""
        done = given.get("iteration")
        if done is None:
            done = getattr(self.args, "curr_iteration", None)
        return self.progress.iteration if done is None else done  # type: ignore[no-any-return]

    def _samples(self, iteration: int, consumed: Any, micro_batch: int | None) -> tuple[int, int] | None:
        args = self.args
        if hasattr(args, "train_micro_batch_size_per_gpu"):  # GPT-NeoX
            size, whole = args.train_micro_batch_size_per_gpu, args.train_batch_size
            consumed = (iteration - 1) * whole
        else:
            size, whole = getattr(args, "micro_batch_size", None), _global_batch_size(self.training, args)
        if not size or not whole or consumed is None:
            return None
        if micro_batch is None:
            return consumed, consumed + whole - 1
        return passes.samples_of(getattr(self.training, "mpu", None), consumed, size, micro_batch)


def _global_batch_size(training: Any, args: Any) -> int | None:
    """It grows during a ramp-up."""
    return _ask(training, "get_current_global_batch_size") or getattr(args, "global_batch_size", None)  # type: ignore[no-any-return]


def _ask(module: Any, getter: str) -> Any:
    try:
        return getattr(module, getter, nothing)()
    except AssertionError:  # how Megatron's getters say that this script has not set the thing up
        return None
