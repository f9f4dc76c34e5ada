"""Lets `locate` run a Megatron step's micro-batches again. It is loaded only with that folder."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, Callable, Iterator

import torch

from ...core.overrides import Overrides
from ...core.step import Evidence
from ...core.supervisor import Supervisor
from ...locate.loader import LoaderTape
from . import own_check, passes
from .watch import Watch


class Replays:
    """A `locate.loader.Schedule`. It lives as long as one model and its optimizer."""

    def __init__(
        self, supervisor: Supervisor, watch: Watch, args: Any, mpu: Any, loop_state: Callable[[], list[Any]]
    ) -> None:
        """`loop_state` lists the loop's own objects that a step may change."""
        self._watch, self._mpu, self._loop_state = watch, mpu, loop_state
        self._max_bytes, self.wrappers = supervisor.settings.max_replay_bytes, supervisor.loop.models
        # fp8 keeps a history of scales that a replay would add to, so it too waits for the stop.
        in_fp8 = any(getattr(args, name, None) for name in ("fp8", "fp8_e4m3", "fp8_hybrid", "fp4"))
        self.needs_peers = supervisor.loop.splits_model or watch.shards_weights or in_fp8
        graphs = getattr(args, "cuda_graph_impl", "none")
        self._graphed = graphs != "none" or getattr(args, "enable_cuda_graph", False)

    def new_tape(self, run: Callable[..., Any]) -> LoaderTape:
        """`run(forward, during)` makes all of the step's passes, with `forward` around each."""
        tape = LoaderTape(self._max_bytes, self, partial(self._rerun, run))
        if self._graphed:
            tape.give_up("CUDA graphs are on")
        return tape

    def chunk_of(self, call: Any) -> int:
        _, args, kwargs = call
        model = args[0] if args else kwargs.get("model")
        chunk: Any
        for index, chunk in enumerate(self.wrappers):
            while chunk is not None and chunk is not model:  # some schedules pass it without its wrappers
                chunk = getattr(chunk, "module", None)
            if chunk is not None:
                return index
        return 0

    def loss_of(self, call: Any, iterator: Any) -> torch.Tensor:
        forward_step, args, kwargs = call
        with Overrides() as during:
            own_check.leave_out(during)
            output, second = forward_step(iterator, *args, **kwargs)[:2]
            return second(output)[0] if callable(second) else output  # type: ignore[no-any-return]

    def stage(self) -> int:
        return self._ask("get_pipeline_model_parallel_rank", 0)  # type: ignore[no-any-return]

    def state(self) -> list[Any]:
        return [*self.wrappers, *self._loop_state(), *self._watch.state(), *_loss_trackers()]

    def _rerun(self, run: Callable[..., Any], tape: LoaderTape) -> None:
        def forward(forward_step: Any, /, data_iterator: Any, *args: Any, **kwargs: Any) -> Any:
            result = passes.forward(Evidence(tape=tape), None, forward_step, data_iterator, *args, **kwargs)
            if callable(result[1]) and not self._ends_the_pipeline((forward_step, args, kwargs)):
                tape.produced(result[0])
            return result

        with Overrides() as during:
            self._watch.discard_updates(during)
            own_check.leave_out(during)
            run(forward, during)

    def _ends_the_pipeline(self, call: Any) -> bool:
        """NVIDIA's own answer leaves out the chunks of an interleaved pipeline."""
        is_last_chunk = self.chunk_of(call) == len(self.wrappers) - 1
        return is_last_chunk and bool(self._ask("is_pipeline_last_stage", True))

    def _ask(self, question: str, otherwise: Any) -> Any:
        return getattr(self._mpu, question, lambda: otherwise)()


def _loss_trackers() -> Iterator[Any]:
    """NVIDIA's layers add their own losses, such as the experts' and MTP's, to globals that the log reads."""
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core.transformer.") and module is not None:
            for key, value in list(vars(module).items()):
                if key.endswith("_TRACKER") and "RNG" not in key:
                    yield value
                elif key.endswith("LoggingHelper"):
                    yield getattr(value, "tracker", None)
