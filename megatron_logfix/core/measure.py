"""The whole model's grad norm and mean loss, the same on every rank."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import torch

from .adapter import Gradients, KnownNorm, Scale
from .norm import out_of_range, sum_of_squares
from .ranks import Ranks
from .step import LARGEST_NORM, unusable

UNCOUNTED = 0.0  # the share of a gradient that another rank counts; it is still checked


def measure(
    ranks: Ranks, gradients: Gradients, losses: Sequence[Any], scale: Scale, known: KnownNorm | None
) -> tuple[float, float | None, float]:
    """The unscaled norm, the loss and the loss scale.

    A healthy step takes one all-reduce and one host read at most. The host needs them before the update.
    """
    if known is None:
        return _reduce(ranks, gradients.shares(), losses, scale)
    if known.unseen is None:
        theirs, loss, loss_scale = float(known.value) / scale.value**scale.exponent, None, scale.value
    else:
        theirs, loss, loss_scale = _reduce(ranks, {UNCOUNTED: known.unseen}, losses, scale, known.value)
    if not unusable(theirs):
        return theirs, loss, loss_scale
    # An inf may be the framework's float32 overflowing, and some report one sentinel for NaN and inf alike.
    ours, loss, loss_scale = _reduce(ranks, gradients.shares(), losses, scale)
    clipping_spoilt_ours = known.clipped and not (theirs == math.inf and ours >= LARGEST_NORM)
    return theirs if clipping_spoilt_ours else ours, loss, loss_scale


def _reduce(
    ranks: Ranks,
    shares: Mapping[float, Sequence[torch.Tensor]],
    losses: Sequence[Any],
    scale: Scale,
    known_norm: Any = 0.0,
) -> tuple[float, float | None, float]:
    def squares(checked: bool) -> list[Any]:
        counted: Any = 0.0
        uncounted: Any = 0.0
        for share, tensors in shares.items():
            if tensors and share == UNCOUNTED:
                uncounted = sum_of_squares(tensors, checked)
            elif tensors:
                counted = sum_of_squares(tensors, checked).to(ranks.device) * share + counted
        return [counted, uncounted]

    loss = torch.stack(list(losses)).sum(dtype=torch.float64) if len(losses) > 1 else next(iter(losses), 0)
    totals = ranks.total([*squares(checked=False), known_norm, scale.value, loss, len(losses)])
    counted, uncounted, known_norm, value, loss, count = totals
    known_norm, value = known_norm / ranks.size, value / ranks.size
    if not known_norm and out_of_range(counted + uncounted):
        counted, uncounted = ranks.total(squares(checked=True))
    factor = value**scale.exponent
    square = counted + known_norm * known_norm
    if unusable(math.sqrt(uncounted) / factor):
        square += uncounted
    return math.sqrt(square) / factor, loss / count if count else None, value
