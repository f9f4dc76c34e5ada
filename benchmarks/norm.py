"""`grad_norm` beside DeepSpeed's way, torch's own, and a plain read of the same bytes."""

from __future__ import annotations

from functools import partial
from typing import Callable, Iterator

import torch

from benchmarks.model import gpt
from benchmarks.timing import DEVICE, race, seconds
from megatron_logfix import grad_norm

RIVALS: dict[str, Callable[[list[torch.Tensor]], object]] = {
    "ours": grad_norm,
    # ZeRO widens to float64. Its fp16 and bf16 wrappers widen to float32, which is free for float32 input.
    "upcast": lambda tensors: torch.stack([t.double().norm() for t in tensors]).norm(),
    "torch": torch.nn.utils.get_total_norm,
    "read": lambda tensors: [t.sum() for t in tensors],
}


def rows(quick: bool) -> Iterator[str]:
    layouts = {
        "2,000 small tensors": [torch.Size([768])] * 2000,
        "a 100M GPT's shapes": [parameter.shape for parameter in gpt("100M")[0].parameters()],
        "one flat buffer, 100M": [torch.Size([100_000_003])],
    }
    for layout, shapes in layouts.items():
        wide = [torch.randn(shape, device=DEVICE) * 0.01 for shape in shapes]
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            tensors = [tensor.to(dtype) for tensor in wide]
            timed = {name: partial(seconds, partial(rival, tensors)) for name, rival in RIVALS.items()}
            times = race(dict(timed), 2 if quick else 9)
            error = abs(float(grad_norm(tensors) / RIVALS["upcast"](tensors)) - 1)  # type: ignore[operator]
            yield (
                f"{layout:22} {str(dtype)[6:]:9} {times['ours'] * 1e3:7.2f} ms: "
                f"{times['upcast'] / times['ours']:5.1f}x upcast's speed, "
                f"{times['torch'] / times['ours']:4.2f}x get_total_norm's, "
                f"{times['ours'] / times['read']:4.2f}x a read's time; error {error:.0e}"
            )
