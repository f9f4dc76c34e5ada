"""The rest of the patch's rules, on the stand-in."""

import math

import pytest

from repro.rig import STANDIN
from tests.forks import checks
from tests.forks.checks import BAD, counters, logged, loss, state

BF16_WITH_DROPOUT = "--bf16 --hidden-dropout 0.1 --checkpoint-activations"
FP16 = "--fp16 --initial-loss-scale 256"


@pytest.fixture
def standin(train):
    return lambda args: checks.set_up(train, STANDIN, args)


@pytest.mark.parametrize("args", [BF16_WITH_DROPOUT, FP16, "--clip-grad 0"])
def test_a_healthy_run_is_bit_identical(standin, args):
    checks.healthy_run_is_unchanged(standin(args))


@pytest.mark.parametrize(
    ("args", "fault"),
    [
        ("--bf16", "grad-inf"),
        ("--bf16 --clip-grad 0", "grad-huge"),
        ("--clip-grad 0", "grad-nan"),
        ("--fp16 --loss-scale 128", "grad-inf"),
        (FP16, "mask"),
    ],
)
def test_a_bad_step_is_skipped(standin, args, fault):
    checks.bad_step_is_skipped(standin(args), fault)


def test_locating_names_the_module_and_leaves_no_trace(standin):
    train = standin(BF16_WITH_DROPOUT)
    located = checks.bad_step_is_skipped(train, "forward")
    assert "forward pass of module layers.0.input_layernorm" in checks.step_notes(located)[0]
    unlocated = train(patched=True, fault="forward", env={"MEGATRON_LOGFIX_LOCATE": "0"})
    assert "forward pass" not in checks.step_notes(unlocated)[0]
    assert checks.history(located, located.steps) == checks.history(unlocated, located.steps)


def test_the_norm_is_printed_with_clipping_off(standin):
    stock, patched = (standin("--clip-grad 0")(patched=patched, fault="none") for patched in (False, True))
    assert "grad norm" not in stock.fields(1)
    never_reached = standin("--clip-grad 1e9")(patched=False, fault="none")
    for iteration, step in never_reached.steps.items():
        assert logged(patched, iteration, "grad norm") == pytest.approx(step.grad_norm, abs=6e-4)


@pytest.mark.parametrize(
    "args, added", [("--bf16", (0, 0)), (FP16, (0, 0)), ("--bf16 --clip-grad 0", (0, 1))]
)
def test_a_healthy_step_reads_the_device_only_if_the_fork_has_no_norm(standin, args, added):
    assert checks.added_to_a_healthy_step(standin(args)) == added


def test_a_window_of_several_steps(standin):
    checks.window_is_true(standin("--bf16"), "mask")


def test_a_skipped_steps_finite_losses_count_in_their_window(standin):
    result = standin("--bf16 --extra-losses --log-interval 4")(patched=True, fault="grad-nan")
    mean = sum(loss(result, i) for i in range(1, 5)) / 4
    printed = [logged(result, 4, key) for key in ("lm loss", "zero loss", "negative loss")]
    assert printed == pytest.approx([mean, 0, -mean], rel=1e-5)


def test_tensorboard_gets_the_true_values(standin):
    """The scale doubles after every second good step, and clipping is off."""
    train = standin(f"{FP16} --loss-scale-window 2 --hysteresis 1 --clip-grad 0 --tensorboard-dir board")
    result = train(patched=True, fault="mask")
    losses = checks.scalars(result, "lm-loss-training/lm loss")
    assert losses == pytest.approx({i: loss(result, i) for i in range(1, 9)}, nan_ok=True)
    norms = checks.scalars(result, "grad-norm/grad-norm")
    assert norms == pytest.approx(
        {i: logged(result, i, "grad norm") for i in range(1, 9)}, abs=6e-4, nan_ok=True
    )
    assert math.isnan(losses[BAD]) and math.isnan(norms[BAD])
    applied = [256, 256, 512, 512, 256, 256, 512, 512]
    assert list(checks.scalars(result, "loss-scale/loss-scale").values()) == applied
    assert [logged(result, i, "loss scale") for i in range(1, 9)] == applied


def test_overflows_while_the_scale_settles_are_routine(standin):
    train = standin("--fp16 --train-iters 24")
    stock, patched = (train(patched=patched, fault="none") for patched in (False, True))
    overflows = [i for i, step in stock.steps.items() if step.skipped]
    assert 10 < len(overflows) < 24  # more in a row than would stop a run, if they counted

    assert checks.history(patched, stock.steps) == checks.history(stock, stock.steps)
    for iteration in stock.steps:
        assert counters(patched, iteration) == (iteration in overflows, 0)
        assert logged(patched, iteration, "lm loss") == pytest.approx(loss(stock, iteration), rel=1e-5)
    (note,) = checks.step_notes(patched)
    assert "iteration 1: fp16 overflow" in note


def test_a_loss_scale_that_was_never_applied_is_seen_through(standin):
    true_norm = standin(FP16)(patched=False, fault="none").steps[1].grad_norm
    train = standin(f"{FP16} --never-scale-loss")
    stock, patched = (train(patched=patched, fault="none") for patched in (False, True))
    assert stock.steps[1].grad_norm == pytest.approx(true_norm / 256, rel=0.01)

    assert logged(patched, 1, "grad norm") == pytest.approx(true_norm, rel=0.01)
    assert state(patched, 8) == state(stock, 8)
    assert sum(note.startswith("[logfix] note") and "scale" in note for note in patched.notes) == 1


def test_a_lasting_fault_stops_the_run_after_a_save(standin):
    result = checks.lasting_fault_stops_every_rank(standin("--bf16"), "mask")
    assert "the loss function" in result.ranks[0].error


def test_resuming_after_a_skip_equals_not_stopping(standin):
    checks.resuming_after_a_skip_equals_not_stopping(standin(BF16_WITH_DROPOUT), "mask")


def test_a_run_resumed_from_nan_weights_is_stopped(standin):
    checks.dead_checkpoint_is_blamed(standin("--bf16"), "mask")
