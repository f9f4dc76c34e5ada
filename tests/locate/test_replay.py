"""A replay is faithful, leaves no trace, has a bounded cost, and claims only what it saw."""

import math
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from megatron_logfix import Guard, TrainingDiverged
from megatron_logfix.locate import sandbox

pytestmark = [
    pytest.mark.skipif(not hasattr(torch, "func"), reason="Guard replays on torch 2.0 and later"),
    pytest.mark.usefixtures("unkind"),
]


class Apply(nn.Module):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function, self.calls = function, 0

    def forward(self, x):
        self.calls += 1
        return self.function(x)


def setup(wrap=lambda model: model, **options):
    torch.manual_seed(0)
    random.seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(0.5), Apply(), nn.Linear(64, 1))
    guard = Guard(wrap(model), torch.optim.Adam(model.parameters()), **options)
    train(guard)
    return model, guard


def train(guard, model=None, x=None):
    loss = (model or guard.model)(torch.randn(8, 4) if x is None else x).float().square().mean()
    loss.backward()
    torch.rand(1), random.random()  # so that a replay does not end on the right random state by itself
    return guard.step(loss)


def count_passes(model):
    passes = []
    model[0].register_forward_hook(lambda *_: passes.append(1))
    return passes


def test_the_replay_draws_the_same_dropout_and_python_numbers():
    model, guard = setup()
    seen = []
    model[3].function = lambda x: (seen.append((x.tolist(), random.random())), x.log())[1]
    assert train(guard).origin.module == "3"
    assert len(seen) == 2 and seen[0] == seen[1]


@pytest.mark.parametrize("kept_as", ["generator", "state"])
def test_the_streams_of_a_tracker_that_is_imported_late_are_replayed_and_put_back(mocker, kept_as):
    model, guard = setup()
    generator, seen = torch.Generator(), []
    streams = {"parallel": generator if kept_as == "generator" else generator.get_state()}
    tracker = SimpleNamespace(get_states=streams.copy, set_states=streams.update)
    mocker.patch.dict(sys.modules, {"megatron.mpu.random": SimpleNamespace(_CUDA_RNG_STATE_TRACKER=tracker)})

    def draw():
        if kept_as == "state":
            generator.set_state(streams["parallel"])
        seen.append(torch.rand(1, generator=generator).item())
        if kept_as == "state":
            streams["parallel"] = generator.get_state()

    model[3].function = lambda x: (draw(), x.log())[1]
    loss = model(torch.randn(8, 4)).mean()
    loss.backward()
    draw()
    guard.step(loss)
    draw()
    first, second, third = torch.rand(3, generator=torch.Generator()).tolist()
    assert seen == [first, second, first, third]


@pytest.mark.parametrize("fault", [torch.log, lambda x: x.abs().sqrt()])
def test_locating_leaves_no_trace(fault):
    outcomes = []
    for locate in (True, False):
        model, guard = setup(locate=locate)
        model[3].function = fault
        assert (train(guard).origin.module == "3") == locate
        assert all(p.grad is None for p in model.parameters())
        model[3].function = torch.tanh
        train(guard)
        weights = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
        outcomes.append((weights, model[3].calls, torch.get_rng_state().tolist(), random.getstate()))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("once", ["forward", "gradient"])
def test_a_fault_that_does_not_come_back_is_given_no_cause(capsys, once):
    model, guard = setup()
    factors = [1.0, math.nan]
    if once == "forward":
        model[3].function = lambda x: x * factors.pop()
    else:
        model[0].bias.register_hook(lambda gradient: gradient * factors.pop())
    origin = train(guard).origin
    assert origin.place is None and origin.module is None and "0.bias" in origin.parameters
    assert "did not reproduce" in capsys.readouterr().out


def test_a_replay_that_fails_does_not_end_the_run(capsys):
    model, guard = setup()
    factors = [math.nan]
    model[3].function = lambda x: x * factors.pop()
    parameters = list(model.parameters())
    assert train(guard).origin.place is None
    assert "could not be found: the replay failed with IndexError" in capsys.readouterr().out
    model[3].function = torch.tanh
    assert not train(guard).skipped and all(a is b for a, b in zip(parameters, model.parameters()))


def test_steps_that_keep_failing_are_replayed_once():
    model, guard = setup()
    model[3].function, passes = torch.log, count_passes(model)
    with pytest.raises(TrainingDiverged, match="forward pass of module 3") as stop:
        for _ in range(10):
            train(guard)
    assert len(passes) == 11 and stop.value.first.iteration == 2


def test_steps_that_fail_now_and_then_are_replayed_less_and_less():
    model, guard = setup(max_skips=100)
    passes = count_passes(model)
    for index in range(200):
        model[3].function = torch.log if index % 2 else torch.tanh
        train(guard)
    assert 220 <= len(passes) <= 224


@pytest.mark.skipif(not hasattr(getattr(torch, "amp", None), "GradScaler"), reason="needs a CPU GradScaler")
def test_a_routine_overflow_and_an_applied_step_are_not_replayed():
    model, guard = setup(scaler=torch.amp.GradScaler("cpu"), skip=False)
    model[3].function, passes = (lambda x: x.abs().sqrt()), count_passes(model)
    assert train(guard).routine
    model, guard = setup(skip=False)
    model[3].function, more = torch.log, count_passes(model)
    assert not train(guard).skipped and passes == more == [1]


def test_batches_past_the_cap_are_let_go():
    model, guard = setup(max_replay_bytes=127)
    model[3].function, passes = torch.log, count_passes(model)
    origin = train(guard).origin
    assert "max_replay_bytes" in origin.note and passes == [1]
    assert origin.micro_batch == 0 and "4.weight" in origin.parameters


def test_an_input_that_was_overwritten_is_not_blamed():
    model, guard = setup()
    model[3].function = torch.log
    loss = model(x := torch.randn(8, 4)).sum()
    loss.backward()
    x.fill_(math.nan)
    origin = guard.step(loss).origin
    assert origin.place is None and "overwritten" in origin.note


def test_a_forward_nan_that_the_loss_masks_is_traced_past_the_layer_that_it_spoils():
    model, guard = setup()
    model[3].function = lambda x: torch.cat([x[:1].log(), x[1:]])
    loss = model(torch.randn(8, 4))[1:].sum()
    loss.backward()
    step = guard.step(loss)
    assert math.isfinite(step.loss) and (step.origin.place, step.origin.module) == ("forward", "3")


def test_a_mask_in_the_input_is_not_to_blame_for_a_fully_masked_row():
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores, self.weights = nn.Linear(4, 4), nn.Softmax(-1)

        def forward(self, x, *, mask):
            return self.weights(self.scores(x) + mask)

    model = Attend()
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))
    loss = model(torch.ones(4, 4), mask=torch.full((4, 4), -math.inf).triu()).sum()
    loss.backward()
    assert guard.step(loss).origin.module == "weights"


def test_a_penalty_on_the_weights_is_the_loss_function():
    model, guard = setup()
    loss = model(torch.randn(8, 4)).sum() + model[0].weight.sqrt().sum()
    loss.backward()
    assert guard.step(loss).origin.place == "loss"


def test_the_replay_runs_under_the_steps_autocast():
    model, guard = setup()
    model[3].function = lambda x: x * 1e6  # overflows in float16 only
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.randn(8, 4)).float().sum()
    loss.backward()
    assert guard.step(loss).origin.module == "3"


@pytest.mark.parametrize("given", ["compiled", "original"])
def test_a_compiled_model(given):
    torch._dynamo.reset()

    def compiled(model):
        return torch.compile(model, backend="aot_eager", fullgraph=True)

    model, guard = setup(compiled) if given == "compiled" else setup()
    model[3] = nn.Sequential(nn.ReLU(), nn.LogSigmoid(), Log())
    step = train(guard, None if given == "compiled" else compiled(model))
    assert step.skipped and step.origin.parameters
    assert (
        step.origin.module == "3.2" if given == "compiled" else "pass the compiled model" in step.origin.note
    )


class Log(nn.Module):
    def forward(self, x):
        return x.log()


def test_a_torch_without_the_compiler_namespace_still_replays(mocker):
    model, guard = setup()
    model[3].function = torch.log
    loss = model(torch.randn(8, 4)).sum()
    loss.backward()
    # Hidden from the sandbox only: today's torch needs it for itself.
    mocker.patch.object(sandbox, "torch", SimpleNamespace(nn=torch.nn, jit=torch.jit))
    assert guard.step(loss).origin.module == "3"
