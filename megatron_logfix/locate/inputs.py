"""Remembers what a batch held, without touching it, and builds a private twin of it for a replay.

Tensors are held by reference. Of the containers and objects around them only a description is kept, so
nothing that the user does to those later reaches a replay, and nothing that a replay does reaches them.
"""

from __future__ import annotations

import enum
import functools
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.models import version_of
from .masks import MaskOutline, is_large_mask

ATOMS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_BASES = (OrderedDict, defaultdict, dict, list, tuple, deque, set, types.SimpleNamespace, object)
_RANDOM_GENERATORS = ("Generator", "Random", "RandomState")
# An object may lead to a whole tokenizer or data set. Past these limits, it is held as it is.
DEEPEST, LONGEST = 3, 1024
MOST_BATCHES = 4096  # bounds the random states too, which the cap in bytes does not count


class CannotKeep(Exception):
    """Its text says why the step cannot be replayed."""


class Described:
    """An object, or a container that is not a plain dict, list or tuple, as it was when it was kept."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.items: Any = None
        self.attributes: dict[str, Any] = {}
        self.slots: dict[Any, Any] = {}


class Inputs:
    """Keeps the batches of one step, up to `max_bytes` of tensors."""

    def __init__(self, max_bytes: int) -> None:
        self.shared: list[Any] = []  # what could not be described, so that a replay gets the original
        self.computed: list[torch.Tensor] = []  # the tensors that had a graph behind them
        self._max_bytes, self._bytes, self._batches = max_bytes, 0, 0
        self._versions: dict[int, tuple[torch.Tensor, int | None]] = {}
        self._outlines: list[MaskOutline] = []

    def keep(self, batch: Any) -> Any:
        """The caller gives the step up if this raises."""
        self._batches += 1
        if self._batches > MOST_BATCHES:
            raise CannotKeep(f"it has more than {MOST_BATCHES} micro-batches")
        kept = self._keep(batch, 0, {})
        if self._bytes > self._max_bytes:
            raise CannotKeep(f"its batches exceed max_replay_bytes ({self._max_bytes})")
        return kept

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._versions.values()]

    def were_overwritten(self) -> bool:
        return any(version_of(tensor) != version for tensor, version in self._versions.values())

    def masks_can_be_rebuilt(self) -> bool:
        return all(outline.is_causal() for outline in self._outlines)

    def _keep(self, item: Any, depth: int, seen: dict[int, Described]) -> Any:
        """`depth` counts the objects that lead here, and `seen` has those described so far."""
        kind: Any = type(item)
        if issubclass(kind, Tensor):
            return self._keep_tensor(item)
        if kind in ATOMS:
            return item
        if kind is not dict and kind is not list and kind is not tuple:
            return self._describe(item, depth, seen)
        if depth and len(item) > LONGEST:
            return item
        if kind is dict:
            return {key: self._keep(value, depth, seen) for key, value in item.items()}
        if len(item) > 16 and ATOMS.issuperset(map(type, item)):
            return item[:]
        return kind([self._keep(value, depth, seen) for value in item])

    def _keep_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.requires_grad:  # without the graph behind it
            tensor, is_leaf = tensor.detach().requires_grad_(), tensor.is_leaf
            if not is_leaf:
                self.computed.append(tensor)
        if id(tensor) not in self._versions:
            size = tensor.numel() * tensor.element_size()
            if 2 * (self._bytes + size) > self._max_bytes and is_large_mask(tensor):
                self._outlines.append(MaskOutline(tensor))
                self._bytes += self._outlines[-1].lines.numel()
                return self._outlines[-1]
            self._bytes += size
            self._versions[id(tensor)] = tensor, version_of(tensor)
        return tensor

    def _describe(self, item: Any, depth: int, seen: dict[int, Described]) -> Any:
        kind: Any = type(item)
        if id(item) in seen:
            return seen[id(item)]
        if kind is types.MappingProxyType:
            return self._keep(dict(item), depth, seen)
        layout = layout_of(kind)
        if layout is None or depth >= DEEPEST:
            if not depth and (hasattr(kind, "__next__") or kind.__name__ in _RANDOM_GENERATORS):
                raise CannotKeep(f"its inputs hold a {kind.__name__}, which a replay would move on")
            self.shared.append(item)
            return item
        described = seen[id(item)] = Described(kind)
        if issubclass(kind, dict):
            described.items = self._keep(dict(layout.base.items(item)), depth, seen)
        elif hasattr(layout.base, "__iter__"):
            described.items = self._keep(list(layout.base.__iter__(item)), depth, seen)
        described.attributes = self._keep(dict(attributes_of(item)), depth + 1, seen)
        for slot in layout.slots:
            try:
                described.slots[slot] = self._keep(slot.__get__(item), depth + 1, seen)
            except AttributeError:  # it was never set
                continue
        return described


def twin(kept: Any, built: dict[int, Any] | None = None) -> Any:
    """What was kept, in new containers and objects of the same types."""
    built = {} if built is None else built
    kind = type(kept)
    if id(kept) in built:
        return built[id(kept)]
    if kind is dict:
        return {key: twin(value, built) for key, value in kept.items()}
    if kind is list or kind is tuple:
        return kind([twin(value, built) for value in kept])
    if kind is MaskOutline:
        return kept.mask()
    if kind is Described:
        return _build(kept, built)
    if issubclass(kind, torch.Tensor) and kept.requires_grad:
        return kept.detach().requires_grad_().clone()  # not a leaf, which could not be written to
    return kept.copy() if kind.__name__ == "ndarray" else kept


def _build(described: Described, built: dict[int, Any]) -> Any:
    """None of the class's own code runs, since it may reach what the original shares with others."""
    base: Any = next(base for base in _BASES if issubclass(described.kind, base))
    item: Any
    if base is tuple:
        item = built[id(described)] = base.__new__(described.kind, twin(described.items, built))
    else:
        item = built[id(described)] = base.__new__(described.kind)
        if issubclass(base, dict):
            for key, value in twin(described.items, built).items():
                base.__setitem__(item, key, value)
        elif described.items is not None:
            base.__init__(item, twin(described.items, built))
    attributes_of(item).update(twin(described.attributes, built))
    for slot, value in described.slots.items():
        slot.__set__(item, twin(value, built))
    return item


class Layout(NamedTuple):
    base: Any  # the built-in type that it extends
    slots: list[Any]


@functools.lru_cache(maxsize=256)
def layout_of(kind: type) -> Layout | None:
    """Where a class keeps its state. None unless its instances are plain data, of which a twin is safe."""
    if issubclass(kind, (enum.Enum, torch.nn.Module)) or kind is object:
        return None
    if hasattr(kind, "__del__") or hasattr(kind, "__next__"):
        return None
    base: Any = next(base for base in _BASES if issubclass(kind, base))
    try:
        base.__new__(kind)
    except TypeError:  # part of it is written in C
        return None
    members = [member for parent in kind.__mro__ for member in vars(parent).values()]
    slots = [member for member in members if isinstance(member, types.MemberDescriptorType)]
    return Layout(base, [slot for slot in slots if not slot.__name__.startswith("__")])


def attributes_of(item: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(item, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}
