"""Looking into a model: through its wrappers, by the names that its author gave, and at its tensors."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

import torch
import torch.distributed as dist

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def is_engine(model: Any) -> bool:
    """Whether this is a DeepSpeed engine, without importing DeepSpeed."""
    return hasattr(type(model), "_take_model_step")


def has_fsdp1(model: torch.nn.Module) -> bool:
    return any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The user's model inside DDP, Float16Module, torch.compile and their like."""
    while list(model._modules.keys()) in (["module"], ["_orig_mod"]) and not model._parameters:
        model = next(model.children())
    return model


def named_modules(models: Iterable[torch.nn.Module]) -> Iterator[tuple[str, torch.nn.Module]]:
    """Modules by the names that their author gave them, without those of compile and checkpoint wrappers."""
    for model in models:
        for name, module in model.named_modules():
            yield ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES), module


def named_parameters(models: Iterable[torch.nn.Module]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for prefix, module in named_modules(models):
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                yield f"{prefix}.{name}" if prefix else name, parameter


def parameters_of(optimizers: Iterable[Any]) -> list[Any]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def version_of(tensor: torch.Tensor) -> int | None:
    """A count of the writes to a tensor. One made in inference mode has none."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def storage_of(dense: Any) -> Any:
    return dense.untyped_storage() if hasattr(dense, "untyped_storage") else dense.storage()


def is_freed(dense: torch.Tensor) -> bool:
    """Sharding and offloading take the memory from under a tensor, and reading it would then crash."""
    return type(dense) in (torch.Tensor, torch.nn.Parameter) and not storage_of(dense).size()


def without_padding(parameter: Any, shard: torch.Tensor) -> torch.Tensor:
    """`shard` is this rank's part of a ZeRO 3 parameter or of its state. Padding is uninitialised memory."""
    start = dist.get_rank(parameter.ds_process_group) * shard.numel()
    return shard[: max(0, parameter.ds_numel - start)]


def in_place_of(given: Any, number: float | None) -> Any:
    """`number` as a tensor if `given` is one, because the framework's code may count on that."""
    if number is None or not isinstance(given, torch.Tensor):
        return number
    return given.new_full(given.shape, number, dtype=torch.float64)
