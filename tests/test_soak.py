"""5,000 steps on two ranks, with seeded faults of every kind at random steps and ranks."""

import collections
import contextlib
import gc
import math
import random
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import megatron_logfix
from repro.processes import on_ranks
from tests.engines.setups import Case, Net, Setup, load_deepspeed, mse, spoil
from tests.test_line import fields

STEPS = 5000
FAULTS = ["data", "forward", "backward", "loss", "loss only", "nan", "inf", "huge"]


def loss_with(fault, model, net, hooks):
    x, y = torch.randn(2, 4, 8).to(net.last.weight.dtype)
    spoilers = {"forward": lambda out: out.log(), "backward": lambda out: out + (out * 0).sqrt()}
    if fault in spoilers:
        hooks.enter_context(net.first.register_forward_hook(lambda module, args, out: spoilers[fault](out)))
    if fault in ("nan", "inf", "huge"):
        hooks.enter_context(net.last.bias.register_hook(lambda gradient: spoil(gradient, fault)))
    loss = mse(model(x * math.nan if fault == "data" else x), y)
    return {"loss": loss / 0, "loss only": loss + math.nan}.get(fault, loss)


def live_objects():
    gc.collect()
    return len(gc.get_objects())


def soak(loop):
    if loop == "guard":
        net = Net()
        model, adam = nn.parallel.DistributedDataParallel(net), torch.optim.AdamW(net.parameters())
        guard = megatron_logfix.Guard(model, adam, max_norm=1.0)
        gc.freeze()
    else:
        load_deepspeed()
        megatron_logfix.install()
        setup = Setup(Case("bf16", 2, 1.0))
        model, net, adam = setup.engine, setup.engine.module, setup.adam
    plan, put_in, objects = random.Random(0), collections.Counter(), []
    for step in range(STEPS):
        fault, rank = plan.choice(FAULTS) if plan.random() < 0.05 else None, plan.randrange(2)
        put_in[fault] += 1
        with contextlib.ExitStack() as hooks:
            loss = loss_with(fault if rank == dist.get_rank() else None, model, net, hooks)
            if loop == "guard":
                loss.backward()
                guard.step(loss)
            else:
                model.backward(loss)
                model.step()
        if step in (1500, STEPS - 1):
            objects.append(live_objects())
    state = [*net.parameters(), *(value for entry in adam.state.values() for value in entry.values())]
    assert all(tensor.isfinite().all() for tensor in state)
    assert objects[1] < objects[0] + 1200  # a window holds up to 1,000 unread steps
    skips = STEPS - put_in[None] - put_in["loss only"]
    if loop == "guard":
        shown = fields(guard.line())
        assert int(shown["number of skipped iterations"]) == skips
        assert int(shown["number of nan iterations"]) == STEPS - put_in[None] - put_in["huge"]
    else:
        assert model.skipped_steps == skips
    assert min(put_in[fault] for fault in FAULTS) > 10
    return STEPS - put_in[None]


@pytest.mark.parametrize("loop", ["guard", "deepspeed"])
def test_soak(loop):
    (faults, _), outputs = on_ranks(soak, 2, loop, limit=300)
    assert len(re.findall(r"\[logfix\] iteration", "".join(outputs))) == faults
