"""The ranks that train one model together: how they agree on a step, and which of them speaks."""

from __future__ import annotations

import math
import pickle
from typing import Any, Iterable, Mapping, Sequence

import torch
import torch.distributed as dist

_MOST_SOURCES = 8


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    """`groups` are process groups whose product is the ranks in question. None is the whole world."""

    def __init__(self, groups: Iterable[Any], device: torch.device, last_speaks: bool = False) -> None:
        self.device = device
        self.rank = dist.get_rank() if distributed() else 0
        # The world stays None, because a loop may destroy its default group and make it again.
        self.groups = [group for group in groups if dist.get_world_size(group) > 1] if distributed() else []
        self.size = math.prod(dist.get_world_size(group) for group in self.groups)
        if self.groups and self.size >= dist.get_world_size():
            self.groups, self.size = [None], dist.get_world_size()
        self.speaks = all(
            dist.get_rank(group) == (dist.get_world_size(group) - 1 if last_speaks else 0)
            for group in self.groups
        )

    def say(self, text: str) -> None:
        if self.speaks:
            print(f"[logfix] {text}", flush=True)

    def total(self, values: Sequence[Any]) -> list[float]:
        """Each number or one-element tensor summed over the ranks: one all-reduce and one host read."""
        if not self.groups:
            return to_floats(values)
        # Filling on the device, unlike copying a number to it, does not wait for the work in its queue.
        vector = torch.stack(
            [
                value.to(self.device, torch.float64).reshape(())
                if torch.is_tensor(value)
                else torch.full((), value, dtype=torch.float64, device=self.device)
                for value in values
            ]
        )
        return self._reduced(vector, dist.ReduceOp.SUM).tolist()

    def wait_for_all(self) -> None:
        """Return only once every rank has come here."""
        self.total([0])

    def first(self, item: Any, order: Sequence[float] = ()) -> Any:
        """Of the ranks whose `item` is not None, that of the least `order`, then of the lowest rank.

        Every rank gets it, or None if no rank has one. `order` has the same length on all ranks. Unlike a
        gather, the traffic does not grow with the number of ranks. Keep it to first steps and bad ones.
        """
        if not self.groups:
            return item
        leading = item is not None
        for own in (*order, self.rank):
            value = torch.tensor([own if leading else math.inf], dtype=torch.float64)
            least = self._reduced(value, dist.ReduceOp.MIN).item()
            leading = leading and own == least
        if least == math.inf:
            return None
        data = pickle.dumps(item) if leading else b""
        size = int(self.total([len(data)])[0])
        sent = torch.tensor(list(data.ljust(size, b"\0")), dtype=torch.uint8)
        return pickle.loads(bytes(self._reduced(sent, dist.ReduceOp.SUM).tolist()))

    def union(self, items: Mapping[Any, Any]) -> dict[Any, Any]:
        """The ranks' `items` put together, taken from the first few ranks that have anything to add."""
        merged: dict[Any, Any] = {}
        for _ in range(_MOST_SOURCES):
            found = self.first({key: item for key, item in items.items() if key not in merged} or None)
            if found is None:
                break
            merged.update(found)
        return merged

    def which(self, flag: bool) -> list[int]:
        """The ranks on which `flag` is true. It costs one byte for each rank."""
        if not self.groups:
            return [self.rank] if flag else []
        flags = torch.zeros(dist.get_world_size(), dtype=torch.uint8)
        flags[self.rank] = flag
        return self._reduced(flags, dist.ReduceOp.SUM).nonzero().flatten().tolist()

    def _reduced(self, tensor: torch.Tensor, operation: Any) -> torch.Tensor:
        tensor = tensor.to(self.device)
        for group in self.groups:
            dist.all_reduce(tensor, operation, group=group)
        return tensor


def to_floats(values: Sequence[Any]) -> list[float]:
    """Numbers and one-element tensors as floats, with one host read."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if len({(tensor.device, tensor.shape, tensor.is_floating_point()) for tensor in tensors}) > 1:
        device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), None)
        tensors = [tensor.reshape(()).to(device, torch.float64) for tensor in tensors]
    if len(tensors) > 1:
        read = iter(torch.stack(tensors).flatten().tolist())
    else:
        read = (tensor.item() for tensor in tensors)
    return [float(next(read) if isinstance(value, torch.Tensor) else value) for value in values]
