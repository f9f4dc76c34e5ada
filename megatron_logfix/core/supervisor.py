"""The one way through a step, for every loop: measure it, decide on it, and report it if it is bad."""

from __future__ import annotations

import socket
from collections import deque
from typing import Any

from . import messages
from .adapter import Gradients, KnownNorm, Loop, Scale
from .buffers import Buffers
from .damage import Inspector
from .measure import measure
from .models import unwrapped
from .policy import Policy
from .reporter import Reporter
from .saves import Checkpoint, Saves
from .settings import Settings
from .step import REQUESTED, Evidence, Origin, Step
from .stopping import Stopper, Trouble
from .witnesses import hear_witnesses, judge_gradients

_SAME_HOST = 3  # bad steps in succession from one host, before that is pointed out


class Supervisor:
    """Every method is called on every rank. core/adapter.py gives their order."""

    def __init__(self, settings: Settings, loop: Loop) -> None:
        self.settings, self.loop, self.ranks = settings, loop, loop.ranks
        self.models = [unwrapped(model) for model in loop.models]
        self.reporter = Reporter(settings, loop)
        self.policy = Policy(settings)
        self.saves = Saves(loop)
        self.locator = self._locator()
        self.inspector: Inspector | None = None  # made at the first step
        self.last_step: Step | None = None  # the latest to be decided
        self.trouble: Trouble | None = None  # the latest bad step, until a healthy one
        self._buffers = Buffers(self.models)
        self._culprits: deque[Origin] = deque(maxlen=_SAME_HOST)
        self.stopper = Stopper(self)

    def resumed(self, checkpoint: Checkpoint) -> None:
        self.saves.resumed(checkpoint)
        self.policy, self.inspector, self.trouble = Policy(self.settings), None, None

    def begin(self) -> None:
        self.inspector = self.inspector or Inspector(self.loop, self.models)
        if self.settings.skip:
            self._buffers.keep()

    def decide(
        self,
        iteration: int,
        gradients: Gradients,
        evidence: Evidence,
        scale: Scale,
        known: KnownNorm | None = None,
    ) -> Step:
        if not self.policy.has_updated:
            self.inspector = self.inspector or Inspector(self.loop, self.models)
            if self.loop.name:
                self.reporter.once("guarding", messages.announcement(self.loop.name, self.settings))
        losses = evidence.losses if evidence.step_loss is None else [evidence.step_loss]
        norm, loss, loss_scale = measure(self.ranks, gradients, losses, scale, known)
        step = Step(iteration, norm, loss_scale, None, loss, scale.dynamic, loss_scale <= scale.minimum)
        self.policy.judge(step)
        if step.bad_gradients and not step.routine:  # now, because the framework is about to clear them
            evidence.parameters = judge_gradients(gradients, self.models, norm)
        Policy.updating, self.last_step = True, step
        return step

    def conclude(self, step: Step, evidence: Evidence, fatal: str | None = None) -> None:
        """`fatal` is the framework's own reason to end the run, if it has one."""
        Policy.updating = False
        first_update = not self.policy.has_updated
        self.policy.count(step)
        if not step.skipped and not step.bad_gradients:
            if first_update or (self.trouble and self.trouble.stopped):
                self.reporter.clear_earlier_stop(step.iteration)
            self.saves.passed(step)
            self.trouble = None
            if not step.nonfinite_loss and not step.usual_norm:
                return
        self._attend_to(step, evidence, fatal)

    def end_of_run(self) -> None:
        """Call after the last step and before `stop_if_due`, where the loop knows that it is the last."""
        if self.trouble:
            self.trouble.stop = self.trouble.stop or self.policy.reason_to_fail_at_the_end()

    def _attend_to(self, step: Step, evidence: Evidence, fatal: str | None) -> None:
        if self.settings.skip and (step.skipped or step.nonfinite_loss):
            self._buffers.heal()
        if step.usual_norm:
            self.reporter.spike(step, evidence.samples(None))
        if step.reason == REQUESTED:
            steps = next(steps for steps in self.settings.skip_steps if step.iteration in steps)
            self.reporter.once(steps, messages.requested(step, steps))
        if step.routine and not fatal:
            self.reporter.once("overflow", messages.first_overflow(step))
        elif step.bad_gradients or step.nonfinite_loss or step.counts_towards_stop:
            self._report(step, evidence, fatal)

    def _report(self, step: Step, evidence: Evidence, fatal: str | None) -> None:
        policy, more = self.policy, {}
        if self.settings.skip and (step.counts_towards_stop or fatal):
            self.saves.failed(step)
            self.trouble = Trouble(policy.first_bad or step, step, evidence, fatal or policy.reason_to_stop())
        if step.bad_gradients or step.nonfinite_loss:
            self._find_origin(step, evidence)
            if self.settings.keep_batches:
                more["batch"] = self._write_batches(step, evidence)
        self.reporter.bad_step(step, policy.streak, last_update=self.saves.last_update, **more)
        if step.origin:
            self._look_for_one_host(step.origin)

    def _find_origin(self, step: Step, evidence: Evidence) -> None:
        step.origin = hear_witnesses(evidence, self.loop)
        if self.locator and self.settings.locate and step.counts_towards_stop and self.settings.skip:
            self.locator.locate(step, evidence, first_in_a_row=self.policy.streak == 1)
        assert self.inspector
        # A weight that was non-finite at the start has shown itself harmless once a healthy step is taken.
        proven = self.policy.has_updated
        damage = (
            self.inspector.new_damage(in_optimizer_too=False) if proven else self.inspector.any_bad_weight()
        )
        if damage and not step.origin.place:
            step.origin.note = str(damage)
        if damage and not proven and step.origin.place in (None, "weight") and self.trouble:
            self.trouble.stop = messages.dead_from_the_start(damage, self.saves.loaded)

    def _write_batches(self, step: Step, evidence: Evidence) -> str | None:
        if not (self.locator and self.reporter.folder):
            self.reporter.note("keep_batches needs the locate/ folder, and record_dir or a run that saves")
            return None
        name, obstacle = self.locator.write_batches(step, evidence, self.reporter.folder)
        if obstacle:
            text = f"note: the batch of iteration {step.iteration} was not kept: {obstacle}"
            self.reporter.once(obstacle, text)
        return name  # type: ignore[no-any-return]

    def _look_for_one_host(self, origin: Origin) -> None:
        if not origin.alone or not origin.host or origin.rank is None:
            return
        self._culprits.append(origin)
        if len(self._culprits) == _SAME_HOST and all(each.host == origin.host for each in self._culprits):
            ranks = sorted({each.rank or 0 for each in self._culprits})
            (elsewhere,) = self.ranks.total([socket.gethostname() != origin.host])
            if elsewhere or len(ranks) == 1:
                self.reporter.note(messages.one_host(origin.host, ranks, _SAME_HOST))

    def _locator(self) -> Any:
        if not (self.settings.locate or self.settings.keep_batches):
            return None
        try:
            from ..locate.locator import Locator
        except ModuleNotFoundError as error:
            self.reporter.note(f"bad steps will not be replayed, because {error.name} is not in this copy")
            return None
        return Locator(self.settings, self.ranks, self.models)
