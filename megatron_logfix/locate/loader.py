"""Replays for loops that hand a data iterator to a forward function: Megatron, and DeepSpeed's pipeline."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, Callable, Iterator, NamedTuple, Protocol, Sequence

import torch

from ..core.hooks import is_capturing
from ..core.step import Evidence, Step
from ..core.witnesses import with_a_bad_loss
from . import sandbox
from .inputs import twin
from .random_state import RandomState
from .tape import NOT_SEEN, TRANSFORMED, Tape
from .tracer import Tracer


class Schedule(Protocol):
    """The loop's part in a replay. A `call` is whatever it gave `feed` to stand for one forward pass."""

    needs_peers: bool
    wrappers: Sequence[Any]  # what lies around the model's chunks, such as DDP

    def chunk_of(self, call: Any) -> int:
        """Which of this rank's model chunks the pass went through."""

    def loss_of(self, call: Any, iterator: Any) -> torch.Tensor:
        """Run the forward pass and the loss function on this rank alone."""

    def stage(self) -> int:
        """This rank's place in the pipeline."""

    def state(self) -> list[Any]:
        """As `Tape.state`."""


class _Pass(NamedTuple):
    """One micro-batch's forward pass through one of this rank's model chunks."""

    chunk: int
    micro_batch: int
    call: Any
    has_iterator: bool
    random: RandomState | None  # at its start, in case it reads nothing
    read: list[tuple[Any, RandomState]]  # each batch, and the state just after it


class LoaderTape(Tape):
    _to_play: Iterator[_Pass]

    def __init__(self, max_bytes: int, schedule: Schedule, rerun: Callable[[LoaderTape], None]) -> None:
        """`rerun` makes all of the step's passes again."""
        super().__init__(max_bytes)
        self.playing: Tracer | None = None  # while all ranks replay the step together
        self._schedule, self._rerun, self.needs_peers = schedule, rerun, schedule.needs_peers
        self._fed: list[tuple[Any, ...]] = []  # each `_Pass`, without its numbers

    def feed(self, iterator: Any, call: Any = None) -> Any:
        """Begin a micro-batch. Returns what to read its data from."""
        if self.playing:
            played = next(self._to_play)
            self.playing.begin(played.micro_batch, (played.chunk, self._schedule.stage()))
            return self._playback(played, self.playing)
        if is_capturing():  # no other tracer can run a whole schedule
            self.give_up(TRANSFORMED)
        if self.given_up:
            return iterator
        kind: Any = type(iterator)
        tap = _tap_class(kind)
        read: list[Any] = []
        may_read_nothing = tap and self.needs_peers  # a middle stage may be given an iterator all the same
        self._fed.append((call, tap is not None, RandomState() if may_read_nothing else None, read))
        if tap is None:  # some forks pass the batch itself, and a rank that reads no data gets None
            self._note(read, iterator)
            return iterator
        return tap(iterator, functools.partial(self._note, read))

    def produced(self, output: Any) -> None:
        if self.playing:
            self.playing.end(output)

    def give_up(self, reason: str | Exception) -> None:
        super().give_up(reason)
        self._fed = []

    def obstacle(self) -> str | None:
        return super().obstacle() or (None if self._fed else NOT_SEEN)

    def state(self) -> list[Any]:
        return [*super().state(), *self._schedule.state()]

    def replay_alone(self, tracer: Tracer, step: Step, evidence: Evidence) -> None:
        bad, passes = with_a_bad_loss(evidence), list(self._passes())
        suspects = bad[:1] if step.nonfinite_loss else range(len(passes))
        with sandbox.spare_parameters(tracer.models), sandbox.bypassed(self._schedule.wrappers), tracer:
            for index in suspects:
                played = passes[index]
                tracer.begin(index)
                loss = self._schedule.loss_of(played.call, self._playback(played, tracer))
                if tracer.end(loss) and index not in bad:
                    tracer.findings.clear()
                    raise RuntimeError("a non-finite loss that the step itself did not have")
                # Even after a finding: activation checkpointing frees its buffers only in the backward pass.
                (loss * (step.loss_scale / len(passes))).sum().backward()
                del loss  # its graph must not outlive this micro-batch
                if tracer.findings:
                    return

    def replay_together(self, tracer: Tracer, step: Step, evidence: Evidence) -> None:
        self.playing, self._to_play = tracer, self._passes()
        try:
            with tracer:
                self._rerun(self)
        finally:
            self.playing = None

    def _kept(self) -> Iterator[tuple[int, Any]]:
        return ((each.micro_batch, batch) for each in self._passes() for batch, _ in each.read)

    def _passes(self) -> Iterator[_Pass]:
        counts: Counter[int] = Counter()
        for call, *rest in self._fed:
            chunk = self._schedule.chunk_of(call)
            yield _Pass(chunk, counts[chunk], call, *rest)
            counts[chunk] += 1

    def _note(self, read: list[Any], batch: Any) -> None:
        if self.given_up:
            return
        try:
            # The state after the read: a loader may draw random numbers that the replay will not.
            read.append((self._inputs.keep(batch), RandomState()))
        except Exception as error:
            self.give_up(error)

    def _playback(self, played: _Pass, tracer: Tracer) -> Any:
        def batches() -> Iterator[Any]:
            for kept, random in played.read:
                random.restore()
                batch = twin(kept)
                tracer.data(batch)
                yield batch

        if played.random:
            played.random.restore()
        return batches() if played.has_iterator else next(batches())


class _Tap:
    """Passes an iterator's batches on and shows them to `note`. In all else it is that iterator."""

    def __init__(self, iterator: Any, note: Callable[[Any], None]) -> None:
        vars(self).update(_tapped=iterator, _note=note)

    def __iter__(self) -> _Tap:
        return self

    def __next__(self) -> Any:
        batch = next(self._tapped)
        self._note(batch)
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tapped, name, value)


@functools.lru_cache(maxsize=64)
def _tap_class(kind: type) -> type | None:
    """A tap that has the operators of this kind of iterator, and passes for one. None for other things."""
    if not hasattr(kind, "__next__"):
        return None
    operators = [name for name in ("__len__", "__bool__", "__getitem__", "__call__") if hasattr(kind, name)]
    members = {name: property(lambda tap, name=name: getattr(tap._tapped, name)) for name in operators}  # type: ignore[misc]
    return type("_Tap", (_Tap,), {**members, "__class__": property(lambda tap: kind)})
