"""What must hold of the Trainer. Each check takes a `Setup`, and runs on every rank."""

import functools
import json
import math
import warnings
from statistics import mean
from unittest import mock

import torch
import torch.distributed as dist
from pytest import approx
from torch.utils._pytree import tree_map_only
from transformers import TrainerCallback

from megatron_logfix.core import measure
from megatron_logfix.core.norm import local_values
from megatron_logfix.core.overrides import nothing
from tests.counting import counted
from tests.trainers.runs import (
    ARGUMENTS,
    SITE,
    OrderedTrainer,
    give_a_scaler,
    run,
    sample,
    train,
)

STOCK, PATCH = None, {}
ROUNDING = 1e-4  # of the logged loss, in 4.x
GUARDING = "[logfix] patched and guarding the Hugging Face Trainer"


def on(event, action):
    """A `prepare` that calls `action(trainer)` at a callback's event."""

    def prepare(trainer):
        def act(*args, **kwargs):
            action(trainer)

        trainer.add_callback(type("Act", (TrainerCallback,), {event: act})())

    return prepare


def untimed(logs):
    return [{k: v for k, v in log.items() if "runtime" not in k and "second" not in k} for log in logs]


def healthy(setup):
    options = {"logging_steps": 2, "eval_steps": 2}
    stock, stock_random = run(setup, 4, STOCK, **options), torch.get_rng_state()
    ours = run(setup, 4, PATCH, **options)
    assert ours.seen.states == stock.seen.states and torch.equal(torch.get_rng_state(), stock_random)
    assert len(ours.lines) == 1 and ours.said(GUARDING), ours.lines
    assert ours.output.training_loss == stock.output.training_loss
    assert len(ours.seen.reported) == len(stock.seen.reported) == 5
    for line, stock_line in zip(untimed(ours.seen.reported), untimed(stock.seen.reported)):
        if "loss" in line and (setup.deepspeed or "grad_norm" not in stock_line):
            norm = line.pop("grad_norm")
            assert norm > 0 and norm == approx(stock_line.pop("grad_norm", norm), rel=1e-2)
        assert line == stock_line
    assert not (ours.folder / "_logfix").exists()
    assert not {"log", "training_step", "_inner_training_loop"} & vars(ours.trainer).keys()


def a_bad_step(setup):
    """The run goes on as if the bad step's samples had never been in the data."""
    ours, stock = run(setup, 5, PATCH, setup.faults(3)), run(setup, 4, STOCK, without=[3])
    assert ours.seen.finite and ours.seen.states[3] == ours.seen.states[2]
    if setup.precision != "fp16":  # where the scale is now lower
        assert ours.last_state == stock.last_state
    finite = ours.losses[:2] + ours.losses[3:]
    assert math.isnan(ours.losses[2]) and math.isnan(ours.logs[3]["grad_norm"])
    assert finite == approx(stock.losses, abs=1e-2 if setup.precision == "fp16" else 0)
    assert ours.output.training_loss == approx(mean(finite), abs=ROUNDING)
    assert (
        ours.seen.reported[-1]["train_loss"] == ours.output.metrics["train_loss"] == ours.output.training_loss
    )
    assert [log.get("logfix/nan-iterations") for log in ours.seen.reported] == [None, None, 1, 1, 1, 1]
    _, line = ours.lines
    where = f"rank {dist.get_world_size() - 1}, micro-batch {setup.accumulation - 1}"
    assert f"iteration 3: loss is nan ({where})" in line and "update skipped (1 of 10" in line, line
    if setup.layout not in ("fsdp1", "fsdp2", "zero3"):
        assert f"forward pass of module {SITE}" in line, line
    assert [(each["kind"], each["iteration"]) for each in ours.record] == [("bad_step", 3)]


def a_lasting_fault(setup):
    """It stops and saves. The requeued job stops again, and the one after it gets past the bad data."""
    options = {"faults": setup.faults(*range(4, 10)), "save_steps": 2, "save_total_limit": 1}
    first = run(setup, 12, {"max_skips": 4}, **options)
    assert "stopped at iteration 7" in first.stop and f"forward pass of module {SITE}" in first.stop, (
        first.stop
    )
    assert f"last good checkpoint: iteration 2 in {first.folder}/checkpoint-2" in first.stop
    assert first.checkpoints == {2: False, 4: True, 6: True, 7: True} and first.seen.finite
    assert first.trainer.args.save_total_limit == 1
    history = json.loads((first.folder / "checkpoint-7/trainer_state.json").read_text())["log_history"]
    assert [math.isnan(log["loss"]) for log in history] == [False] * 3 + [True] * 4

    options.update(output_dir=str(first.folder), resume=True)
    second = run(setup, 12, {"max_skips": 2}, **options)
    assert "have failed since iteration 4" in second.stop and "iteration 2 in" in second.stop, second.stop
    assert second.checkpoints == first.checkpoints and second.seen.saves == []
    third = run(setup, 12, {"max_skips": 4}, **options)
    assert third.stop is None and third.checkpoints == {12: False} and third.seen.saves == [10, 12]


def the_stock_trainer_logs_zero_and_applies_the_nan(setup):
    stock = run(setup, 3, STOCK, setup.faults(2))
    assert stock.losses[1:] == [0, 0] and not stock.seen.finite


def a_line_is_the_mean_of_its_finite_steps(setup):
    faults = setup.faults(2, 4, 5, 6)
    each = run(setup, 9, PATCH, faults).losses
    for nan_filter in (True, False):
        lines = run(setup, 9, PATCH, faults, logging_steps=3, logging_nan_inf_filter=nan_filter)
        expected = [mean([each[0], each[2]]), math.nan, mean(each[6:])]
        assert lines.losses == approx(expected, nan_ok=True, abs=ROUNDING)
        assert lines.trainer.args.logging_nan_inf_filter == nan_filter


def the_norm_is_true_with_and_without_clipping(setup):
    ours = run(setup, 1, PATCH, max_grad_norm=0)
    clipped = run(setup, 1, PATCH, max_grad_norm=1e-3)
    gradients = []
    keep = on(
        "on_train_begin",
        lambda trainer: [p.register_hook(gradients.append) for p in trainer.model.parameters()],
    )
    run(setup, 1, STOCK, max_grad_norm=0, prepare=keep)
    norm = math.sqrt(sum(gradient.double().square().sum() for gradient in gradients))
    norm /= 2**10 if setup.precision == "fp16" else 1
    assert [ours.logs[1]["grad_norm"], clipped.logs[1]["grad_norm"]] == approx([norm, norm], rel=1e-4)


def bad_gradients_under_a_finite_loss(setup):
    ours = run(setup, 4, PATCH, {**setup.faults(2, kind="backward"), **setup.faults(3, kind="huge")})
    assert ours.seen.finite and ours.seen.states[1] == ours.seen.states[3] != ours.seen.states[4]
    assert all(map(math.isfinite, ours.losses))
    assert ours.said(f"backward pass of module {SITE}") and ours.said("iteration 3: gradients are too large")


def clipping_does_not_hide_which_gradients_were_bad(setup):
    def spoil(trainer):
        weight = trainer.model.model.norm.weight
        weight.register_hook(
            lambda gradient: gradient * math.nan if trainer.state.global_step == 1 else gradient
        )

    ours = run(setup, 3, {"locate": False}, prepare=spoil)
    assert ours.record[0]["origin"]["parameters"] == ["model.norm.weight"]


def a_nan_loss_with_finite_gradients_is_applied(setup):
    class Penalised(OrderedTrainer):
        def compute_loss(self, *args, **kwargs):
            is_bad = self.state.global_step == 1 and dist.get_rank() == dist.get_world_size() - 1
            return super().compute_loss(*args, **kwargs) + (math.inf if is_bad else 0)

    ours, stock = run(setup, 3, PATCH, kind=Penalised), run(setup, 3, STOCK, kind=Penalised)
    assert ours.seen.states == stock.seen.states and ours.losses == [
        stock.losses[0],
        math.inf,
        stock.losses[2],
    ]
    assert ours.said("the gradients are finite; update applied")


def a_nan_that_the_trainers_norm_misses(setup):
    """One that a callback writes after the clip, on one rank, and one in a parameter outside the model."""

    def spoil(trainer):
        if trainer.state.global_step == 1 and dist.get_rank() == dist.get_world_size() - 1:
            local_values(trainer.model.lm_head.weight.grad.data).fill_(math.nan)

    class Tempered(OrderedTrainer):
        def create_optimizer(self, *args):
            self.temperature = torch.nn.Parameter(torch.zeros(()))
            self.optimizer = torch.optim.SGD([*self.model.parameters(), self.temperature], 0.1)
            return self.optimizer

        def compute_loss(self, *args, **kwargs):
            root = (self.temperature * 0 + (self.state.global_step != 1)).sqrt()
            return super().compute_loss(*args, **kwargs) + root

    runs = [run(setup, 3, PATCH, kind=Tempered)] if setup.layout == "plain" else []
    if hasattr(TrainerCallback, "on_pre_optimizer_step"):
        runs.append(run(setup, 3, PATCH, prepare=on("on_pre_optimizer_step", spoil), optim="adamw_torch"))
    for ours in runs:
        assert ours.seen.finite and ours.seen.states[1] == ours.seen.states[2] != ours.seen.states[3]


def a_subclass_that_steps_by_itself(setup):
    class Eager(OrderedTrainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            self.optimizer.step()
            self.optimizer.zero_grad()
            return loss

    ours = run(setup, 3, PATCH, setup.faults(2), kind=Eager)
    assert ours.seen.finite and ours.seen.states[1] == ours.seen.states[2] and math.isnan(ours.losses[1])
    assert ours.said("update skipped") and not ours.said("unguarded")


def a_second_optimizer_is_not_claimed(setup):
    other = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    prepare = on("on_optimizer_step", lambda *_, **__: other.step())
    assert run(setup, 2, PATCH, prepare=prepare).said("(SGD) is stepping unguarded")


def a_closure_is_not_claimed(setup):
    class TwoPasses(OrderedTrainer):
        def training_step(self, *args, **kwargs):
            one_pass = functools.partial(super().training_step, *args, **kwargs)
            loss = one_pass()
            self.optimizer.step(one_pass)
            self.optimizer.zero_grad()
            return loss

    assert len(run(setup, 2, PATCH, kind=TwoPasses).said("handed a closure")) == 1


def routine_overflows(setup):
    for optim in ("adamw_torch", "adamw_torch_fused"):
        options = {"prepare": lambda trainer: give_a_scaler(trainer.accelerator, 2.0**19), "optim": optim}
        ours, stock = run(setup, 8, {"max_skips": 1}, **options), run(setup, 8, STOCK, **options)
        scale = ours.trainer.accelerator.scaler.get_scale()
        assert scale == stock.trainer.accelerator.scaler.get_scale() and 2**12 < scale < 2**19
        assert ours.seen.states == stock.seen.states and ours.losses == stock.losses
        assert len(ours.lines) == 2 and ours.said("iteration 1: fp16 overflow")


def skip_steps_and_spikes(setup):
    ours, stock = run(setup, 5, {"skip_steps": "2-3"}), run(setup, 3, STOCK, without=[2, 3])
    assert ours.last_state == stock.last_state and ours.logs[5]["logfix/skipped-iterations"] == 2
    if setup.precision == "fp32":
        spiked = run(setup, 34, {"skip_spikes": True}, setup.faults(34, kind="spike"), logging_steps=50)
        assert (
            spiked.said("iteration 34: grad norm spike") and spiked.seen.states[34] == spiked.seen.states[33]
        )


def a_callback_that_saves_during_a_skip_saves_nothing_of_ours(setup):
    states = []
    prepare = on("on_optimizer_step", lambda trainer: states.append(trainer.lr_scheduler.state_dict()))
    ours = run(setup, 3, PATCH, setup.faults(2), prepare=prepare)
    assert ours.seen.states[2] == ours.seen.states[1] and states[1] == states[2]


def only_reporting(setup):
    faults = setup.faults(2)
    ours, stock = run(setup, 3, {"skip": False}, faults, save_steps=3), run(setup, 3, STOCK, faults)
    assert ours.seen.finite == stock.seen.finite and ours.last_state[1] == stock.last_state[1]
    assert math.isnan(ours.losses[1]) and ours.stop is None and ours.checkpoints == {3: False}
    assert ours.said("only reporting on the Hugging Face Trainer") and ours.said("iteration 2: loss is nan")


def saves_and_resumes_as_stock(setup):
    options = {"save_steps": 2, "eval_steps": 2, "save_total_limit": 2, "load_best_model_at_end": True}
    ours, stock = run(setup, 8, PATCH, **options), run(setup, 8, STOCK, **options)
    assert ours.checkpoints == stock.checkpoints and ours.seen.saves == stock.seen.saves
    results = [
        run(setup, 11, settings, resume=True, output_dir=str(earlier.folder), **options)
        for settings, earlier in (({"skip_steps": "1-8"}, ours), (STOCK, stock))
    ]
    assert results[0].seen.states == results[1].seen.states and results[0].losses == results[1].losses
    assert results[0].checkpoints == results[1].checkpoints


def ruin(iteration, value):
    def action(trainer):
        if trainer.state.global_step == iteration:
            trainer.model.lm_head.weight.data.fill_(value)
            trainer.model.model.norm.weight.data.fill_(value)

    return on("on_step_end", action)


def a_save_of_ruined_weights_deletes_nothing(setup):
    ours = run(setup, 9, {"max_skips": 2}, prepare=ruin(4, 1e30), save_steps=2, save_total_limit=1)
    assert "last good checkpoint: iteration 2" in ours.stop and ours.checkpoints == {
        2: False,
        4: True,
        6: True,
    }


def nan_weights_are_neither_saved_nor_returned(setup):
    ours = run(setup, 9, PATCH, prepare=ruin(4, math.nan), save_steps=2, save_total_limit=1)
    assert "a save found that the weight" in ours.stop and ours.checkpoints == {2: False}
    assert "at the end of the run, the weight" in run(setup, 2, PATCH, prepare=ruin(2, math.nan)).stop


def a_refused_save_is_not_the_best_model(setup):
    options = {"save_steps": 2, "eval_steps": 2, "save_total_limit": 1, "load_best_model_at_end": True}
    # The weights never move, so no later evaluation beats the first.
    ours = run(setup, 6, PATCH, setup.faults(1, 2), learning_rate=0, **options)
    assert ours.said("iteration 2 is not saved") and ours.seen.saves == [4, 6]
    assert ours.trainer.state.best_model_checkpoint == str(ours.folder / "checkpoint-4")


def a_run_that_ends_on_bad_steps_fails_each_time(setup):
    options = {"faults": setup.faults(3, 4, 5), "save_steps": 2}
    first = run(setup, 5, PATCH, **options)
    assert "the run ended on 3 skipped" in first.stop and first.checkpoints == {2: True, 4: True, 5: True}
    again = run(setup, 5, PATCH, resume=True, output_dir=str(first.folder), **options)
    assert "have failed since iteration 3" in again.stop
    assert run(setup, 5, PATCH, setup.faults(4, 5)).stop is None
    assert "the run ended on 2 skipped" in run(setup, 2, PATCH, setup.faults(1, 2)).stop


def training_twice(setup):
    results = []
    for settings in (STOCK, PATCH):
        results.append(train(run(setup, 2, settings).trainer, settings))
    assert results[0].seen.states == results[1].seen.states and results[1].said(GUARDING)
    again = train(run(setup, 3, PATCH, setup.faults(2)).trainer, PATCH)
    assert again.seen.finite and again.seen.states[1] == again.seen.states[2] != again.seen.states[3]


def a_retry_with_a_smaller_batch(setup):
    def too_large(module, args):
        if len(args[0]) > 1:
            raise RuntimeError("CUDA out of memory.")

    def prepare(trainer):
        trainer.model.lm_head.register_forward_pre_hook(too_large)

    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 2}
    ours = run(setup, 3, PATCH, setup.faults(2), prepare=prepare, **options)
    assert ours.seen.finite and len(ours.lines) == 2 and ours.trainer.args.logging_nan_inf_filter


def other_optimizers(setup):
    for optim in ("sgd", "adafactor", "adagrad", "adamw_torch_fused"):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*lr_scheduler.step")
            ours = run(setup, 3, PATCH, setup.faults(1), optim=optim)
        assert ours.last_state == run(setup, 2, STOCK, without=[1], optim=optim).last_state, optim


def an_update_in_the_backward_pass_is_not_claimed(setup):
    def update(parameter):
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    def prepare(trainer):
        for parameter in trainer.model.parameters():
            parameter.register_post_accumulate_grad_hook(update)

    options = {"prepare": prepare, "save_steps": 1, "save_total_limit": 1, "max_grad_norm": 0}
    ours, stock = run(setup, 3, PATCH, **options), run(setup, 3, STOCK, **options)
    assert ours.seen.states == stock.seen.states and ours.checkpoints == stock.checkpoints
    assert ours.said("they are unguarded") and not ours.said("guarding")


def a_loop_that_cannot_be_followed_is_not_claimed(setup):
    with mock.patch("megatron_logfix.adapters.trainer.loop._SEAMS", ["a_method_that_this_release_lacks"]):
        ours = run(setup, 2, PATCH)
    assert len(ours.lines) == 1 and ours.said("is stepping unguarded")


def other_ways_to_run_the_model(setup):
    ways = [
        {
            "gradient_checkpointing"
            if "gradient_checkpointing" in ARGUMENTS
            else "activation_checkpointing": True
        },
        {"prepare": lambda trainer: trainer.model.bfloat16()},
        {"neftune_noise_alpha": 5},  # it draws random numbers, which a replay must put back
    ]
    for way in ways:
        assert run(setup, 2, PATCH, **way).seen.states == run(setup, 2, STOCK, **way).seen.states
        ours, unplayed = (run(setup, 3, {"locate": on}, setup.faults(2), **way) for on in (True, False))
        assert ours.said(f"forward pass of module {SITE}"), ours.lines
        assert ours.seen.finite and ours.seen.states == unplayed.seen.states


def logging_and_saving_by_epoch(setup):
    by_epoch = {"max_steps": -1, "num_train_epochs": 3, "logging_strategy": "epoch", "save_strategy": "epoch"}
    each = run(setup, 3, PATCH, setup.faults(2), **{**by_epoch, "logging_strategy": "steps"}).losses
    ours = run(setup, 3, PATCH, setup.faults(2), save_total_limit=1, **by_epoch)
    assert ours.losses == approx([mean([each[i], each[i + 2]]) for i in (0, 3, 6)], abs=ROUNDING)
    assert ours.checkpoints == {9: False}


def the_bad_batch_is_kept_on_request(setup):
    ours = run(setup, 2, {"keep_batches": True}, setup.faults(2))
    kept = torch.load(ours.folder / "_logfix" / ours.record[0]["batch"], weights_only=True)
    assert str(sample(setup.samples(2)[-1])["input_ids"]) in str(
        tree_map_only(torch.Tensor, torch.Tensor.tolist, kept)
    )


def only_one_rank_may_log(setup):
    class Quiet(OrderedTrainer):
        def _maybe_log_save_evaluate(self, *args, **kwargs):
            with mock.patch.object(self, "log", self.log if self.is_world_process_zero() else nothing):
                super()._maybe_log_save_evaluate(*args, **kwargs)

    ours = run(setup, 3, PATCH, setup.faults(2), kind=Quiet)
    assert list(map(math.isnan, ours.losses)) == ([] if dist.get_rank() else [False, True, False])


def the_trainers_own_norm_is_reused(setup):
    with mock.patch.object(measure, "sum_of_squares", wraps=measure.sum_of_squares) as passes:
        assert run(setup, 2, PATCH).said(GUARDING) and not passes.called
        assert run(setup, 2, PATCH, setup.faults(1)).said(GUARDING) and passes.called


def one_rank_may_call_save_model(setup):
    def save(trainer):
        if dist.get_rank() == 0:
            trainer.save_model()

    ours = run(setup, 3, PATCH, setup.faults(2), prepare=on("on_step_end", save))
    assert ours.stop is None and (ours.folder / "model.safetensors").exists()


def no_more_host_reads_than_stock(setup):
    def per_step(settings):
        marks = []
        with counted() as count:
            prepare = on("on_step_begin", lambda trainer: marks.append(count.copy()))
            run(setup, 5, settings, prepare=prepare, logging_steps=50, optim="sgd")
        return marks[4] - marks[3]

    ours, stock = per_step(PATCH), per_step(STOCK)
    assert ours["reads"] <= stock["reads"] and ours["collectives"] <= stock["collectives"] + 1, (ours, stock)
