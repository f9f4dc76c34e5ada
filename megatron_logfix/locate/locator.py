"""Decides whether and how to replay a bad step, and picks the earliest of the ranks' findings."""

from __future__ import annotations

import contextlib
import gc
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import torch
import torch.distributed as dist

from ..core.ranks import Ranks, distributed
from ..core.settings import Settings
from ..core.step import Evidence, Origin, Step
from ..core.witnesses import with_a_bad_loss
from . import batch_files, deadline, sandbox
from .calls import Recorder
from .causes import NO_FINDING, Finding
from .tape import NOT_SEEN, Tape
from .tracer import Tracer

_MOST_REPLAYS = 20  # in a burst; after that, one for every _STEPS_PER_REPLAY steps
_STEPS_PER_REPLAY = 50
_PLACED = ("rank", "micro_batch", "samples", "place", "module", "weight", "value", "note", "host")


@dataclass
class _Result:
    """Of one rank's replay."""

    finding: Finding | None = None
    failure: str | None = None
    needs_peers: bool = False
    left_its_peers: bool = False  # it broke off a replay that all ranks were in


class Locator:
    def __init__(self, settings: Settings, ranks: Ranks, models: Sequence[torch.nn.Module]) -> None:
        self.settings, self.ranks, self.models = settings, ranks, models
        self._needs_peers = False  # learnt when a replay on one rank meets a collective
        self._credit = float(_MOST_REPLAYS)
        self._last_replayed: int | None = None

    def recorder(self, model: torch.nn.Module) -> Recorder:
        return Recorder(model, self.settings.max_replay_bytes)

    def locate(
        self, step: Step, evidence: Evidence, first_in_a_row: bool = False, stopping: bool = False
    ) -> None:
        """Fill in `step.origin`, or say in its note why not. Call it on every rank."""
        origin = step.origin
        assert origin
        if not step.nonfinite_gradients or (stopping and self._last_replayed == step.iteration):
            return
        step_seconds = evidence.tape.seconds() if evidence.tape else 0.0
        if not stopping and not (first_in_a_row and self._credit_at(step) >= 1):
            origin.note = "not replayed, as an earlier bad step was"
        elif self.ranks.size == 1 or not (stopping or self.settings.locate == "always"):
            self._locate(step, origin, evidence, stopping)
        else:
            with deadline.deadline(step_seconds, self.ranks.rank, stopping):
                try:
                    self._locate(step, origin, evidence, stopping)
                except Exception as error:  # a peer has left, and the reason for the stop must not be lost
                    if not stopping:
                        raise
                    origin.note = _failed(repr(error)[:200])
                    deadline.limit_the_exit()

    def write_batches(self, step: Step, evidence: Evidence, folder: Path) -> tuple[str | None, str | None]:
        """Have one rank write the step's bad micro-batches. All get the file's name, or why there is none."""
        try:
            claim, contents = _bad_batches(step.origin or Origin(), evidence, self.ranks.rank)
        except Exception as error:
            claim, contents = 0, repr(error)[:200]
        name, reason = None, contents if isinstance(contents, str) else None
        if self.ranks.first(None if claim is None else self.ranks.rank, [claim or 0]) != self.ranks.rank:
            reason = None
        elif isinstance(contents, dict):
            try:
                name = batch_files.write(Path(folder), step.iteration, contents)
            except Exception as error:
                reason = repr(error)[:200]
        outcome = self.ranks.first((name, reason) if name or reason else None)
        return outcome or (None, "no rank has it")

    def _credit_at(self, step: Step) -> float:
        since = max(0, step.iteration - (self._last_replayed or step.iteration))
        return min(_MOST_REPLAYS, self._credit + since / _STEPS_PER_REPLAY)

    def _locate(self, step: Step, origin: Origin, evidence: Evidence, stopping: bool) -> None:
        result = self._result(step, evidence, stopping)
        if isinstance(result, str):
            origin.note = f"not replayed: {result}"
            return
        self._credit, self._last_replayed = self._credit_at(step) - 1, step.iteration
        if stopping and result.left_its_peers and self.ranks.size > 1:
            # They may be waiting in another collective than the one in which they would be told.
            origin.note = _failed(str(result.failure))
            deadline.limit_the_exit()
            return
        own = result.finding
        found = self.ranks.first(own and own.origin, own.order if own else NO_FINDING)
        failure = self.ranks.first(result.failure)
        (makers,) = self.ranks.total([float(bool(own and own.is_own_making))])
        if found and found.place:
            for name in _PLACED:
                setattr(origin, name, getattr(found, name))
            origin.reproduced, origin.alone = True, self.ranks.size > 1 and makers == 1 and not failure
        elif failure:
            origin.note = _failed(failure)
        elif found:
            origin.reproduced, origin.note = found.reproduced, found.note
        else:
            origin.reproduced, origin.note = False, evidence.tape.NOT_MET

    def _result(self, step: Step, evidence: Evidence, stopping: bool) -> _Result | str:
        """This rank's result, or the reason why no rank has one."""
        tape: Tape | None = evidence.tape
        if obstacle := self.ranks.first(tape.obstacle() if tape else NOT_SEEN):
            return str(obstacle)
        assert tape
        if not self._on_any_rank(self._needs_peers or tape.needs_peers):
            result = self._replay(step, evidence, alone=True)
            self._needs_peers = self._on_any_rank(result.needs_peers)
            if not self._needs_peers:
                return result
        if self.ranks.size == 1 and self._needs_peers and distributed() and dist.get_world_size() > 1:
            return "the model talks to ranks that are not known to step with this one"
        if not (stopping or self.settings.locate == "always"):
            # Even on one rank: ZeRO 3 and FSDP2 do not survive a pass that breaks off, and fp8 remembers it.
            why = "that needs all ranks" if self.ranks.size > 1 else "that could disturb the framework"
            return f"{why}, so it waits until the run stops (or set locate to 'always')"
        if stopping and self.ranks.size > 1:
            self.ranks.say(
                f"replaying iteration {step.iteration} on all ranks before stopping, to find the cause"
            )
        return self._replay(step, evidence, alone=False)

    def _on_any_rank(self, flag: bool) -> bool:
        return self.ranks.total([float(flag)])[0] > 0

    def _replay(self, step: Step, evidence: Evidence, alone: bool) -> _Result:
        tape: Tape = evidence.tape
        tracer = Tracer(self.models, self.ranks.rank)
        result = _Result()
        carried_state: set[int] = set()
        try:
            with sandbox.no_trace(tracer, tape.state(), alone) as snapshot, torch.enable_grad():
                carried_state = snapshot.changed
                (tape.replay_alone if alone else tape.replay_together)(tracer, step, evidence)
        except (Exception, SystemExit) as error:  # locating is a courtesy: its failure must not end the run
            result.failure, result.left_its_peers = repr(error)[:200], not alone
        if result.failure:
            gc.collect()  # half a forward pass may hang in cycles, and the next step needs that memory
        result.failure, result.needs_peers = result.failure or tracer.failure, tracer.met_collective
        with contextlib.suppress(RuntimeError):  # it reads a weight, and memory may still be short
            result.finding = tracer.earliest(carried_state, complete=not result.failure)
        if result.finding:
            found = result.finding.origin
            found.host, found.samples = socket.gethostname(), _samples(evidence, found.micro_batch)
        return result


def _failed(failure: str) -> str:
    return f"the place could not be found: the replay failed with {failure}"


def _samples(evidence: Evidence, micro_batch: int | None) -> Any:
    with contextlib.suppress(Exception):  # it asks the fork
        return evidence.samples(micro_batch) if micro_batch is not None else None


def _bad_batches(origin: Origin, evidence: Evidence, rank: int) -> tuple[int | None, dict[str, Any] | str]:
    """This rank's claim to have the bad data (the least wins), and the file's contents or why it has none."""
    tape: Tape | None = evidence.tape
    batches = tape.batches() if tape else {}
    has_data = any(batch is not None for read in batches.values() for batch in read)
    # The rank of the origin may read no data, under tensor or pipeline parallelism. Its peers read the same.
    is_the_origin = origin.rank == rank or (
        origin.samples is not None and origin.samples == _samples(evidence, origin.micro_batch)
    )
    if not tape or not has_data:
        reason = (tape and tape.obstacle()) or "no batch was seen"
        return (3 if is_the_origin or origin.rank is None else None), reason
    bad = {*with_a_bad_loss(evidence), *tape.suspects()}
    if is_the_origin and origin.micro_batch is not None:
        bad.add(origin.micro_batch)
    numbers = sorted(bad & batches.keys())
    micro_batches = [
        {"number": number, "samples": _samples(evidence, number), "batches": batches[number]}
        for number in numbers or batches
    ]
    claim = 0 if is_the_origin else 1 if numbers else 2 if origin.rank is None else None
    return claim, {"rank": rank, "known_bad": bool(numbers), "micro_batches": micro_batches}
