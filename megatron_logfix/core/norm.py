"""The L2 norm of many gradients: accurate at any size or magnitude, in one pass, with no full-size copy."""

from __future__ import annotations

import math
from typing import Any, Iterable, Iterator

import torch
from torch._utils import _flatten_dense_tensors

_ROW = 2048  # elements summed in float32; the rows are then combined in float64
_BF16_ROW = 512  # shorter, because each row's norm is rounded to bfloat16 and more rows average that out
_SMALL = 2**13  # a tensor below this is cheaper to copy into a chunk than to measure by itself
_CHUNK = 2**17  # elements copied at a time, so that the copy stays in cache
_DEVICE_CHUNK = 2**24  # the same on an accelerator, where each chunk costs a launch or two
_HEAVY = 1e-4  # a row with more than this share of the total may not be rounded to bfloat16

_norm: Any = getattr(getattr(torch, "linalg", None), "vector_norm", torch.norm)
_FUSED = hasattr(torch, "_foreach_norm") and "dtype" in str(
    torch._C._jit_get_schemas_for_operator("aten::_foreach_norm")
)


def grad_norm(gradients: Iterable[torch.Tensor | None] | torch.Tensor, loss_scale: Any = 1.0) -> torch.Tensor:
    """The L2 norm of `gradients` over `loss_scale`, as a 0-dim float64 tensor on their device.

    It is nan if any element is NaN, and otherwise inf if any is infinite. None entries are passed over.
    """
    if not torch.is_tensor(loss_scale) and not 0 < loss_scale < math.inf:
        raise ValueError(f"loss_scale must be positive and finite, not {loss_scale!r}")
    tensors = [gradients] if isinstance(gradients, torch.Tensor) else [g for g in gradients if g is not None]
    for kind in set(map(type, tensors)):
        if not issubclass(kind, torch.Tensor) or issubclass(kind, torch.nn.Parameter):
            raise TypeError(f"grad_norm takes gradients, such as p.grad, but was given a {kind.__name__}")
        if hasattr(kind, "to_local"):
            raise TypeError("grad_norm does not combine the shards of a DTensor across ranks; Guard does")
    norm = sum_of_squares(tensors).sqrt().to(tensors[0].device if tensors else "cpu")
    return norm / (loss_scale.to(norm).reshape(()) if torch.is_tensor(loss_scale) else loss_scale)


def sum_of_squares(tensors: Iterable[torch.Tensor], checked: bool = True) -> torch.Tensor:
    """Over this rank's elements, as a 0-dim float64 tensor on the first tensor's device.

    Unchecked, it saves a host read, and the caller must ask again if the result is `out_of_range`.
    """
    kinds: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.requires_grad:
            tensor = local_values(tensor)
        if tensor.numel():  # on torch 2.4 and 2.5, CUDA's kernel loses the norms that follow an empty tensor
            kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    totals = [_of_one_kind(group, checked) for group in kinds.values()] or [
        torch.zeros((), dtype=torch.float64, device="cpu")
    ]
    return sum((total.to(totals[0].device) for total in totals[1:]), totals[0])


def out_of_range(square: float) -> bool:
    """Whether squaring in float32 may have overflowed, or flushed everything to zero."""
    return square == math.inf or square < 1e-24


def local_values(tensor: Any) -> torch.Tensor:
    """The elements that this rank holds, as a plain dense tensor."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        return tensor.to_local()
    if tensor.layout is torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def _of_one_kind(tensors: list[torch.Tensor], checked: bool) -> torch.Tensor:
    if tensors[0].is_complex():
        tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
    if tensors[0].is_cuda and _FUSED:
        return _fused(tensors)
    if tensors[0].device.type != "cpu":
        return _in_few_launches(tensors, checked)
    total = _by_rows(tensors)
    if checked and out_of_range(total.item()):
        total = _squares(_chunks(tensors), torch.float64)
    return total


def _fused(tensors: list[torch.Tensor]) -> torch.Tensor:
    """CUDA's multi-tensor kernel accumulates in float64 as it reads: a few launches and no host read."""
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64)).square().sum()


def _in_few_launches(tensors: list[torch.Tensor], checked: bool) -> torch.Tensor:
    """An accelerator sums in a tree, so float32 is accurate there, but only float64 is always in range."""
    wide = torch.float64 if checked or tensors[0].dtype == torch.float64 else torch.float32
    norms = [_norm(chunk, dtype=wide) for chunk in _chunks(tensors, _DEVICE_CHUNK)]
    return torch.stack(norms).double().pow(2).sum()


def _by_rows(tensors: list[torch.Tensor]) -> torch.Tensor:
    """On the CPU, where torch's own float32 sum drifts over many elements."""
    dtype = tensors[0].dtype
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    # torch widens float16 faster than it takes its norm, and small bfloat16 inputs have only heavy rows.
    in_place = dtype == wide or (
        dtype == torch.bfloat16 and sum(map(torch.Tensor.numel, tensors)) > _BF16_ROW / _HEAVY
    )
    row = _ROW if dtype == wide else _BF16_ROW
    blocks, rest = [], []
    for tensor in tensors:
        size = tensor.numel()
        if size < _SMALL or not in_place or not (tensor := _in_memory_order(tensor)).is_contiguous():
            rest.append(tensor)
        elif size % row:
            head, tail = tensor.view(-1).split(size - size % row)
            blocks.append(head.view(-1, row))
            rest.append(tail)
        else:
            blocks.append(tensor.view(-1, row))
    total = _squares(_chunks(rest), wide)
    if not blocks:
        return total
    rows = torch.cat([_norm(block, 2, 1) for block in blocks]).double()
    rough = total + rows.dot(rows)
    if dtype == wide or not rows.max() > (limit := (rough * _HEAVY).sqrt()):
        return rough
    # Each row's norm was rounded to bfloat16. Over many light rows that averages out; redo the heavy ones.
    heavy = rows > limit
    rows.masked_fill_(heavy, 0)
    picked = (block[mask] for block, mask in zip(blocks, heavy.split([len(block) for block in blocks])))
    return total + rows.dot(rows) + _squares(_chunks(picked), wide)


def _squares(chunks: Iterable[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    norms = []
    for chunk in chunks:
        chunk = chunk.to(dtype)
        whole = len(chunk) - len(chunk) % _ROW
        if whole:
            norms.append(_norm(chunk[:whole].view(-1, _ROW), 2, 1))
        if whole < len(chunk):
            norms.append(_norm(chunk[whole:], 2, 0, True))
    if not norms:
        return torch.zeros((), dtype=torch.float64, device="cpu")
    rows = torch.cat(norms).double()
    return rows.dot(rows)


def _chunks(tensors: Iterable[torch.Tensor], chunk: int = _CHUNK) -> Iterator[torch.Tensor]:
    """Every element once, in flat pieces of about `chunk`: small tensors joined, large ones split."""
    batch: list[torch.Tensor] = []
    filled = 0
    for tensor in tensors:
        size = tensor.numel()
        if size > chunk:
            tensor = _in_memory_order(tensor)
            if tensor.is_contiguous():
                yield from tensor.view(-1).split(chunk)
            else:
                yield from _chunks(tensor.chunk(2) if len(tensor) > 1 else [tensor[0]], chunk)
            continue
        batch.append(tensor)
        filled += size
        if filled >= chunk:
            yield _flatten_dense_tensors(batch)
            batch, filled = [], 0
    if filled:
        yield _flatten_dense_tensors(batch)


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A transposed or channels-last tensor, seen as a contiguous one."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
