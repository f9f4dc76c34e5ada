"""A snapshot of the random generators that a forward pass may draw from."""

from __future__ import annotations

import random
import sys

import torch
from torch import Tensor, default_generator

# Each keeps extra streams of its own, so that dropout can differ between tensor-parallel ranks.
_TRACKER_MODULES = (
    "megatron.core.tensor_parallel.random",
    "megatron.mpu.random",
    "deepspeed.runtime.activation_checkpointing.checkpointing",
)


class RandomState:
    def __init__(self, python: bool = False, numpy: bool = False) -> None:
        """Python's and NumPy's states take ten times as long to copy as torch's, so they are on request."""
        self._python = random.getstate() if python else None
        self._cpu = default_generator.get_state()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        module = sys.modules.get("numpy.random") if numpy else None
        self._numpy = module and (module, module.get_state())
        self._trackers, self._generators = [], []
        for name in _TRACKER_MODULES:
            if tracker := getattr(sys.modules.get(name), "_CUDA_RNG_STATE_TRACKER", None):
                streams = dict(tracker.get_states())
                self._trackers.append((tracker, streams))
                for stream in streams.values():  # a state, which it replaces, or a generator, which moves on
                    if not isinstance(stream, Tensor):
                        self._generators.append((stream, stream.get_state()))

    def restore(self) -> None:
        if self._python:
            random.setstate(self._python)
        torch.set_rng_state(self._cpu)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)
        if self._numpy:
            self._numpy[0].set_state(self._numpy[1])
        for generator, state in self._generators:
            generator.set_state(state)
        for tracker, streams in self._trackers:
            tracker.set_states(dict(streams))
