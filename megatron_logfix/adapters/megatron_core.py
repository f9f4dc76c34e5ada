"""Loops of their own on `megatron.core`: guards the optimizers that it makes, and follows its schedules.

A fork's `train_step` takes the optimizer over from here, and adds the log line and the saves.
"""

from __future__ import annotations

import inspect
import math
import re
import sys
import weakref
from functools import partial, wraps
from importlib.machinery import PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

from ..core.adapter import Loop
from ..core.hooks import is_capturing
from ..core.overrides import Overrides
from ..core.ranks import Ranks
from ..core.settings import Settings
from ..core.step import Evidence, unusable
from ..core.supervisor import Supervisor
from .megatron import own_check, passes
from .megatron.gradients import parts_of
from .megatron.native import NativeWatch

NAME = "a megatron.core optimizer"
LIMITS = (
    "only the updates are guarded. This loop's own log line is not corrected, its saves are not checked, "
    "a stop saves nothing, and iterations are counted from this job's first step"
)
NO_SKIP_STEPS = "skip_steps needs the true iteration, which a loop of its own on megatron.core does not tell"

_guards: weakref.WeakSet[_OptimizerGuard] = weakref.WeakSet()
# By the id of a model's first chunk. Of several optimizers on one model, it is the one that was cleared last.
_guard_of: weakref.WeakValueDictionary[int, _OptimizerGuard] = weakref.WeakValueDictionary()


def patch(module: ModuleType, settings: Settings, overrides: Overrides) -> None:
    """`module` is one of those that make optimizers, or the one with the schedules."""
    if not PathFinder.find_spec("optimizer", sys.modules["megatron.core"].__path__):
        return  # an old fork, whose optimizers are elsewhere
    for name, function in list(vars(module).items()):
        if getattr(function, "__module__", None) != module.__name__:
            continue
        if re.fullmatch(r"get_megatron_(\w+_)?optimizer", name):
            overrides.patch(module, name, partial(_make_guarded, settings, overrides))
        elif name.startswith("forward_backward_"):
            overrides.patch(module, name, _follow)
    overrides.on_undo(_release, _guards)


def _make_guarded(
    settings: Settings, overrides: Overrides, make: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    earlier = set(_guards)
    optimizer = make(*args, **kwargs)
    given = inspect.signature(make).bind(*args, **kwargs).arguments
    if given.get("model_chunks"):  # otherwise it has only passed its arguments on to one that names them
        _release(set(_guards) - earlier)  # those made on the way, such as Muon's AdamW, are parts of this one
        guard = _OptimizerGuard(optimizer, given, settings)
        overrides.on_undo(guard.check_off.undo)  # the optimizer may be gone by then
    return optimizer


def _release(guards: Any) -> None:
    for guard in list(guards):
        guard.release()


def _follow(schedule: Callable[..., Any], *positional: Any, **given: Any) -> Any:
    model = given.get("model")
    guard = _guard_of.get(id(model[0] if isinstance(model, list) else model))
    # Nothing of ours may end up in a CUDA graph. Its later runs do not come this way at all.
    if not guard or guard not in _guards or positional or given.get("forward_only") or is_capturing():
        return schedule(*positional, **given)
    return guard.run_schedule(schedule, given)


class _OptimizerGuard:
    """`given` are the arguments from which the optimizer was made."""

    def __init__(self, optimizer: Any, given: dict[str, Any], settings: Settings) -> None:
        self._models = list(given["model_chunks"])
        self._optimizer, self._given, self._settings = optimizer, given, settings
        self._supervisor: Any = None  # made at the first step, because a fork may take the optimizer over
        self._steps = 0
        self._evidence: Evidence | None = None  # of the schedule's runs since the gradients were cleared
        self._loops_norm: Any = None  # what the loop itself has found out about those gradients
        self._stepping = False
        self._hooks: list[tuple[Any, str, Any]] = []
        for name in ("step", "step_with_ready_grads", "prepare_grads", "get_grad_norm", "zero_grad"):
            self._hook(optimizer, name, getattr(self, f"_{name}"))
        for part in parts_of(optimizer):
            if part is not optimizer:
                self._hook(part, "step_with_ready_grads", self._bypassed)
        optimizer._logfix_release = self.release
        self.check_off = Overrides()
        self._check_was_on = settings.skip and own_check.switch_off([], self._models, self.check_off)
        _guards.add(self)
        _guard_of[id(self._models[0])] = self

    def release(self) -> None:
        _guards.discard(self)
        self.check_off.undo()
        vars(self._optimizer).pop("_logfix_release", None)
        for owner, name, hook in self._hooks:
            if vars(owner).get(name) is hook:  # one that the loop has wrapped in turn stays, and does nothing
                delattr(owner, name)

    def run_schedule(self, schedule: Callable[..., Any], given: dict[str, Any]) -> Any:
        def run(forward: Callable[..., Any]) -> Any:
            forward_step = passes.StandIn(given["forward_step_func"], forward)
            return schedule(**{**given, "forward_step_func": forward_step})

        def rerun(forward: Callable[..., Any], during: Overrides) -> None:
            for model in self._models:
                model.zero_grad_buffer()
            run(forward)

        if self._evidence is None:
            self._evidence = self._begin()
            self._supervisor.begin()
            self._evidence.tape = self._replays and self._replays.new_tape(rerun)
        elif self._evidence.tape:
            self._evidence.tape.give_up("the step ran the schedule more than once")
        if self._evidence.tape and not self._can_be_taped(given.get("data_iterator")):
            self._evidence.tape.give_up("its data does not come from an iterator")
        return run(partial(passes.forward, self._evidence, None))

    def _can_be_taped(self, data: Any) -> bool:
        """A tape stands in for an iterator only. A rank has none if it gets its data from other ranks."""
        return all(
            hasattr(each, "__next__") or (each is None and self._supervisor.loop.splits_model)
            for each in (data if isinstance(data, list) else [data])
        )

    def _hook(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        """`handler` gets the calls that the loop makes, and not those that a guarded step makes."""
        if original := getattr(owner, name, None):

            @wraps(original)
            def hook(*args: Any, **kwargs: Any) -> Any:
                call = partial(original, *args, **kwargs)
                return handler(call) if self in _guards and not self._stepping else call()

            setattr(owner, name, hook)
            self._hooks.append((owner, name, hook))

    def _step(self, step: Callable[[], Any]) -> Any:
        followed = self._evidence is not None
        evidence = self._evidence or self._begin()
        self._evidence, self._loops_norm, self._stepping = None, None, True
        self._steps += 1
        supervisor = self._supervisor
        try:
            result = self._watch.optimizer_step(step)
            if decided := self._watch.outcome()[0]:
                if self._steps == 1:
                    self._say_what_is_covered()
                supervisor.conclude(decided, evidence)
                supervisor.stopper.stop_if_due()
                if decided.skipped:  # some loops end on a skip, and none may leave before the line is out
                    supervisor.ranks.wait_for_all()
                if not followed:
                    supervisor.begin()  # the last that we see of the model before its next forward pass
        finally:
            self._stepping = False
        return result

    def _step_with_ready_grads(self, update: Callable[[], bool]) -> Any:
        """The loop, or an optimizer that it has built around this one, takes the step piece by piece."""

        def step() -> tuple[bool, None]:
            self._watch.decide(None)
            return update(), None

        return self._step(step)[0]

    def _prepare_grads(self, prepare: Callable[[], bool]) -> bool:
        overflow = prepare()
        self._loops_norm = math.inf if overflow else None
        return overflow

    def _get_grad_norm(self, compute: Callable[[], Any]) -> Any:
        self._loops_norm = compute()
        return self._loops_norm

    def _zero_grad(self, clear: Callable[[], Any]) -> Any:
        """A loop that saw bad gradients, and clears them with no update, has skipped the step by itself."""
        norm = self._loops_norm

        def skip() -> tuple[bool, None]:
            self._watch.decide(norm)
            return False, None

        if norm is not None and unusable(float(norm)):
            self._step(skip)
        self._evidence = self._loops_norm = None
        _guard_of[id(self._models[0])] = self
        return clear()

    def _bypassed(self, update: Callable[[], bool]) -> bool:
        """The loop steps the optimizer's parts without it. Nothing guards that, so its check goes back on."""
        self.release()
        return update()

    def _begin(self) -> Evidence:
        if not self._supervisor:
            self._start()
        evidence = Evidence()
        self._watch.begin(self._supervisor, self._steps + 1, evidence)
        return evidence

    def _start(self) -> None:
        if self._settings.skip_steps:
            raise RuntimeError(NO_SKIP_STEPS)
        model, mpu = self._models[0], sys.modules.get("megatron.core.parallel_state")
        configs = [
            *(getattr(model, name, None) for name in ("config", "ddp_config")),
            self._given.get("config"),
        ]
        args = SimpleNamespace(**{k: v for config in filter(None, configs) for k, v in vars(config).items()})
        ranks = Ranks(_groups(self._given.get("pg_collection"), mpu), next(model.parameters()).device)
        self._watch = watch = NativeWatch(self._optimizer, self._models, args, ranks, wants_loss=True)
        loop = Loop(NAME, ranks, self._models, watch.optimizers, splits_model=passes.splits_model(args))
        self._supervisor, self._replays = Supervisor(self._settings, loop), None
        if self._supervisor.locator:
            from .megatron.replay import Replays

            self._replays = Replays(self._supervisor, watch, args, mpu, list)

    def _say_what_is_covered(self) -> None:
        self._supervisor.reporter.note(LIMITS)
        # Only the last pipeline stage checks the loss.
        if self._supervisor.ranks.total([self._check_was_on or own_check.was_asked_for()])[0]:
            self._supervisor.reporter.note(own_check.SWITCHED_OFF)


def _groups(collection: Any, mpu: Any) -> list[Any]:
    """The model's ranks, which need not be all of the job's, as `Ranks` takes them."""
    groups: list[Any] = [None]
    if collection is not None:
        replicas = getattr(collection, "dp_cp", None) or getattr(collection, "dp", None)
        groups = [getattr(collection, "mp", None), replicas]
    elif mpu.model_parallel_is_initialized():
        groups = [mpu.get_model_parallel_group(), mpu.get_data_parallel_group(with_context_parallel=True)]
    # With stages of unequal sizes, a rank has a list of groups, and no product of them is the model's.
    return [None if isinstance(group, list) else group for group in groups]
