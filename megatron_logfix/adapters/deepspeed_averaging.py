"""Checks, on an engine's first steps, that DeepSpeed really averages the gradients over its ranks."""

from __future__ import annotations

import math
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .. import messages
from ..norm import sum_of_squares
from ..overrides import Overrides
from ..ranks import Ranks
from ..supervisor import Supervisor
from .deepspeed_gradients import Gradients, is_expert

_MOST_TRIES = 30  # steps; the first ones may all overflow
_STAGE_CHECK_STEP = 3  # not the first, where a last layer of zeros rightly sends nothing back


class AveragingAudit:
    """Leaves what it finds in `gradients.unreduced` and `gradients.excess_by_kind`."""

    def __init__(self, gradients: Gradients) -> None:
        self.gradients = gradients
        self.hooks = Overrides()
        self._steps = 0
        self._replicas_due = gradients.accumulates_in_fp32 and gradients.replicas > 1
        self._kinds_due = {True, False} if gradients.replicas > 1 else set()  # is_expert, for each kind
        self._samples: dict[bool, Any] = {}  # the smallest parameter of each kind, in a model with experts
        self._raw: dict[bool, Any] = {}  # its gradient as autograd made it, summed over micro-batches
        trained = [p for p in gradients.engine.module.parameters() if p.requires_grad]
        for kind in self._kinds_due if any(map(is_expert, trained)) else ():
            if of_kind := [p for p in trained if is_expert(p) == kind]:
                sample = self._samples[kind] = min(of_kind, key=torch.Tensor.numel)
                self.hooks.on_undo(sample.register_hook(partial(self._saw, kind)).remove)

    def settle(self, supervisor: Supervisor) -> None:
        """Call on every rank before each update."""
        self._steps += 1
        if self._steps == _STAGE_CHECK_STEP and self.gradients.stages > 1:
            self._look_for_a_starved_stage(supervisor)
        if self._steps <= _MOST_TRIES:
            if self._replicas_due:
                self._compare_replicas(supervisor)
            for kind in sorted(self._kinds_due):
                self._compare_with_autograd(kind, supervisor)
        if not self._kinds_due or self._steps == _MOST_TRIES:
            self.hooks.undo()

    def _saw(self, kind: bool, gradient: torch.Tensor) -> None:
        self._raw[kind] = self._raw.get(kind, 0.0) + gradient.detach().float()

    def _look_for_a_starved_stage(self, supervisor: Supervisor) -> None:
        """0.10.1 with ZeRO 1 loses the gradients of every stage but the last."""
        gradients = self.gradients
        held = [gradient for _, gradient in gradients.held()]
        own = (gradients.stage, len(held), float(sum_of_squares(held)))
        everyone = [each for each in gradients.ranks.gather(own) if each[1]]
        fed = {stage for stage, _, square in everyone if square != 0}
        if fed and fed != {stage for stage, _, _ in everyone}:
            supervisor.note(messages.STARVED_STAGE)

    def _compare_replicas(self, supervisor: Supervisor) -> None:
        """BF16_Optimizer has shipped with its all-reduce in the wrong place, so that replicas differ."""
        gradients = self.gradients
        own = float(sum_of_squares(g for p, g in gradients.held() if not is_expert(p)))
        everyone = Ranks([gradients.data_group], gradients.ranks.device).gather(own)
        differ, total = gradients.ranks.total([max(everyone) > min(everyone) * (1 + 1e-6), own])
        self._replicas_due = not math.isfinite(total)
        if differ and not self._replicas_due:
            gradients.unreduced = True
            self._kinds_due.discard(False)
            supervisor.note(messages.UNAVERAGED_REPLICAS)

    def _compare_with_autograd(self, kind: bool, supervisor: Supervisor) -> None:
        """In a model with experts, old releases divide one kind of gradient by the wrong number of ranks."""
        gradients, sample = self.gradients, self._samples.get(kind)
        true = held = 0.0
        suspected = 1 / gradients.replicas
        if sample is not None:
            copies = gradients.data_group
            if kind:
                copies = sys.modules["deepspeed.utils.groups"]._get_expert_data_parallel_group(
                    sample.group_name
                )
                suspected = gradients.replicas / dist.get_world_size(copies)
            raw = torch.zeros_like(sample, dtype=torch.float32) + self._raw.pop(kind, 0.0)
            dist.all_reduce(raw, group=copies)
            true = float(sum_of_squares([raw])) / gradients.replicas**2
            held = float(sum_of_squares(g for p, g in gradients.held() if p is sample))
            held *= dist.get_world_size(copies) if gradients.zero else 1
        holds = sample is not None
        true, held, suspected, holders = gradients.ranks.total([true, held, suspected * holds, holds])
        ratio = math.sqrt(held / true) if true else math.nan
        if not holders or math.isclose(ratio, 1, rel_tol=0.05):
            self._kinds_due.discard(kind)
        elif math.isclose(ratio, suspected / holders, rel_tol=0.05):
            self._kinds_due.discard(kind)
            gradients.excess_by_kind[kind] = suspected / holders
            supervisor.note(messages.MISAVERAGED_EXPERTS)
