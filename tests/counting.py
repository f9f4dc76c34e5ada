"""Counts the collectives that a piece of code issues."""

import collections
import contextlib

import torch.distributed as dist

from megatron_logfix.overrides import Overrides

COLLECTIVES = ("all", "reduce", "broadcast", "gather", "scatter", "barrier")


@contextlib.contextmanager
def counted():
    count = collections.Counter()

    def collective(original, *args, **kwargs):
        count["collectives"] += 1
        return original(*args, **kwargs)

    with Overrides() as during:
        for name in list(vars(dist.ProcessGroup)):
            if name.lstrip("_").startswith(COLLECTIVES):
                during.patch(dist.ProcessGroup, name, collective)
        yield count
