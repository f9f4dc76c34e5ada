"""Looking at tensors: finding them in nested batches, and telling what is non-finite in them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, Callable, Iterator

import torch

from ..core.models import is_freed, storage_of
from ..core.norm import local_values
from .inputs import ATOMS, LONGEST, attributes_of, layout_of

_functorch: Any = getattr(torch._C, "_functorch", None)


def tensors_in(nest: Any, depth: int = 1) -> Iterator[torch.Tensor]:
    """In containers at any depth, and in plain objects, such as a dataclass, up to `depth` of those deep."""
    kind: Any = type(nest)
    if kind in ATOMS:
        return
    if isinstance(nest, torch.Tensor):
        yield nest
    elif isinstance(nest, (tuple, list, deque, Mapping)):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from tensors_in(item, depth)
    elif depth and (layout := layout_of(kind)):
        slots = [getattr(nest, slot.__name__, None) for slot in layout.slots]
        for item in [*attributes_of(nest).values(), *slots]:
            if not isinstance(item, (tuple, list, dict)) or len(item) <= LONGEST:
                yield from tensors_in(item, depth - 1)


def map_tensors(nest: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of nested tuples and lists, with each tensor changed."""
    if isinstance(nest, torch.Tensor):
        return change(nest)
    return type(nest)(map_tensors(item, change) for item in nest) if type(nest) in (tuple, list) else nest


def can_be_nonfinite(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_meta


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The elements that this rank holds, as a plain tensor of real numbers."""
    while _functorch and _functorch.is_functorch_wrapped_tensor(tensor):  # as inside `torch.vmap`
        tensor = _functorch.get_unwrapped(tensor)
    values = local_values(tensor)
    if getattr(values, "is_nested", False):
        values = values.values()
    if values.is_complex():
        values = torch.view_as_real(values.conj() if values.is_conj() else values)
    return values


def memory_of(tensor: torch.Tensor) -> Any:
    return storage_of(_dense(tensor))


def address_of(tensor: torch.Tensor) -> int:
    """The same for all the views of one piece of memory."""
    return memory_of(tensor)._cdata  # type: ignore[no-any-return]


def flaw(tensor: torch.Tensor) -> str | None:
    """The worst that a tensor holds, of "nan", "inf" and "-inf"; None if it is finite."""
    if not can_be_nonfinite(tensor):
        return None
    values = _dense(tensor)
    if is_freed(values):
        return None
    if values.element_size() == 1:  # fp8 has no reductions
        values = values.to(torch.bfloat16)
    if math.isfinite(values.sum()):  # the cheapest pass; a sum can overflow, so look closer if it fails
        return None
    # Only torch 2 has the reductions of every 16-bit type on the CPU. A copy would double the memory.
    if not values.is_cuda and not hasattr(torch, "func"):
        values = values.float()
    top = float(values.max())
    if not top < math.inf:
        return str(top)
    return "-inf" if float(values.min()) == -math.inf else None


def is_additive_mask(tensor: torch.Tensor) -> bool:
    """Whether a tensor that holds -inf holds zeros too, and nothing else."""
    values = _dense(tensor)
    zero = values == 0
    return bool(zero.any() and (zero | (values == -math.inf)).all())
