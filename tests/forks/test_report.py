"""The six faults behind the reported log, on the stand-in: each without the patch, then gone with it."""

import math

import pytest
import torch

from repro.rig import STANDIN
from tests.forks import checks
from tests.forks.checks import BAD, counters, logged, loss, state

REPORTED_FIELDS = [
    "consumed samples",
    "consumed tokens",
    "elapsed time per iteration (ms)",
    "learning rate",
    "global batch size",
    "loss scale",
    "grad norm",
    "actual seqlen",
    "number of skipped iterations",
    "number of nan iterations",
    "samples per second",
    "TFLOPs",
]


@pytest.fixture
def bf16(train):
    return checks.set_up(train, STANDIN, "--bf16")


@pytest.fixture
def stock(bf16):
    return bf16(patched=False, fault="mask")


@pytest.fixture
def patched(bf16):
    return bf16(patched=True, fault="mask")


def test_the_stock_line_is_the_reported_one(stock, patched):
    assert list(stock.fields(BAD)) == REPORTED_FIELDS
    assert list(patched.fields(BAD)) == list(stock.fields(BAD - 1))


def test_an_empty_loss_mask_is_named_as_the_cause(stock, patched):
    assert math.isnan(loss(stock, BAD))
    assert "samples 12" not in stock.log

    assert checks.step_notes(patched) == [
        "[logfix] iteration 4: loss is nan (rank 0, micro-batch 0, samples 12-12); "
        "it arose in the loss function; update skipped (1 of 10 in a row)"
    ]


def test_bf16_gradients_are_checked_although_there_is_no_scaler(stock, patched):
    for result in (stock, patched):
        assert (result.fields(BAD)["loss scale"], result.fields(BAD)["grad norm"]) == ("1.0", "nan")
    assert not stock.steps[BAD].skipped
    assert stock.steps[BAD].lr < stock.steps[BAD - 1].lr

    assert patched.steps[BAD].skipped
    assert patched.steps[BAD].lr == patched.steps[BAD - 1].lr


def test_a_nan_norm_does_not_pass_clipping_into_the_weights(stock, patched):
    assert stock.steps[BAD - 1].nonfinite_weights == 0
    assert stock.steps[BAD].nonfinite_weights == stock.steps[BAD].tensors == 28

    assert state(patched, BAD) == state(stock, BAD - 1)
    assert checks.nonfinite_tensors(patched) == 0
    assert loss(patched, 8) < loss(patched, BAD - 1)


def test_a_nan_loss_is_printed(stock, patched):
    assert "lm loss" not in stock.fields(BAD)

    assert patched.fields(BAD)["lm loss"] == "nan"


def test_zero_and_negative_losses_are_printed(bf16):
    stock, patched = (bf16("--extra-losses", patched=patched, fault="mask") for patched in (False, True))
    assert [name for name in stock.fields(1) if name.endswith(" loss")] == ["lm loss"]

    assert [name for name in patched.fields(1) if name.endswith(" loss")] == list(stock.steps[1].losses)
    assert logged(patched, 1, "zero loss") == 0
    assert logged(patched, 1, "negative loss") == pytest.approx(-loss(stock, 1))
    # Each key stands on its own: one is still finite on the bad step.
    assert (logged(patched, BAD, "zero loss"), patched.fields(BAD)["negative loss"]) == (0, "nan")


def test_a_nan_iteration_is_counted(bf16, stock, patched):
    assert {counters(stock, i) for i in stock.steps} == {(0, 0)}

    assert {i: counters(patched, i) for i in patched.steps if any(counters(patched, i))} == {BAD: (1, 1)}
    only_reporting = bf16(patched=True, fault="mask", env={"MEGATRON_LOGFIX_SKIP": "0"})
    assert checks.history(only_reporting, stock.steps) == checks.history(stock, stock.steps)
    assert {counters(only_reporting, i) for i in range(BAD, 9)} == {(0, 1)}


def test_the_latest_checkpoint_can_be_resumed(bf16, stock, patched):
    def saved_weights_are_finite(result):
        latest = int((result.checkpoints / "latest_checkpointed_iteration.txt").read_text())
        (path,) = result.checkpoints.glob(f"iter_{latest:07d}/*/*.pt")
        return all(
            weight.isfinite().all() for weight in torch.load(path, map_location="cpu")["model"].values()
        )

    def next_loss(result):
        return loss(bf16("--train-iters 9", patched=False, fault="none", load=result.checkpoints), 9)

    assert not saved_weights_are_finite(stock)
    assert math.isnan(next_loss(stock))

    assert saved_weights_are_finite(patched)
    assert next_loss(patched) < loss(patched, 1)
