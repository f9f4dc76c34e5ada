"""What a Megatron step needs from whatever makes its update: the fork's own optimizer, or DeepSpeed."""

from __future__ import annotations

from typing import Any, Iterable, Protocol

from ...core.overrides import Overrides
from ...core.step import Evidence, Step
from ...core.supervisor import Supervisor
from ..scale_audit import ScaleAudit


class Watch(Protocol):
    runs_the_schedule: bool  # it makes the forward passes itself, as DeepSpeed's pipeline does
    shards_weights: bool
    audit: ScaleAudit | None  # set by `follow`, if it is to be shown the losses of that step

    def optimizers(self) -> Iterable[Any]:
        """As in `Loop`."""

    def follow(self, supervisor: Supervisor, iteration: int, evidence: Evidence, during: Overrides) -> None:
        """Have the supervisor decide on the update that is made before `during` is undone."""

    def outcome(self) -> tuple[Step | None, str | None]:
        """The step, if the update was reached, and the framework's own reason to stop, if it has one."""

    def discard_updates(self, during: Overrides) -> None:
        """For a replay of the whole step."""

    def state(self) -> list[Any]:
        """The objects whose attributes such a replay may change."""
