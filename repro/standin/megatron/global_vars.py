"""The run's arguments, timers and TensorBoard writer, which the fork keeps in globals."""

from __future__ import annotations

import time
from argparse import Namespace
from collections import defaultdict
from typing import Any

_GLOBALS: dict[str, Any] = {}


class Timer:
    def __init__(self) -> None:
        self._total = 0.0
        self._since: float | None = None

    def start(self, barrier: bool = False) -> None:
        assert self._since is None, "timer has already been started"
        self._since = time.perf_counter()

    def stop(self, barrier: bool = False) -> None:
        assert self._since is not None, "timer is not started"
        self._total += time.perf_counter() - self._since
        self._since = None

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        if self._since is not None:
            self.stop()
            self.start()
        total = self._total
        if reset:
            self._total = 0.0
        return total


class Timers:
    def __init__(self) -> None:
        self._timers: dict[str, Timer] = defaultdict(Timer)

    def __call__(self, name: str, log_level: int | None = None) -> Timer:
        return self._timers[name]


def set_global_variables(args: Namespace) -> None:
    writer = None
    if args.tensorboard_dir:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(args.tensorboard_dir)
    _GLOBALS.update(args=args, timers=Timers(), writer=writer)


def get_args() -> Namespace:
    assert "args" in _GLOBALS, "args is not initialized."
    return _GLOBALS["args"]


def get_timers() -> Timers:
    return _GLOBALS["timers"]


def get_tensorboard_writer() -> Any:
    return _GLOBALS.get("writer")


def get_num_microbatches() -> int:
    args = get_args()
    return args.global_batch_size // args.micro_batch_size
