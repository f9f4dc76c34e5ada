"""Megatron and its forks: wraps `train`, `train_step`, `training_log` and `save_checkpoint`."""

from __future__ import annotations

import inspect
import sys
from functools import partial
from types import ModuleType
from typing import Any, Callable

from ...core.overrides import MissingSeam, Overrides, require
from ...core.saves import Checkpoint
from ...core.settings import Settings
from ...core.step import Step
from ...core.stopping import fail_again
from . import cleaners
from .log import Log
from .train_step import Stepper, checkpoint_in

LOG_NOT_CALLED = (
    "the updates are guarded, but this loop does not call a training_log that the patch can wrap. "
    "So its log line is not corrected, and a stop saves nothing"
)
_LOG_ARGUMENTS = ("loss_dict", "total_loss_dict", "iteration", "loss_scale", "skipped_iter")


def patch(training: ModuleType, settings: Settings, overrides: Overrides) -> None:
    require(training, "train_step", "training_log", "save_checkpoint")
    fork = _Fork(training, settings, overrides)
    overrides.patch(training, "train_step", fork.train_step)
    overrides.patch(training, "save_checkpoint", fork.save_checkpoint)
    if fork.log:
        overrides.patch(training, "training_log", fork.training_log)
    if hasattr(training, "train"):
        overrides.patch(training, "train", fork.train)


class _Fork:
    """Each method that takes `original` stands in for the fork's function of the same name."""

    def __init__(self, training: Any, settings: Settings, overrides: Overrides) -> None:
        self.training, self.settings, self.overrides = training, settings, overrides
        self.step_names = _argument_names(training, "train_step", "data_iterator", "model", "optimizer")
        self.save_names = _argument_names(training, "save_checkpoint", "iteration")
        takes = inspect.signature(training.train_step).parameters
        self.is_neox = "neox_args" in takes
        if not self.is_neox:
            require(training, "get_args")
        if "forward_step_func" not in takes:
            require(training, "forward_step")
        self.log: Log | None = None
        if not str(inspect.signature(training.training_log)).startswith("(*"):  # as some wrappers leave it
            self.log_names = _argument_names(training, "training_log", *_LOG_ARGUMENTS)
            self.log = Log(sys.modules[training.training_log.__module__])
        self.stepper: Stepper | None = None
        self.unlogged: Step | None = None
        self.in_train = False

    def train(self, original: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        """A job must not exit with 0 on weights that have only failed."""
        try:
            with Overrides() as during:
                during.set(self, "in_train", True)
                result = original(*positional, **named)
        except SystemExit as leaving:  # as for --exit-interval
            if not leaving.code and self.stepper:
                self.stepper.supervisor.stopper.end_job()
            raise
        if self.stepper:
            self.stepper.supervisor.stopper.end_job()
        elif self.settings.skip:
            args = (named.get("neox_args") or positional[0]) if self.is_neox else self.training.get_args()
            self._fail_again(args)
        return result

    def train_step(self, original: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        call, given = _by_name(original, self.step_names, positional, named)
        if self.stepper is None or self.stepper.optimizer is not given["optimizer"]:
            args = given.get("neox_args") or self.training.get_args()
            last_speaks = self.log.last_rank_prints if self.log else True
            self.stepper = Stepper(self.training, args, given, self.settings, last_speaks)
            self.stepper.switch_own_check_off(self.overrides)
        elif self.unlogged:
            self.stepper.supervisor.reporter.note(LOG_NOT_CALLED)
            self.stepper.supervisor.stopper.stop_if_due()
        result, self.unlogged = self.stepper.run(call, given)
        return result

    def training_log(self, original: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        assert self.log
        call, given = _by_name(original, self.log_names, positional, named)
        step, self.unlogged = self.unlogged, None
        args = given.get("neox_args") or self.training.get_args()
        supervisor = self.stepper.supervisor if self.stepper else None
        result = self.log.write(call, given, step, args, supervisor)
        if supervisor and supervisor.trouble:
            if given["iteration"] == getattr(args, "train_iters", None):
                supervisor.end_of_run()
            # Here, not in train_step: the line is out, and the fork has counted this step's samples.
            supervisor.stopper.stop_if_due(partial(self._save, given["iteration"]) if args.save else None)
        return result

    def save_checkpoint(self, original: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        stepper, write = self.stepper, partial(original, *positional, **named)
        if stepper is None or not stepper.args.save:
            return write()
        given = dict(zip(self.save_names, positional), **named)
        if stepper.supervisor.trouble and given.get("non_persistent_ckpt"):  # it would delete the last one
            return None
        checkpoint = checkpoint_in(stepper.args.save, given["iteration"], stepper.has_engine)
        with Overrides() as during:
            if self.in_train and self.settings.skip:
                cleaners.put_off(stepper.supervisor.saves, during)
            return stepper.supervisor.stopper.save(checkpoint, write)

    def _save(self, iteration: int) -> Checkpoint:
        """Call the fork's own function, with its arguments taken by name from the training loop."""
        stepper = self.stepper
        assert stepper
        save = getattr(self.training, "save_checkpoint_and_time", self.training.save_checkpoint)
        known = dict(stepper.lasting_arguments)
        if stepper.progress is not stepper.args:
            known.update(vars(stepper.progress))
        frame = inspect.currentframe()
        while frame and frame.f_globals is not vars(self.training):
            frame = frame.f_back
        known.update(frame.f_locals if frame else {}, iteration=iteration)
        save(**{name: known[name] for name in inspect.signature(save).parameters if name in known})
        return checkpoint_in(stepper.args.save, iteration, stepper.has_engine)

    def _fail_again(self, args: Any) -> None:
        iteration = getattr(args, "train_iters", None) or 0
        for deepspeed in (False, True) if iteration and getattr(args, "load", None) else ():
            fail_again(checkpoint_in(args.load, iteration, deepspeed))


def _argument_names(module: ModuleType, function: str, *needed: str) -> list[str]:
    """Those that can be passed by position."""
    parameters = inspect.signature(getattr(module, function)).parameters
    for name in needed:
        if name not in parameters:
            raise MissingSeam(f"the argument `{name}` of {module.__name__}.{function}")
    return [name for name, parameter in parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]


def _by_name(
    function: Callable[..., Any], names: list[str], positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Callable[[dict[str, Any]], Any], dict[str, Any]]:
    """`call` and the arguments by name. `call(given)` passes each on as it came, by position or by name."""

    def call(given: dict[str, Any]) -> Any:
        by_position = map(given.get, names[: len(positional)])
        return function(*by_position, *positional[len(names) :], **{name: given[name] for name in named})

    return call, dict(zip(names, positional), **named)
