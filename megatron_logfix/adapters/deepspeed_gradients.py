"""Where a DeepSpeed engine keeps its gradients, who counts which, and what they are scaled by."""

from __future__ import annotations

import sys
from typing import Any, Iterator

import torch
import torch.distributed as dist

from ..norm import sum_of_squares
from ..ranks import UNCOUNTED, Ranks
from ..supervisor import Supervisor
from .scaling import ScaleAudit

_CHUNK = 2**22


class Gradients:
    def __init__(self, engine: Any) -> None:
        self.engine, self.optimizer = engine, engine.optimizer
        optimizer, own = engine.optimizer, vars(engine)
        self.zero = hasattr(optimizer, "averaged_gradients")
        self.accumulates_in_fp32 = hasattr(optimizer, "fp32_groups_gradients")  # BF16_Optimizer
        self.stages = own.get("num_stages", 1)
        self._data_group = own.get("seq_data_parallel_group") or engine.data_parallel_group
        self.replicas = dist.get_world_size(self._data_group or dist.group.WORLD)
        model_parallel = engine.mpu is not None and self.replicas < dist.get_world_size()
        groups = (
            [self._data_group, engine.mpu.get_model_parallel_group()]
            if model_parallel
            else [self._data_group]
        )
        self.ranks = Ranks(groups, torch.device(engine.device))
        self._utils: Any = sys.modules["deepspeed.runtime.utils"]
        self.tensor_rank = self._utils.bwc_tensor_model_parallel_rank(engine.mpu) if model_parallel else 0
        self.autocast_scaler = own.get("torch_autocast_z0_gradscaler") or getattr(
            optimizer, "torch_autocast_gradscaler", None
        )
        self._audit = ScaleAudit()
        self._averaged = True  # whether the caller of `backward` asked for the mean over micro-batches
        self._per_stage = 1.0  # what each stage multiplies the gradient by as it passes through
        self._unreduced: bool | None = None
        self._shares: dict[int, float] = {}

    # The loss scale.

    def scaler(self) -> Any:
        """The object that has `cur_scale`, on this release and for this optimizer."""
        optimizer = self.optimizer
        return getattr(optimizer, "loss_scale_config", None) or getattr(optimizer, "loss_scaler", optimizer)

    def loss_scale(self) -> float:
        if self.autocast_scaler:
            return float(self.autocast_scaler.get_scale())
        if getattr(self.optimizer, "custom_loss_scaler", False):
            return float(self.optimizer.external_loss_scale)
        return float(getattr(self.scaler(), "cur_scale", 1.0))

    def dynamic_scale(self) -> tuple[bool, float]:
        """Whether the scale is dynamic, and its minimum."""
        scaler = self.scaler()
        dynamic = getattr(scaler, "dynamic_loss_scale", False) or getattr(
            self.optimizer, "dynamic_loss_scale", False
        )
        minimum = getattr(scaler, "min_scale", None) or getattr(scaler, "min_loss_scale", None) or 0.0
        return bool(self.autocast_scaler or (dynamic and self.engine.fp16_enabled())), minimum

    def audited(self, loss: torch.Tensor, averaged: bool) -> torch.Tensor:
        self._averaged = averaged
        due = not self.autocast_scaler and self._audit.is_due(self.loss_scale(), self._micro_batches())
        return self._audit.watched(loss) if due else loss

    def settle(self, scale: float, supervisor: Supervisor) -> float:
        """Learn what is off in this engine's arithmetic, say so, and return the scale that was really applied."""
        audit, count = self._audit, self._micro_batches()
        if not self.autocast_scaler and audit.is_due(scale, count):
            if hasattr(type(self.engine), "_backward_prologue_per_tensor"):
                self._per_stage = float(
                    self.engine._backward_prologue_per_tensor(torch.ones((), dtype=torch.float64))
                )
            audit.settle(self.ranks, scale, count, self._per_stage)
            if audit.unscaled:
                supervisor.note(
                    "DeepSpeed divides the gradients by a loss scale that it never applied to the loss, so the "
                    "optimizer gets them that much too small and they are not clipped as you asked. The update "
                    "is left alone and the reported norm is the true one. To avoid it, use ZeRO stage 1 or "
                    'above, bf16, or "loss_scale": 1'
                )
            if self._stage_excess(0) != 1:
                supervisor.note(
                    "this DeepSpeed pipeline does not average the gradients over micro-batches exactly once: the "
                    f"first stage gets them times {self._stage_excess(0):g}. The update is left alone and the "
                    "reported norm is corrected. To avoid it, use another DeepSpeed release"
                )
        if self._unreduced is None and self.accumulates_in_fp32:
            self._compare_replicas(supervisor)
        return 1.0 if audit.unscaled else scale

    def _micro_batches(self) -> int:
        return int(self.engine.gradient_accumulation_steps()) if self._averaged else 1

    def _stage_excess(self, stage: int) -> float:
        """How many times too large a pipeline stage's gradients are."""
        if not hasattr(type(self.engine), "train_batch"):
            return 1.0
        return (self._micro_batches() if self._audit.summed else 1) * self._per_stage ** (
            self.stages - 1 - stage
        )

    def uniform_excess(self) -> float | None:
        """That factor if all the stages share it, so that DeepSpeed's own norm can be corrected."""
        first = self._stage_excess(0)
        return first if first == self._stage_excess(self.stages - 1) else None

    # The gradients.

    def held(self) -> Iterator[tuple[Any, torch.Tensor]]:
        """Each parameter, with the part of its gradient that this rank holds (or, if offloaded, its norm)."""
        optimizer = self.optimizer
        if self.accumulates_in_fp32:
            for group, gradients in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients):
                yield from zip(group, gradients)
        elif not self.zero:
            yield from ((p, p.grad) for p in self.engine.module.parameters() if p.grad is not None)
        else:
            offloaded = getattr(optimizer, "cpu_offload", False) or getattr(
                optimizer, "offload_optimizer", False
            )
            for index, group in enumerate(
                getattr(optimizer, "params_in_partition", None) or optimizer.fp16_groups
            ):
                if offloaded:
                    norms = (optimizer.norm_for_param_grads.get(optimizer.get_param_id(p)) for p in group)
                    yield from ((p, torch.as_tensor(n)) for p, n in zip(group, norms) if n is not None)
                else:
                    pieces = optimizer.averaged_gradients.get(index) or []
                    yield from zip(group, (g for g in pieces if not getattr(g, "_zero_padding", False)))

    def shares(self, only_uncounted: bool = False) -> dict[float, list[torch.Tensor]]:
        """`held()`, grouped as `Ranks.measure` wants it."""
        shares: dict[float, list[torch.Tensor]] = {}
        own, tied = (
            self._stage_excess(stage) ** -2
            for stage in (vars(self.engine).get("stage_id", 0), self.stages - 1)
        )
        ties = (
            {id(p) for m in getattr(self.engine.module, "tied_modules", {}).values() for p in m.parameters()}
            if own != tied
            else ()
        )
        for parameter, gradient in self.held():
            if id(parameter) not in self._shares:
                self._shares[id(parameter)] = self._share(parameter)
            share = self._shares[id(parameter)] * (tied if id(parameter) in ties else own)
            if self._unreduced and share and not _is_expert(parameter):
                gradient = self._norm_of_mean(gradient)
            if share == UNCOUNTED or not only_uncounted:
                shares.setdefault(share, []).append(gradient)
        return shares

    def _share(self, parameter: Any) -> float:
        sliced = self._utils.is_model_parallel_parameter(parameter)
        if _is_expert(parameter):
            groups = sys.modules["deepspeed.utils.groups"]
            holders = self.replicas if sliced else self.ranks.size // self.stages
            copies = holders / groups._get_expert_parallel_world_size(parameter.group_name)
            return (
                groups._get_expert_data_parallel_world_size(parameter.group_name) if self.zero else 1
            ) / copies  # type: ignore[no-any-return]
        if getattr(parameter, "ds_pipe_replicated", False) or (self.tensor_rank > 0 and not sliced):
            return UNCOUNTED
        return (dist.get_world_size(self.optimizer.dp_process_group) if self.zero else 1) / self.replicas

    def _compare_replicas(self, supervisor: Supervisor) -> None:
        """BF16_Optimizer has shipped with its all-reduce in the wrong place. Replicas then differ."""
        if self.replicas == 1 or hasattr(type(self.engine), "train_batch"):
            self._unreduced = False
            return
        own = float(sum_of_squares(g for p, g in self.held() if not _is_expert(p)))
        everyone = Ranks([self._data_group], self.ranks.device).gather(own)
        differ, unknown = self.ranks.total([max(everyone) > min(everyone) * (1 + 1e-6), sum(everyone) * 0])
        if unknown == 0:  # not NaN
            self._unreduced = differ > 0
        if self._unreduced:
            supervisor.note(
                "DeepSpeed's BF16_Optimizer is not averaging the gradients across data-parallel ranks. The update "
                "is left alone. The reported norm is that of the true average, which costs an all-reduce of the "
                'gradients each step. To avoid both, use ZeRO stage 2, or "grad_accum_dtype": "bf16" with ZeRO'
            )

    def _norm_of_mean(self, gradient: torch.Tensor) -> torch.Tensor:
        squares = []
        for chunk in gradient.view(-1).split(_CHUNK):
            mean = chunk / self.replicas
            dist.all_reduce(mean, group=self._data_group)
            squares.append(sum_of_squares([mean]))
        return torch.stack(squares).sum().sqrt()


def _is_expert(parameter: Any) -> bool:
    return not getattr(parameter, "allreduce", True) and hasattr(parameter, "group_name")
