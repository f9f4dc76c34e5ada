"""What a healthy step keeps so that a bad one can be replayed: its batches and its random state."""

from __future__ import annotations

import time
from typing import Any, Iterable

from ..core.step import Evidence, Step
from .inputs import CannotKeep, Inputs
from .tracer import Tracer

NOT_SEEN = "no call of the model was seen (with torch.compile, pass the compiled model to Guard)"
TRANSFORMED = "it ran under a transform, a tracer or the capture of a graph"


class Tape:
    """One step's inputs, held by reference. Subclasses know how to run them again."""

    NOT_MET = "it did not reproduce in a replay"

    def __init__(self, max_bytes: int) -> None:
        self.needs_peers = False
        self.given_up: str | None = None
        self._began, self._seconds = time.monotonic(), 0.0
        self._inputs = Inputs(max_bytes)

    def give_up(self, reason: str | Exception) -> None:
        """Let the inputs go. The step will not be replayed."""
        if not isinstance(reason, (str, CannotKeep)):
            reason = f"keeping it failed with {reason!r}"[:200]
        self.given_up, self._inputs = self.given_up or str(reason), Inputs(0)

    def batches(self) -> dict[int, list[Any]]:
        """What each micro-batch was given, as it was kept; nothing if that is no longer known."""
        by_number: dict[int, list[Any]] = {}
        if not self.given_up and not self._inputs.were_overwritten():
            for micro_batch, batch in self._kept():
                by_number.setdefault(micro_batch, []).append(batch)
        return by_number

    def obstacle(self) -> str | None:
        """Why this step cannot be replayed, if it cannot."""
        if self._inputs.were_overwritten():
            return "its inputs were overwritten in place"
        if not self._inputs.masks_can_be_rebuilt():
            return "its attention masks exceed max_replay_bytes, and are not causal"
        return self.given_up

    def seconds(self) -> float:
        """How long the step took: the time from its start until this is first asked."""
        self._seconds = self._seconds or time.monotonic() - self._began
        return self._seconds

    def suspects(self) -> list[int]:
        """The micro-batches that can have made the loss non-finite, as far as the tape alone tells."""
        return []

    def first_suspect(self) -> int | None:
        return next(iter(self.suspects()), None)

    def produced(self, output: Any) -> None:
        """End a micro-batch's forward pass, with its loss or its stage's output."""

    def state(self) -> list[Any]:
        """Objects outside the model that a replay may change."""
        return [self._inputs.tensors(), self._inputs.shared]

    def replay_alone(self, tracer: Tracer, step: Step, evidence: Evidence) -> None:
        """Replay the suspect micro-batches on this rank only, until one shows the fault."""
        raise NotImplementedError

    def replay_together(self, tracer: Tracer, step: Step, evidence: Evidence) -> None:
        """Replay every micro-batch, in step with the other ranks."""
        raise NotImplementedError

    def _kept(self) -> Iterable[tuple[int, Any]]:
        """Each batch, after the number of its micro-batch."""
        raise NotImplementedError
