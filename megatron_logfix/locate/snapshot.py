"""Remembers the state of models and other objects before a replay, and puts back what the replay changed."""

from __future__ import annotations

import operator
from collections import OrderedDict, deque
from typing import Any, Iterable

import torch

from ..core.models import is_freed
from .dispatch import named_arguments, unwatched
from .inputs import ATOMS, DEEPEST, LONGEST, attributes_of, layout_of
from .tensors import address_of, tensors_in

_CONTAINERS = (OrderedDict, dict, list, deque, set)
# Their objects keep books of their own, or belong to other threads. Half of that must not be undone.
_LEFT_ALONE = ("deepspeed.", "torch.", "megatron.core.distributed.", "queue.", "multiprocessing.", "logging.")


class Snapshot:
    """Covers `roots`, the containers and modules under them, and the objects there that hold tensors.

    A tensor is copied, to the host, only when something is about to write to it.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.changed: set[int] = set()  # after `restore`, the storages that were written to or replaced
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with the memory that it has now
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []
        self._copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        self._holds_tensors: dict[int, bool] = {}
        self._buffers: list[torch.Tensor] = []
        for root in roots:
            self._visit(
                root if isinstance(root, (torch.nn.Module, tuple, *_CONTAINERS)) else attributes_of(root), 0
            )
        self._addresses = {address_of(memory) for _, memory in self._tensors}
        for buffer in self._buffers:  # batch norm and fused kernels write to these without saying so
            self._copy(buffer)

    def before(self, function: Any, args: Any, kwargs: Any) -> None:
        """Call with each operator that is about to run."""
        if function._schema.is_mutable:
            with unwatched():
                for argument, value in named_arguments(function, args, kwargs):
                    if argument.alias_info is not None and argument.alias_info.is_write:
                        for tensor in tensors_in(value):
                            self._copy(tensor)

    def restore(self) -> None:
        for container, before in self._containers:
            now = _contents(container)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                gone = {id(item): item for item in before}
                for item in now:
                    gone.pop(id(item), None)
                self.changed.update(address_of(t) for t in tensors_in(list(gone.values())) if _is_plain(t))
                _refill(container, before)
        for tensor, memory in self._tensors:
            if tensor.data_ptr() != memory.data_ptr():  # `tensor.data = ...`, as momentum encoders do
                self.changed.add(address_of(memory))
                tensor.data = memory
        for memory, values in reversed(self._copies.values()):
            if not is_freed(memory) and not torch.equal(memory.cpu(), values):
                self.changed.add(address_of(memory))
                memory.copy_(values)
        for generator, state in self._generators:
            generator.set_state(state)

    def _copy(self, tensor: torch.Tensor) -> None:
        if _is_plain(tensor) and address_of(tensor) in self._addresses and not is_freed(tensor):
            key = tensor.data_ptr(), tensor.shape, tensor.stride()
            if key not in self._copies:
                self._copies[key] = tensor.data, tensor.data.to("cpu", copy=True)

    def _visit(self, item: Any, depth: int) -> bool:
        """Returns whether `item` holds a tensor. `depth` counts the objects since the last module."""
        if type(item) in ATOMS:
            return False
        if id(item) not in self._holds_tensors:
            self._holds_tensors[id(item)] = False  # for now, in case it holds itself
            self._holds_tensors[id(item)] = self._take(item, depth)
        return self._holds_tensors[id(item)]

    def _take(self, item: Any, depth: int) -> bool:
        kind: Any = type(item)
        if issubclass(kind, torch.Tensor):
            tensor = getattr(item, "_local_tensor", item)
            if _is_plain(tensor) and not hasattr(tensor, "ds_id"):  # ZeRO 3 swaps its parameters' memory
                self._tensors.append((tensor, tensor.data))
            return True
        if kind is torch.Generator:
            self._generators.append((item, item.get_state()))
            return True
        if issubclass(kind, torch.nn.Module):
            self._buffers += torch.nn.Module.buffers(item, recurse=False)  # NVIDIA's DDP hides the method
            if issubclass(kind, torch.jit.ScriptModule):
                return any([self._visit(part, 0) for part in [*item.parameters(), *item.buffers()]])
            return self._visit(vars(item), 0)
        if issubclass(kind, (tuple, *_CONTAINERS)):
            if depth and len(item) > LONGEST:
                return False
            contents = _contents(item)
            if not issubclass(kind, tuple):
                self._containers.append((item, contents))
            return any([self._visit(part, depth) for part in contents[: 4 * LONGEST]])
        if depth >= DEEPEST or not layout_of(kind) or f"{kind.__module__}.".startswith(_LEFT_ALONE):
            return False
        count = len(self._containers)
        holds_tensors = self._visit(attributes_of(item) or None, depth + 1)
        if not holds_tensors:  # such as a logger, which is none of our business
            del self._containers[count:]
        return holds_tensors


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not getattr(tensor, "is_nested", False)
    return is_dense and not tensor.is_meta and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _contents(container: Any) -> list[Any]:
    """The items, or a dict's keys and values in turn. None of a subclass's own code runs."""
    base: Any = next(base for base in (*_CONTAINERS, tuple) if isinstance(container, base))
    if issubclass(base, dict):
        return [part for pair in list(base.items(container)) for part in pair]
    return list(base.__iter__(container))


def _refill(container: Any, contents: list[Any]) -> None:
    base: Any = next(base for base in _CONTAINERS if isinstance(container, base))
    if issubclass(base, dict):
        before = dict(zip(contents[::2], contents[1::2]))
        for key in base.keys(container) - before.keys():
            base.__delitem__(container, key)
        for key, value in before.items():
            base.__setitem__(container, key, value)
    else:
        base.clear(container)
        (base.update if base is set else base.extend)(container, contents)
