"""The forward and backward passes of one step, over its micro-batches."""

from __future__ import annotations

from typing import Any, Callable, Iterator

from torch import Tensor


def forward_backward_no_pipelining(
    *,
    forward_step_func: Callable[..., Any],
    data_iterator: Iterator[Any],
    model: list[Any],
    num_microbatches: int,
    seq_length: int,
    micro_batch_size: int,
    decoder_seq_length: int | None = None,
    forward_only: bool = False,
) -> list[dict[str, Tensor]]:
    """Accumulate the gradients, and return what each micro-batch has to report."""
    (module,) = model
    scale = module.config.grad_scale_func
    reports = []
    for _ in range(num_microbatches):
        output, loss_func = forward_step_func(data_iterator, module)
        loss, report = loss_func(output)
        reports.append(report)
        if not forward_only:
            share = loss / num_microbatches
            (scale(share) if scale else share).backward()
    return reports


def get_forward_backward_func() -> Callable[..., list[dict[str, Tensor]]]:
    return forward_backward_no_pipelining
