"""Lets `locate` run a DeepSpeed step's micro-batches again. It is loaded only with that folder."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Sequence

import torch

from ...core.overrides import Overrides
from ...core.step import Evidence
from ...locate.loader import LoaderTape
from ...locate.tensors import map_tensors

if TYPE_CHECKING:
    from .engine import EngineWatch


class Replays:
    def __init__(self, watch: EngineWatch) -> None:
        self._watch, self._engine = watch, watch.engine
        self._recorder: Any = None

    # An engine whose passes the user's loop makes.

    def record_calls(self) -> None:
        if not self._recorder:
            self._recorder = self._watch.supervisor.locator.recorder(self._engine.module)

    def take_calls(self) -> Any:
        """The tape of the step that has just ended."""
        through = self._through_engine if self._watch.shards_weights else None
        return self._recorder and self._recorder.take(through, self._watch.state())

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._recorder = None

    def _through_engine(self, forward_and_loss: Callable[[Any], torch.Tensor]) -> None:
        """ZeRO 3 gathers weights and scatters gradients only inside the engine's own passes."""
        with Overrides() as during:
            self._watch.discard_updates(during)
            self._engine.set_gradient_accumulation_boundary(True)
            self._engine.backward(forward_and_loss(self._engine) / self._watch.scale.current())
            self._engine.step()

    # The pipeline engine, for which this is a `locate.loader.Schedule`.

    wrappers: Sequence[Any] = ()

    def record_schedule(self, train_batch: Callable[..., Any], during: Overrides) -> Any:
        """A tape for the `train_batch` that is about to run."""
        supervisor, engine = self._watch.supervisor, self._engine
        self.needs_peers = supervisor.loop.splits_model or engine.num_stages > 1
        during.wrap(engine, "_next_batch", self._next_batch)
        rerun = partial(self._rerun_schedule, train_batch)
        return LoaderTape(supervisor.settings.max_replay_bytes, self, rerun)

    def chunk_of(self, call: None) -> int:
        return 0

    def stage(self) -> int:
        return self._engine.stage_id  # type: ignore[no-any-return]

    def state(self) -> list[Any]:
        return self._watch.state()

    def stage_forward(self, tape: Any, forward: Callable[[], Any]) -> Any:
        engine = self._engine
        if not (engine.is_first_stage() or engine.is_last_stage()):
            tape.feed(None)  # a middle stage reads no data
        output = forward()
        if not engine.is_last_stage():
            tape.produced(output)
        return output

    def _next_batch(self, next_batch: Callable[[], Any]) -> Any:
        with Overrides() as during:
            iterator = self._watch.evidence.tape.feed(self._engine.data_iterator)
            during.set(self._engine, "data_iterator", iterator)
            return next_batch()

    def loss_of(self, call: None, iterator: Any) -> Any:
        """One micro-batch of a one-stage pipeline, outside the engine's schedule."""
        engine = self._engine
        with Overrides() as during:
            during.set(engine, "data_iterator", iterator)
            inputs, labels = map_tensors(engine._next_batch()[:2], lambda tensor: tensor.to(engine.device))
        inputs = map_tensors(
            inputs, lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()).clone()
        )
        output = engine.module(tuple(inputs) if isinstance(inputs, list) else inputs)
        return engine.module.loss_fn(output, labels) if engine.module.loss_fn else output

    def _rerun_schedule(self, train_batch: Callable[..., Any], tape: Any) -> None:
        with Overrides() as during:
            self._watch.discard_updates(during)
            during.set(self._watch, "evidence", Evidence(tape=tape))
            during.wrap(self._engine, "_next_batch", self._next_batch)
            train_batch(self._engine)
