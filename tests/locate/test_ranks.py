"""Replays on several ranks: nobody is left waiting, and a rank that only received a NaN is not blamed."""

import math
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from megatron_logfix import Guard, TrainingDiverged
from megatron_logfix.core.ranks import Ranks
from megatron_logfix.core.settings import Settings
from megatron_logfix.core.step import NONFINITE, Evidence, Origin, Step
from megatron_logfix.locate import deadline
from megatron_logfix.locate.locator import Locator
from megatron_logfix.locate.tracer import Tracer
from repro.processes import on_ranks
from tests.locate.natural import unseen

pytest.importorskip("torch.distributed.fsdp._fully_shard", reason="needs a recent torch")
TorchDispatchMode = pytest.importorskip("torch.utils._python_dispatch").TorchDispatchMode


def reduce_past_python(tensor, method=dist.ProcessGroup.allreduce):
    """As a C++ extension calls it: no patch of the Python class is in its way."""
    method(dist.group.WORLD, [tensor]).wait()


class Exchange(torch.autograd.Function):
    """Like a tensor-parallel layer: a fused kernel and then an all-reduce, in one pass or the other."""

    @staticmethod
    def forward(context, x, layer):
        context.layer = layer
        return layer.exchange(x, "forward")

    @staticmethod
    def backward(context, gradient):
        return context.layer.exchange(gradient, "backward"), None


class Parallel(nn.Module):
    def __init__(self, talks_in):
        super().__init__()
        self.talks_in, self.bad_rank = talks_in, None

    def forward(self, x):
        return Exchange.apply(x, self)

    def exchange(self, x, during):
        if during != self.talks_in:
            return x.clone()
        x = unseen(lambda x: x * (math.nan if dist.get_rank() == self.bad_rank else 1))(x)
        reduce_past_python(x)
        return x


def guarded(middle, **settings):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 1))
    model = nn.parallel.DistributedDataParallel(net)
    return Guard(model, torch.optim.SGD(net.parameters(), 0.1), **settings)


def train(guard, value=1.0):
    (loss := guard.model(torch.full((2, 4), value)).sum()).backward()
    return guard.step(loss)


def stories(folder):
    a_bad_shard()
    rank = dist.get_rank()
    for talks_in in ("forward", "backward"):
        for locate in (True, "always"):
            guard = guarded(layer := Parallel(talks_in), locate=locate)
            layer.bad_rank = 1
            origin = train(guard).origin
            if locate == "always":
                assert (origin.rank, origin.place, origin.module, origin.alone) == (1, talks_in, "1", True), (
                    origin
                )
            else:
                assert origin.place is None and "waits until the run stops" in origin.note, origin
            layer.bad_rank = None
            assert not train(guard).skipped

    guard = guarded(nn.Tanh(), keep_batches=True, record_dir=folder)
    one = train(guard, math.nan if rank == 1 else 1.0).origin
    train(guard)
    both = train(guard, math.nan).origin
    assert (one.rank, one.place, one.alone) == (1, "data", True) and (both.place, both.alone) == (
        "data",
        False,
    )
    (path,) = Path(folder).glob("batch-1-*")
    assert torch.load(path, weights_only=True)["rank"] == 1

    train(guard)
    guard.model.module[1].register_forward_hook(fail_in_a_replay_on_rank_one)
    assert "replay failed with MemoryError" in train(guard, math.nan if rank == 1 else 1.0).origin.note
    assert not train(guard).skipped


def a_bad_shard():
    from torch.distributed.fsdp import fully_shard

    net = fully_shard(nn.Sequential(fully_shard(nn.Linear(4, 4)), nn.Linear(4, 2)))
    guard = Guard(net, torch.optim.SGD(net.parameters(), 0.1), locate="always")
    train(guard)
    if dist.get_rank() == 1:
        net[0].weight.detach().to_local()[0, 0] = math.nan
    origin = train(guard).origin
    assert (origin.rank, origin.weight, origin.alone) == (1, "0.weight", True), origin


def fail_in_a_replay_on_rank_one(*_):
    if Tracer.active and dist.get_rank() == 1:
        raise MemoryError


def test_collectives_from_cpp_and_faults_on_one_rank(tmp_path):
    on_ranks(stories, 2, str(tmp_path), limit=120)


def stop_with_a_silent_peer():
    deadline.GRACE_SECONDS, deadline.STEPS_ALLOWED = 1.5, 0
    guard = guarded(layer := Parallel("backward"), max_skips=2)
    train(guard)
    layer.bad_rank = 1
    train(guard)
    guard.model.module[2].register_forward_hook(fail_in_a_replay_on_rank_one)
    with pytest.raises(TrainingDiverged, match="MemoryError"):
        train(guard)
    os.write(1, b"rank 1 raised\n")
    time.sleep(100)  # with its connections open, so that its peer gets no error


def test_a_rank_that_is_stuck_at_the_stop_exits():
    with pytest.raises(AssertionError, match=r"exit codes \[1, None\]") as failure:
        on_ranks(stop_with_a_silent_peer, 2, limit=90)
    stuck, failed = str(failure.value).split("\n---\n")
    assert "rank 1 raised" in failed
    assert stuck.index("training stopped at iteration 3") < stuck.index(
        "rank 0 exits: the replay did not end"
    )


class Traffic(TorchDispatchMode):
    sent = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            assert "allreduce" in operator.name()
            self.sent += sum(tensor.nbytes for tensor in args[0])
        return operator(*args, **(kwargs or {}))


def test_the_traffic_of_locating_at_4096_ranks(tmp_path):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=7, world_size=4096, store=FakeStore())
    try:
        model = nn.Linear(4, 1)
        locator = Locator(Settings(), Ranks([None], torch.device("cpu")), [model])
        recorder = locator.recorder(model)
        model(torch.full((4,), math.nan)).sum().backward()
        step = Step(1, math.nan, reason=NONFINITE, loss=math.nan, origin=Origin())
        evidence = Evidence(tape=recorder.take())
        with Traffic() as traffic:
            locator.locate(step, evidence, first_in_a_row=True)
            assert locator.write_batches(step, evidence, tmp_path)[0]
    finally:
        dist.destroy_process_group()
    assert (step.origin.rank, step.origin.place) == (7, "data") and 0 < traffic.sent < 4096
