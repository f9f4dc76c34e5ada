"""The promises that hold on every trainer, each checked against what the rig saw.

`train` is the fixture of that name, with the checkout and the set-up already filled in.
"""

import functools
import math
import re

import pytest

from tests.counting import counted

BAD = 4  # the step at which the rig puts its fault, unless told otherwise
SKIPPED, NAN = "number of skipped iterations", "number of nan iterations"
UNCHECKED = "--no-check-for-nan-in-loss-and-grad"  # without it, NVIDIA's loop exits on the first NaN


def counters(result, iteration):
    fields = result.fields(iteration)
    return int(fields[SKIPPED]), int(fields[NAN])


def logged(result, iteration, name):
    return float(result.fields(iteration)[name])


def loss(result, iteration):
    """The step's own loss, as `train_step` returned it."""
    losses = result.steps[iteration].losses
    return losses["lm loss" if "lm loss" in losses else "lm_loss"]


def state(result, iteration):
    """Each rank's weights, optimizer state and learning rate after a step."""
    return [
        (step.weights, step.optimizer, step.lr) for step in (rank.steps[iteration] for rank in result.ranks)
    ]


def history(result, iterations):
    """All that must be equal in two runs for them to be the same run."""
    return [(state(result, i), [rank.steps[i].rng for rank in result.ranks]) for i in iterations]


def nonfinite_tensors(result):
    return sum(s.nonfinite_weights + s.nonfinite_state for rank in result.ranks for s in rank.steps.values())


def step_notes(result):
    return [note for note in result.notes if note.startswith("[logfix] iteration")]


def scalars(result, tag):
    """What a run with `--tensorboard-dir board` gave TensorBoard under this tag, by iteration."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(result.checkpoints.with_name("board"))).Reload().Scalars(tag)
    return {event.step: event.value for event in events}


def healthy_run_is_unchanged(train):
    stock, patched = (train(patched=patched, fault="none") for patched in (False, True))
    assert len(stock.steps) == 8
    assert history(patched, stock.steps) == history(stock, stock.steps)
    assert sum(note.startswith("[logfix] patched") for note in patched.notes) == 1, patched.notes
    assert step_notes(patched) == []
    for iteration in stock.steps:
        before, after = stock.fields(iteration), patched.fields(iteration)
        assert [name for name in after if name in before] == list(before)
        assert set(after) - set(before) <= {"grad norm"}
        assert logged(patched, iteration, "lm loss") == pytest.approx(loss(stock, iteration), rel=1e-5)
        assert 0 < logged(patched, iteration, "grad norm") < math.inf
        assert counters(patched, iteration) == (0, 0)


def bad_step_is_skipped(train, fault, **where):
    """Returns the run, for what else the caller has to check."""
    result = train(patched=True, fault=fault, **where)
    assert state(result, BAD) == state(result, BAD - 1)
    assert all(before[0] != after[0] for before, after in zip(state(result, BAD), state(result, BAD + 1)))
    assert nonfinite_tensors(result) == 0
    nonfinite = fault != "grad-huge"
    assert [counters(result, i) for i in (BAD - 1, BAD, BAD + 1)] == [(0, 0), (1, nonfinite), (0, 0)]

    fields = result.fields(BAD)
    if fault in ("mask", "forward"):
        assert (fields["lm loss"], fields["grad norm"]) == ("nan", "nan")
    else:
        assert 0 < float(fields["lm loss"]) < math.inf
        if fault == "grad-huge":
            assert 1e23 < float(fields["grad norm"]) < 1e28
        else:
            assert fields["grad norm"] == {"grad-nan": "nan", "grad-inf": "inf"}[fault]
    assert logged(result, BAD + 1, "lm loss") == pytest.approx(loss(result, BAD + 1), rel=1e-5)
    assert loss(result, 8) < loss(result, 1)

    (note,) = step_notes(result)
    assert note.startswith(f"[logfix] iteration {BAD}: ")
    assert note.endswith("update skipped (1 of 10 in a row)")
    return result


def every_rank_diverged(result, iteration, *phrases):
    for rank in result.ranks:
        assert rank.exit_code > 0 and rank.error, result.tail()
        assert rank.error.startswith(f"TrainingDiverged: training stopped at iteration {iteration}:")
        assert all(phrase in rank.error for phrase in phrases), rank.error
        assert max(rank.steps) == iteration


def lasting_fault_stops_every_rank(train, fault, resume=True, **where):
    """Returns the run. Its three skips are steps 5 to 7; the fork itself saves at steps 3 and 6."""
    limit = {"MEGATRON_LOGFIX_MAX_SKIPS": "3"}
    result = train(patched=True, fault=fault, fault_step=5, lasting=True, env=limit, may_fail=True, **where)
    every_rank_diverged(result, 7, "first bad iteration: 5", f"iteration 7 in {result.checkpoints}")
    assert state(result, 7) == state(result, 4)
    assert nonfinite_tensors(result) == 0
    if resume:
        # The checkpoint made on the way out is whole, needs no patch, and lies past the bad data.
        resumed = train(patched=False, fault="none", load=result.checkpoints)
        assert list(resumed.steps) == [8]
        assert nonfinite_tensors(resumed) == 0
        assert loss(resumed, 8) < loss(result, 1)
    return result


def resuming_after_a_skip_equals_not_stopping(train, fault, **where):
    """The skipped step is the third, which the fork saves right after."""
    where = {"fault": fault, "fault_step": 3, **where}
    whole = train(patched=True, **where)
    first_part = train("--exit-interval 3", patched=True, **where)
    assert list(first_part.steps) == [1, 2, 3]
    assert state(first_part, 3) == state(first_part, 2)
    for patched in (True, False):
        rest = train(patched=patched, fault="none", load=first_part.checkpoints)
        assert history(rest, rest.steps) == history(whole, range(4, 9))


def dead_checkpoint_is_blamed(train, fault):
    dead = train("--exit-interval 6", patched=False, fault=fault)
    assert dead.steps[6].nonfinite_weights
    result = train(patched=True, fault="none", load=dead.checkpoints, may_fail=True)
    every_rank_diverged(result, 7, "The cause is the checkpoint", str(dead.checkpoints))
    assert not list(result.checkpoints.rglob("*.pt"))


def window_is_true(train, fault):
    """One line for every four steps, the first of which ends on the bad step."""
    result = train("--log-interval 4", patched=True, fault=fault)
    # Some forks also print a line of their own for the first step.
    first = [i for i in (1, 2, 3) if i not in result.lines]
    for iteration, finite_steps in {4: first, 8: [5, 6, 7, 8]}.items():
        mean = sum(loss(result, i) for i in finite_steps) / len(finite_steps)
        assert logged(result, iteration, "lm loss") == pytest.approx(mean, rel=1e-5)
    assert [counters(result, i) for i in (4, 8)] == [(1, 1), (0, 0)]
    every_step = train(patched=True, fault=fault)
    assert [result.fields(i)["grad norm"] for i in (4, 8)] == ["nan", every_step.fields(8)["grad norm"]]


def set_up(train, checkout, args="", **settings):
    """`train` for one checkout and set-up. A call's own arguments are added to these."""

    def train_more(more="", **rest):
        return train(checkout, f"{args} {more}", **{**settings, **rest})

    return train_more


def replay_on_all_ranks_finds_it(train, fault, pass_name):
    """The fault is on rank 1, and the other rank sees only what it spoils."""
    located, unlocated = (
        train(patched=True, fault=fault, fault_rank=1, env={"MEGATRON_LOGFIX_LOCATE": locate})
        for locate in ("always", "0")
    )
    (note,) = step_notes(located)
    assert re.search(rf"\(rank 1, micro-batch 0, .*the {pass_name} pass of module \S*norm", note), note
    assert history(located, located.steps) == history(unlocated, located.steps)
    assert [counters(located, i) for i in located.steps] == [counters(unlocated, i) for i in located.steps]


def count_in_each_step(training):
    """For the rig's `before_training`: print the collectives and host reads of each `train_step`."""
    train_step = training.train_step

    @functools.wraps(train_step)
    def counting(*args, **kwargs):
        with counted() as count:
            result = train_step(*args, **kwargs)
        print(f"counted {count['collectives']} {count['reads']}")
        return result

    training.train_step = counting


def added_to_a_healthy_step(train):
    """The collectives and the host reads that the patch adds, on the last step."""
    runs = [train(patched=on, fault="none", before_training=count_in_each_step) for on in (False, True)]
    stock, patched = (re.findall(r"counted (\d+) (\d+)", run.log)[-1] for run in runs)
    return tuple(int(after) - int(before) for before, after in zip(stock, patched))
