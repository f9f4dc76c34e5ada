"""Legal but unusual uses of an engine: each runs as it does without the patch, or is refused at once."""

import copy
import gc
import io
import itertools
import math
import pickle
import threading
import types
import weakref

import pytest
import torch
import torch.distributed as dist

from tests.engines.setups import Case, Net, Setup, config_of, load_deepspeed, mse, spoil
from tests.engines.stories import notes_in, on, patched, steps_in, story


def batch(step, dtype=torch.float32):
    """The same on every rank."""
    return torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(step)).to(dtype)


def weights_of(*parameters):
    return [parameter.tolist() for parameter in parameters]


@story
def test_any_keyword_reaches_the_model():
    class Keywords(Net):
        def forward(self, x, **keywords):
            self.got = keywords
            return super().forward(x)

    keywords = {name: name for name in ("method", "settings", "original", "engine", "args", "loss")}
    with patched():
        engine = Setup(Case("fp32", 0), Keywords()).engine
        x, y = batch(0)
        engine.backward(loss=mse(engine(x, **keywords), y))
        engine.step(lr_kwargs={})
    assert engine.module.got == keywords and engine.was_step_applied()


@story
def test_a_parameter_outside_the_module_is_measured_and_protected():
    for case in [Case("fp32", 0), Case("fp32", 0, 0.5), Case("bf16", 0)]:
        model, temperature = Net().to(case.dtype), torch.nn.Parameter(torch.ones(8, dtype=case.dtype))
        everything = [*model.parameters(), temperature]
        with patched() as lines:
            engine = Setup(case, model, torch.optim.AdamW(everything)).engine
            for step, fault in enumerate(["nan", None]):
                x, y = batch(step, case.dtype)
                before = weights_of(*everything)
                truth = torch.autograd.grad(mse(Net().to(case.dtype)(x) * temperature, y), temperature)[0]
                hook = temperature.register_hook(lambda g, fault=fault: spoil(g, fault) if fault else g)
                engine.backward(mse(engine(x) * temperature, y))
                squares = sum(p.grad.double().square().sum() for p in everything if p.grad is not None)
                engine.step()
                hook.remove()
                assert (weights_of(*everything) == before) == bool(fault), case
        norm = float(engine.get_global_grad_norm())
        assert norm > truth.norm() and engine.skipped_steps == 1, case
        assert case.dtype != torch.float32 or norm == pytest.approx(math.sqrt(squares), rel=1e-5)
        assert "outside the model" in steps_in(lines)[0] or "arose" in steps_in(lines)[0], lines


@on("0.16.9")
def test_a_parameter_outside_the_optimizer_is_not_in_the_norm():
    for case in [Case("fp32", 0), Case("fp32", 0, 0.5), Case("bf16", 0), Case("bf16", 2)]:
        x, y = batch(0, case.dtype)
        model, reference = Net(), Net().double()
        mse(reference(x.double()), y).backward()
        truth = torch.cat([p.grad.flatten() for p in reference.first.parameters()]).norm()
        with patched() as lines:
            engine = Setup(case, model, torch.optim.AdamW(model.first.parameters(), lr=0)).engine
            for _ in range(3):
                engine.backward(mse(engine(x), y))
                engine.step()
        assert float(engine.get_global_grad_norm()) == pytest.approx(float(truth), rel=0.02), case
        assert notes_in(lines) == [], case


@on("0.16.9")
def test_a_nan_outside_the_optimizer_skips_a_step_only_if_clipping_would_spread_it():
    for clip in (0, 0.5):
        model = Net()
        with patched():
            setup = Setup(Case("fp32", 0, clip), model, torch.optim.AdamW(model.first.parameters()))
            setup.train(0, "nan")  # in the last layer
            setup.train(1)
        assert setup.engine.skipped_steps == bool(clip)
        assert all(tensor.isfinite().all() for tensor in setup.tensors())


@story
def test_a_loop_that_calls_the_module_in_the_engines_place():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), Net())
    with patched() as lines:
        engine = Setup(Case("fp32", 0), model).engine
        for step, factor in enumerate([1, 1, math.nan]):
            x, y = batch(step)
            engine.backward(mse(model(x * factor), y))
            engine.step()
    assert model[0].running_mean.isfinite().all() and "the input data" in steps_in(lines)[0]


@story
def test_an_adversarial_pass_is_not_counted_as_a_micro_batch():
    with patched() as lines:
        engine = Setup(Case("fp32", 0, accumulation=3)).engine
        for step, factor in enumerate([1, 1, 1, 1, math.nan, 1]):
            x, y = batch(step)
            (attack,) = torch.autograd.grad(mse(engine.module(x.requires_grad_()), y), x)
            engine.backward(mse(engine(x.detach() + attack), y) * factor)
            engine.step()
    assert "(rank 0, micro-batch 1); it arose in the loss function" in steps_in(lines)[0]


@on("0.16.9")
def test_an_optimizer_that_replaces_the_first_is_guarded_in_its_turn():
    def run(case, factors):
        engine = Setup(case).engine
        for step, factor in enumerate(factors):
            if step == 1:
                getattr(engine.optimizer, "destroy", list)()
                engine._configure_optimizer(torch.optim.AdamW(engine.module.parameters(), 0.1), None)
            x, y = batch(0, case.dtype)
            engine.backward(mse(engine(x), y) * factor)
            engine.step()
        return weights_of(*engine.module.parameters())

    for case in [Case("fp32", 0), Case("bf16", 2)]:
        expected = run(case, [1, 1, 1])
        with patched():
            assert run(case, [1, 1, math.nan, 1]) == expected


@story
def test_a_wrapper_that_is_put_around_the_optimizer_later_is_seen_through():
    class Wrapper:
        def __getattr__(self, name):
            return getattr(zero, name)

    with patched():
        setup = Setup(Case("bf16", 2))
        setup.train(0)
        zero, setup.engine.optimizer = setup.engine.optimizer, Wrapper()
        before = weights_of(*setup.engine.module.parameters())
        setup.train(1, "nan")
        assert weights_of(*setup.engine.module.parameters()) == before


def muon_engine(zero):
    config = {**config_of(Case("bf16", zero)), "optimizer": {"type": "Muon", "params": {"torch_adam": True}}}
    config["zero_optimization"]["reduce_scatter"] = False
    model = Net()
    return load_deepspeed().initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def with_the_name(name):
    """The real ones need DeepSpeed's compiled CPU kernels."""
    engine = Setup(Case("bf16", 3)).engine
    if name == "ZenFlow under ZeRO 3":
        engine.optimizer.zenflow = True
    else:
        engine.optimizer.__class__ = type(name, (type(engine.optimizer),), {})
    return engine


def train(engine, steps, factor=1.0):
    for step in steps:
        x, y = batch(step, torch.bfloat16)
        engine.backward(mse(engine(x), y) * factor)
        engine.step()
    weights = [getattr(p, "ds_tensor", p) for p in engine.module.parameters()]
    return weights_of(*weights), float(engine.get_global_grad_norm())


@on("0.18.9")
def test_muon_under_zero_is_refused_before_its_first_backward_pass():
    for zero in (1, 2, 3):
        with patched():
            engine = muon_engine(zero)
            x, y = batch(0, torch.bfloat16)
            with pytest.raises(RuntimeError, match="Muon under ZeRO.*skip=False"):
                engine.backward(mse(engine(x), y))


@on("0.18.9")
def test_muon_without_zero_is_protected():
    expected, _ = train(muon_engine(0), [0, 2])
    with patched():
        engine = muon_engine(0)
        train(engine, [0])
        train(engine, [1], factor=1e25)
        assert train(engine, [2])[0] == expected


@story
def test_optimizers_that_update_by_themselves_are_refused_before_the_first_backward_pass():
    for name in ("ZenFlowZeroOptimizerParallel", "ZenFlow under ZeRO 3", "SuperOffloadOptimizer", "Reflow"):
        with patched():
            engine = with_the_name(name)
            x, y = batch(0, torch.bfloat16)
            with pytest.raises(RuntimeError, match=f"{name[:6]}.*skip=False"):
                engine.backward(mse(engine(x), y))


@on("0.18.9")
def test_with_skip_false_they_run_unchanged_and_are_said_to_be_unchecked():
    for make in (lambda: muon_engine(2), lambda: muon_engine(3), lambda: with_the_name("SuperOffload")):
        expected = train(make(), range(3))
        with patched(skip=False) as lines:
            assert train(make(), range(3)) == expected
        assert len(lines) == 1 and "steps are not checked" in lines[0], lines


def is_shared(value):
    """An engine's locks, process groups and closures can be neither copied nor pickled, patched or not."""
    closure = isinstance(value, types.FunctionType) and value.__qualname__.startswith("DeepSpeedEngine")
    return closure or isinstance(value, (dist.ProcessGroup, type(threading.Lock())))


class Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return id(value) if is_shared(value) else None


@on("0.16.9")
def test_a_copy_of_an_engine_is_guarded_by_itself_and_a_pickle_holds_nothing_of_ours():
    with patched():
        setup = Setup(Case("fp32", 0))
        original = setup.engine
        setup.train(0)
        shared = {id(value): value for value in vars(original).values() if is_shared(value)}
        for duplicate in (copy.deepcopy(original, shared), copy.copy(original)):
            before = weights_of(*duplicate.parameters())
            duplicate.backward(sum(parameter.sum() for parameter in duplicate.parameters()) * math.nan)
            duplicate.step()
            assert weights_of(*duplicate.parameters()) == before
            assert (duplicate.global_steps, duplicate.skipped_steps) == (2, 1)
            assert (original.global_steps, original.skipped_steps) == (1, 0)
        Pickler(file := io.BytesIO()).dump(original)
        assert b"megatron_logfix" not in file.getvalue()


@on("0.10.1")
def test_a_dropped_engine_is_freed_and_leaves_no_hook_on_its_model():
    deepspeed = load_deepspeed()

    def left_behind(case, steps, keep_the_model):
        setup = Setup(case)
        for step in range(steps):
            setup.train(step, "nan" if step else None)
        model = setup.engine.module if keep_the_model else Net()
        engine, adam = weakref.ref(setup.engine), weakref.ref(setup.adam)
        del setup
        deepspeed.utils.debug.debug_extract_module_and_param_names(Net())  # it keeps the last model
        gc.collect()
        if engine():  # recent releases tie it to the model themselves
            return "the engine"
        hooks = [model._forward_hooks, model._forward_pre_hooks]
        hooks += [parameter._backward_hooks or () for parameter in model.parameters()]
        return adam() is not None, list(map(len, hooks))

    assert left_behind(Case("fp32", 0), 1, keep_the_model=False) != "the engine"
    for arguments in itertools.product([Case("fp32", 0), Case("bf16", 2)], (1, 2), (False, True)):
        expected = left_behind(*arguments)
        with patched():
            assert left_behind(*arguments) == expected, arguments
