"""Finds weights and optimizer state that training has made NaN or +inf. -inf alone may be a learned mask."""

from __future__ import annotations

import math
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import torch

from .adapter import Loop
from .models import is_freed, named_parameters, parameters_of, without_padding
from .norm import local_values
from .ranks import to_floats

_LAZY: Any = getattr(torch.nn, "UninitializedParameter", ())


class Damage(NamedTuple):
    name: str
    value: float
    rank: int
    elements: int

    def __str__(self) -> str:
        return f"{self.name} is {self.value} on rank {self.rank}"


class Inspector:
    """Its findings are the same on every rank, so call it on all of them."""

    def __init__(self, loop: Loop, models: Sequence[torch.nn.Module]) -> None:
        """Make it before the first update: what is non-finite by then, such as padding, is not damage."""
        self._loop, self._models = loop, models
        self._at_start = dict(self._scan([*self._weights(), *self._state()]))

    def at_start(self) -> Damage | None:
        return self._first(self._at_start.values())

    def any_bad_weight(self) -> Damage | None:
        """Frozen ones are left out, because packed weights may look like NaN."""
        trained = [(key, name, weight) for key, name, weight in self._weights() if weight.requires_grad]
        return self._first(found for _, found in self._scan(trained))

    def new_damage(self, in_optimizer_too: bool) -> Damage | None:
        tensors = [*self._weights(), *(self._state() if in_optimizer_too else ())]
        known = {key: found.elements for key, found in self._at_start.items()}
        return self._first(found for key, found in self._scan(tensors) if found.elements > known.get(key, 0))

    def _first(self, findings: Iterable[Damage]) -> Damage | None:
        return self._loop.ranks.first(next(iter(findings), None))  # type: ignore[no-any-return]

    def _scan(self, tensors: list[tuple[Any, str, Any]]) -> Iterator[tuple[Any, Damage]]:
        tops = to_floats([_largest(tensor) for _, _, tensor in tensors])
        for (key, name, tensor), top in zip(tensors, tops):
            if not top < math.inf:
                count = sum(int((~(part.float() < math.inf)).sum()) for part in _parts(tensor))
                yield key, Damage(name, top, self._loop.ranks.rank, count)

    def _weights(self) -> Iterator[tuple[Any, str, Any]]:
        for name, parameter in named_parameters(self._models):
            # Megatron-FSDP may be gathering into such a one, over whatever its memory held.
            is_scratch = hasattr(parameter, "get_main_grad")
            if not is_scratch and not isinstance(parameter, _LAZY):
                yield name, f"the weight {name}", parameter

    def _state(self) -> Iterator[tuple[Any, str, Any]]:
        names = {id(parameter): name for name, parameter in named_parameters(self._models)}
        masters = []
        for optimizer in self._loop.optimizers():
            masters += parameters_of([optimizer])
            for owner, state in getattr(optimizer, "state", {}).items():
                whose = f" of {names[id(owner)]}" if id(owner) in names else ""
                for kind, value in state.items() if isinstance(state, dict) else ():
                    if isinstance(value, torch.Tensor):
                        yield (id(owner), kind), f"the optimizer's {kind}{whose}", value
        for master in masters:
            if id(master) not in names and isinstance(master, torch.Tensor):
                yield id(master), "a master weight of the optimizer", master


def _largest(tensor: Any) -> Any:
    """One pass with no copy, in which a NaN or +inf cannot hide and nothing can overflow."""
    try:
        values = _held_here(tensor)
        if not values.is_floating_point() or values.device.type == "meta" or is_freed(values):
            return 0.0
        return (values.float() if values.element_size() == 1 else values).max()
    except Exception:  # it is empty, or of a quantised kind that has no maximum
        return 0.0


def _parts(tensor: Any) -> Sequence[torch.Tensor]:
    return _held_here(tensor).reshape(-1).split(2**24)


def _held_here(tensor: Any) -> torch.Tensor:
    shard = getattr(tensor, "ds_tensor", None)
    if shard is None:
        return local_values(tensor)
    if shard.ndim == 0:  # a placeholder for a shard that is on NVMe
        return shard.new_empty(0)  # type: ignore[no-any-return]
    return without_padding(tensor, shard.detach())
