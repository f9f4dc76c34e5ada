"""What a replay knows of each piece of memory: why it is non-finite, and whose it is."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..core.models import named_parameters
from .causes import Cause
from .tensors import address_of, can_be_nonfinite, flaw, memory_of, tensors_in


class Ledger:
    def __init__(self, models: Sequence[torch.nn.Module]) -> None:
        self._models = models
        # By storage. The weak reference keeps an address from being reused, without keeping the memory.
        self._causes: dict[int, tuple[StorageWeakRef, Cause]] = {}
        self.incoming: list[torch.Tensor] = []  # what peers have filled since the last module or node

    def cause_of(self, tensor: torch.Tensor) -> Cause | None:
        known = self._causes.get(address_of(tensor))
        return known[1] if known else None

    def note(self, tensor: torch.Tensor, cause: Cause) -> None:
        storage = memory_of(tensor)
        self._causes[storage._cdata] = StorageWeakRef(storage), cause

    def note_received(self, nest: Any, cause: Cause, keeps_its_own: bool) -> None:
        """These may not have arrived yet. `cause` holds for them in case they turn out to be non-finite."""
        for tensor in tensors_in(nest):
            if can_be_nonfinite(tensor) and not (keeps_its_own and self.cause_of(tensor)):
                self.note(tensor, cause)
                if cause.received:
                    self.incoming.append(tensor)

    def peer_sent_a_flaw(self) -> bool:
        return any(map(flaw, self.incoming))

    def forget_what_is_freed(self) -> None:
        self._causes = {address: known for address, known in self._causes.items() if not known[0].expired()}

    def is_buffer(self, tensor: torch.Tensor) -> bool:
        address = address_of(tensor)
        return any(address_of(buffer) == address for model in self._models for buffer in model.buffers())

    def name_of(self, parameter: torch.Tensor) -> str:
        return next((name for name, other in named_parameters(self._models) if other is parameter), "")

    def holds_the_flaw_of(self, weight: str) -> bool:
        """Between passes, when a sharded weight is no longer gathered: whether this rank's part is bad."""
        parameters = (parameter for name, parameter in named_parameters(self._models) if name == weight)
        return any(flaw(getattr(parameter, "ds_tensor", parameter)) for parameter in parameters)

    def bad_weight_under(self, tensor: torch.Tensor) -> tuple[str, str] | None:
        """The name and the flaw of the non-finite weight whose memory this is."""
        if not flaw(tensor):
            return None
        address, start = address_of(tensor), tensor.storage_offset()
        # Many weights may lie in one flat buffer. This one is the last that starts at or before the tensor.
        named = [(name, p) for name, p in named_parameters(self._models) if address_of(p) == address]
        before = [(name, p) for name, p in named if p.storage_offset() <= start and p.numel()]
        if not before:
            return None
        name, weight = max(before, key=lambda pair: pair[1].storage_offset())
        return (name, value) if (value := flaw(weight)) else None
