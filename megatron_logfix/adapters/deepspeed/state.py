"""Where a DeepSpeed engine keeps its master weights and moments, for the check before a save."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from ...core.models import without_padding


def inner_optimizers(wrapper: Any) -> list[Any]:
    """The torch optimizers under DeepSpeed's wrapper. Partial offload adds a second one."""
    inner = [getattr(wrapper, "optimizer", wrapper), getattr(wrapper, "backup_optimizer", None)]
    return [optimizer for optimizer in inner if optimizer is not None]


def optimizers_of(wrapper: Any) -> list[Any]:
    """As `Loop.optimizers`."""
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return [SimpleNamespace(param_groups=[], state=_stage3_state(wrapper))]
    return inner_optimizers(wrapper)


def _stage3_state(wrapper: Any) -> dict[Any, dict[str, torch.Tensor]]:
    """Each parameter's part of ZeRO 3's flat tensors, less its padding.

    The padding is uninitialised memory, and weight decay carries a NaN in it on to the moments.
    """
    state = {}
    for master, parameters in zip(wrapper.fp32_partitioned_groups_flat, wrapper.fp16_groups):
        if master is None or not master.numel():  # it is on NVMe
            continue
        flat = {"master weight": master.detach()}
        for optimizer in inner_optimizers(wrapper):
            for kind, value in optimizer.state.get(master, {}).items():
                if torch.is_tensor(value) and value.shape == master.shape:
                    flat[kind] = value
        start = 0
        for parameter in parameters:
            end = start + parameter.partition_numel()
            state[parameter] = {
                kind: without_padding(parameter, whole[start:end]) for kind, whole in flat.items()
            }
            start = end
    return state
