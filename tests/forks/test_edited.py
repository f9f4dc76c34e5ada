"""Forks as people edit them, and habits of real forks that need a GPU, played on the stand-in.

Each function that takes `training` is for the rig's `before_training`.
"""

import collections
import functools
import inspect
import itertools
import math
import sys
from types import SimpleNamespace

import pytest
import torch

import megatron_logfix
from repro.rig import STANDIN
from tests.forks import checks, requeues


@pytest.fixture
def standin(train):
    return checks.set_up(train, STANDIN, "", patched=True)


def loop_of_its_own(training, logs):
    """Like the forks' fine-tuning: it counts by itself, and passes a batch where an iterator belongs."""

    def train(forward_step, model, optimizer, scheduler, batches, *rest):
        def forward(batch, model):
            return forward_step(iter([{"text": batch["text"]}]), model)

        totals = {}
        training.get_timers()("interval-time").start()
        for iteration, batch in zip(range(1, 9), batches):
            losses, skipped, norm, _ = training.train_step(forward, batch, model, optimizer, scheduler, None)
            if logs:
                training.training_log(losses, totals, 0.1, iteration, 1.0, False, skipped, norm, None, None)
        return iteration

    training.train = train


def fine_tune(training):
    loop_of_its_own(training, logs=True)


def log_by_itself(training):
    loop_of_its_own(training, logs=False)


def test_a_loop_that_passes_batches_and_counts_by_itself(train):
    checks.bad_step_is_skipped(checks.set_up(train, STANDIN, before_training=fine_tune), "forward")


def test_a_loop_with_a_log_of_its_own_is_guarded_and_told_what_it_lacks(standin):
    result = standin(
        fault="forward", lasting=True, env=requeues.LIMIT, before_training=log_by_itself, may_fail=True
    )
    assert "stopped at iteration 6" in result.ranks[0].error and "nothing was saved" in result.ranks[0].error
    assert result.log.count("its log line is not corrected, and a stop saves nothing") == 1


def hide_the_count_of_micro_batches(training):
    """NVIDIA's fork keeps it elsewhere."""
    del sys.modules["megatron"].get_num_microbatches


def test_a_static_scale_equal_to_the_number_of_micro_batches_is_no_fault(standin):
    result = standin("--fp16 --loss-scale 4", fault="none", before_training=hide_the_count_of_micro_batches)
    other = standin("--fp16 --loss-scale 64", fault="none")
    assert not any("note" in note for note in result.notes)
    assert result.steps[1].grad_norm == pytest.approx(other.steps[1].grad_norm, rel=0.01)


def clip_qk_after_the_update(training):
    """As NVIDIA's --qk-clip does, by the largest logit that attention has noted since the last call."""
    setup = training.setup_model_and_optimizer

    def clip_qk(model, log_max_only=False):
        attention = model[0].layers[0].self_attention
        if not log_max_only:
            attention.dense.weight.data.mul_(attention.current_max_attn_logits * 0 + 0.99)
            attention.current_max_attn_logits = None

    def note_logits(attention, args, output):
        earlier = getattr(attention, "current_max_attn_logits", None)
        attention.current_max_attn_logits = output.detach().max() + (0 if earlier is None else earlier)

    def setup_with_clipping(*args):
        model, optimizer, scheduler = setup(*args)
        training.get_args().qk_clip = True
        model[0].layers[0].self_attention.register_forward_hook(note_logits)
        timer = training.get_timers()("optimizer")
        timer.stop = lambda stop=timer.stop: (training.clip_qk(model), stop())
        return model, optimizer, scheduler

    training.clip_qk, training.setup_model_and_optimizer = clip_qk, setup_with_clipping


def test_qk_clip_leaves_the_weights_alone_on_a_skipped_step(train):
    checks.bad_step_is_skipped(
        checks.set_up(train, STANDIN, before_training=clip_qk_after_the_update), "forward"
    )


def update_twice(training):
    """The second update of iteration 4 has a NaN gradient."""
    setup = training.setup_model_and_optimizer

    def setup_with_a_second_update(*args):
        model, optimizer, scheduler = setup(*args)
        timer, iterations = training.get_timers()("optimizer"), itertools.count(1)

        def update_again(stop=timer.stop):
            if next(iterations) == checks.BAD:
                next(model[0].parameters()).grad.fill_(math.nan)
            optimizer.step(training.get_args(), training.get_timers())
            stop()

        timer.stop = update_again
        return model, optimizer, scheduler

    training.setup_model_and_optimizer = setup_with_a_second_update


def test_a_second_update_in_one_step_is_checked_too(standin):
    result = standin(fault="none", before_training=update_twice)
    (note,) = checks.step_notes(result)
    assert "iteration 4: gradients are nan" in note and checks.nonfinite_tensors(result) == 0


def odd_habits(training):
    """Edits that are made before the patch is installed, so that it calls them."""
    train_step, training_log = training.train_step, training.training_log
    totals = collections.defaultdict(int)
    not_losses = {"source": "web", "unused": None, "each": torch.ones(3)}

    def step_with_more(forward_step_func, data_iterator, model, optimizer, *rest):
        return train_step(forward_step_func, data_iterator, model, optimizer, *rest)

    @functools.wraps(training_log)
    def log_by_position(losses, given_totals, *rest):
        assert given_totals is totals and all(losses[key] is not_losses[key] for key in not_losses)
        return training_log({"lm loss": losses["lm loss"]}, totals, *rest)

    training.train_step, training.training_log = step_with_more, log_by_position
    megatron_logfix.install()
    patched = training.training_log
    training.training_log = lambda losses, _, *rest: patched({**losses, **not_losses}, totals, *rest)


def keep_figures_in_tensors(training):
    setup, training_log = training.setup_model_and_optimizer, training.training_log

    def setup_with_a_tensor_for_a_norm(*args):
        model, optimizer, scheduler = setup(*args)
        clip = optimizer.clip_grad_norm
        optimizer.clip_grad_norm = lambda limit: torch.tensor(clip(limit))
        return model, optimizer, scheduler

    @functools.wraps(training_log)
    def log(losses, totals, rate, iteration, scale, memory, skipped, norm, *rest):
        return training_log(
            losses, totals, rate, iteration, scale.item(), memory, skipped, norm.item(), *rest
        )

    training.setup_model_and_optimizer, training.training_log = setup_with_a_tensor_for_a_norm, log
    megatron_logfix.install()
    patched = training.training_log
    training.training_log = lambda *args: patched(*args[:4], torch.tensor(args[4]), *args[5:])


@pytest.mark.parametrize("edit", [odd_habits, keep_figures_in_tensors])
def test_the_forks_functions_get_their_arguments_as_the_loop_passed_them(train, edit):
    def edited(patched, **settings):
        return train(STANDIN, "--bf16", patched=False, before_training=edit, **settings)

    checks.bad_step_is_skipped(edited, "forward")


def look_into_the_functions(training):
    """Some schedules pass an argument only if `forward_step` takes it, or take the mask out of the loss."""
    schedule = training.get_forward_backward_func()

    def inquisitive(forward_step_func, **rest):
        def forward(*args):
            output, loss_func = forward_step_func(*args)
            assert isinstance(loss_func, functools.partial) and torch.is_tensor(loss_func.args[0])
            assert loss_func.func.__name__ == "loss_func"
            return output, loss_func

        assert list(inspect.signature(forward_step_func).parameters) == ["data_iterator", "model"]
        assert forward_step_func.__name__ == "forward_step"
        return schedule(forward_step_func=forward, **rest)

    training.get_forward_backward_func = lambda: inquisitive


def test_a_schedule_may_look_into_the_functions_that_it_is_given(train):
    edited = checks.set_up(train, STANDIN, before_training=look_into_the_functions)
    assert "the loss function" in checks.step_notes(checks.bad_step_is_skipped(edited, "mask"))[0]


def stop_clipping_after_the_first_step(training):
    training_log = training.training_log

    def log(*args):
        args[-1].clip_grad = 0
        return training_log(*args)

    training.training_log = log


def test_a_fork_may_stop_clipping(train):
    edited = checks.set_up(train, STANDIN, before_training=stop_clipping_after_the_first_step)
    checks.bad_step_is_skipped(edited, "grad-nan")


def change_the_scale_in_place(training):
    scaler = sys.modules["megatron.grad_scaler"].DynamicGradScaler
    update = scaler.update

    def update_in_place(self, found_inf):
        scale = self._scale
        update(self, found_inf)
        self._scale = scale.copy_(self._scale)

    scaler.update = update_in_place


def test_a_scale_that_is_changed_in_place_is_followed(standin):
    usual = standin("--fp16", fault="none")
    edited = standin("--fp16", fault="none", before_training=change_the_scale_in_place)
    scales = [checks.logged(usual, iteration, "loss scale") for iteration in usual.steps]
    assert len(set(scales)) > 2 and scales == [checks.logged(edited, i, "loss scale") for i in edited.steps]


def shuffle(training):
    parse_args = training.parse_args

    def parse_with_a_cyclic_loader(*args):
        parsed = parse_args(*args)
        parsed.dataloader_type = "cyclic"
        return parsed

    training.parse_args = parse_with_a_cyclic_loader


def test_sample_numbers_are_not_passed_off_as_indices_into_a_shuffled_dataset(standin):
    assert (
        standin(more_fault_steps=[6], before_training=shuffle).log.count("not indices into the dataset") == 1
    )


def check_as_old_releases_do(training):
    """NVIDIA's 0.4 and 0.5 copy the flag to the optimizer, and 0.6 to each bucket of gradients."""
    train_step = training.train_step
    bucket = SimpleNamespace(check_for_nan_in_grad=True)

    @functools.wraps(train_step)
    def checking(forward_step_func, data_iterator, model, optimizer, *rest):
        vars(optimizer).setdefault("check_for_nan_in_grad", True)
        vars(model[0]).setdefault("expert_parallel_buffers", [SimpleNamespace(buckets=[bucket])])
        result = train_step(forward_step_func, data_iterator, model, optimizer, *rest)
        print("checks:", optimizer.check_for_nan_in_grad, bucket.check_for_nan_in_grad)
        return result

    training.train_step = checking


def test_copies_of_the_forks_own_check_are_switched_off_too(train):
    result = train(STANDIN, "--bf16", patched=True, before_training=check_as_old_releases_do)
    assert result.log.count("checks: False False") == 8
