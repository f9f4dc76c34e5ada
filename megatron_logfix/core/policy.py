"""Apply, skip or stop. Every rank runs this on the same numbers, so every rank decides alike."""

from __future__ import annotations

from collections import deque

from .settings import Settings
from .spikes import Spikes
from .step import FRAMEWORK, NONFINITE, REQUESTED, SPIKE, TOO_LARGE, Step

_BAD_AT_THE_END = 3  # this many skips in a row, as the last steps of a run, are not put down to chance


class TrainingDiverged(RuntimeError):
    """Skipping cannot save this run. `first` and `last` are the two ends of the run of bad steps."""

    def __init__(self, message: str, first: Step | None = None, last: Step | None = None) -> None:
        super().__init__(message)
        self.first, self.last = first, last


class Policy:
    updating = False  # an update that some policy has judged is under way in this process

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.streak = 0  # the skips that count towards a stop, since the last update
        self.first_bad: Step | None = None  # the first of them
        self.has_updated = False
        self._spikes = Spikes()
        self._steps = 0
        self._skips: deque[int] = deque(maxlen=5 * settings.max_skips)  # when each of the latest came

    def judge(self, step: Step) -> None:
        """Fill in whether a measured step is a spike, and the reason to skip it if there is one."""
        settings = self.settings
        if settings.skip_steps and any(step.iteration in steps for steps in settings.skip_steps):
            step.reason = REQUESTED
        elif not step.bad_gradients:
            step.usual_norm = self._spikes.observe(step.grad_norm or 0.0)
            if step.usual_norm and settings.skip_spikes:
                step.reason = SPIKE
        elif settings.skip:
            step.reason = NONFINITE if step.nonfinite_gradients else TOO_LARGE
        elif step.dynamic_scale and step.nonfinite_gradients:
            step.reason = FRAMEWORK

    def count(self, step: Step) -> None:
        self._steps += 1
        if not step.skipped:
            self.streak, self.first_bad, self.has_updated = 0, None, True
        elif step.counts_towards_stop and self.settings.skip:
            self.streak += 1
            self.first_bad = self.first_bad or step
            self._skips.append(self._steps)

    @property
    def only_bad_steps(self) -> bool:
        return self.streak > 0 and not self.has_updated

    def reason_to_stop(self) -> str | None:
        """Ask after each step that counts towards a stop."""
        skips = self._skips
        if self.streak >= self.settings.max_skips:
            return f"{self.streak} updates in a row were skipped"
        if len(skips) == skips.maxlen and (span := self._steps - skips[0] + 1) <= 2 * len(skips):
            return f"{len(skips)} of the last {span} updates were skipped"
        return None

    def reason_to_fail_at_the_end(self) -> str | None:
        """A run that is out of iterations must not pass for a success on weights that keep failing."""
        if self.only_bad_steps or self.streak >= _BAD_AT_THE_END:
            return f"the run ended on {self.streak} skipped update(s) in a row"
        return None
