"""Follows the micro-batches of one step through a loop's forward function, for their losses."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from torch import Tensor

from ...core.step import Evidence
from ..scale_audit import ScaleAudit

# With any of these above 1, a forward pass talks to other ranks.
_MODEL_PARALLEL_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "moe_expert_parallel_size",
    "ds_sequence_parallel_size",
    "model_parallel_size",
    "pipe_parallel_size",
)


def splits_model(args: Any) -> bool:
    return any((getattr(args, name, 1) or 1) > 1 for name in _MODEL_PARALLEL_SIZES)


def samples_of(mpu: Any, consumed: int, size: int, micro_batch: int) -> tuple[int, int]:
    """The first and last sample of one of this rank's micro-batches. The replicas take them in turn."""
    replicas = getattr(mpu, "get_data_parallel_world_size", lambda: 1)()
    replica = getattr(mpu, "get_data_parallel_rank", lambda: 0)()
    first = consumed + (micro_batch * replicas + replica) * size
    return first, first + size - 1


class StandIn:
    """Sends a function's calls to `wrapper(function, ...)`, and is that function in all else.

    Some schedules go by the signature of `forward_step`, or take the mask from the loss function's `args`.
    """

    def __init__(self, function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self.__wrapped__, self._wrapper = function, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    __class__ = property(lambda self: type(self.__wrapped__))  # type: ignore[assignment]


def forward(
    evidence: Evidence,
    audit: ScaleAudit | None,
    forward_step: Callable[..., Any],
    /,
    data_iterator: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """One call of the loop's `forward_step`."""
    if evidence.tape:
        data_iterator = evidence.tape.feed(data_iterator, (forward_step, args, kwargs))
    output, second, *rest = result = forward_step(data_iterator, *args, **kwargs)
    if callable(second):
        return (output, StandIn(second, partial(_loss, evidence, audit)), *rest)
    if second is not None and isinstance(output, Tensor):  # GPT-NeoX returns the loss itself, and metrics
        evidence.saw(output)
    return result


def _loss(
    evidence: Evidence, audit: ScaleAudit | None, loss_func: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    result = loss_func(*args, **kwargs)
    if not isinstance(result, (tuple, list)) or not isinstance(result[0], Tensor):
        return result
    evidence.saw(result[0])
    # With a token count beside it, the loss is normalised in ways that the audit cannot judge.
    return (audit.watched(result[0]), result[1]) if audit and len(result) == 2 else result
