"""The corrected line and totals, around a `training_log` with the forks' habits."""

import logging
import math
from types import SimpleNamespace

import pytest
import torch

from megatron_logfix.adapters.megatron.log import Log
from megatron_logfix.core.step import Step
from tests.test_line import COUNTERS, fields


class Fork:
    """Drops a skipped step's loss, tracks a router loss of its own, and sends its totals to a tracker."""

    def __init__(self):
        self.lines, self.tracked, self.totals = [], {}, {}
        self.router = -2.0
        self.home = SimpleNamespace(print_rank_last=self.lines.append)
        self.log = Log(self.home)

    def training_log(self, loss_dict, total_loss_dict, iteration, loss_scale, skipped_iter, grad_norm):
        totals = total_loss_dict
        added = {
            "advanced iterations": 1 - skipped_iter,
            "skipped iterations": skipped_iter,
            "nan iterations": 0,
        }
        added["router"] = torch.tensor(self.router)
        for key, loss in loss_dict.items():
            added[key] = loss.float() * 0 if skipped_iter else torch.as_tensor(loss)
        for key, value in added.items():
            totals[key] = totals.get(key, 0) + value
        if iteration % 3 == 0:
            means = {
                key: float(totals[key]) / totals["advanced iterations"] for key in [*loss_dict, "router"]
            }
            self.tracked = {**means, "nan": totals["nan iterations"]}
            shown = "".join(f" {key}: {mean:.6E} |" for key, mean in means.items() if mean > 0)
            self.home.print_rank_last(f" iteration {iteration} |{shown} {COUNTERS}")

    def run(self, iteration, losses, step, **stale):
        given = dict(loss_dict=losses, total_loss_dict=self.totals, iteration=iteration, loss_scale=None)
        self.log.write(
            lambda given: self.training_log(**given),
            {**given, "skipped_iter": 0, "grad_norm": None, **stale},
            step,
            SimpleNamespace(log_interval=3),
            None,
        )


@pytest.mark.parametrize("kind", [float, torch.tensor, lambda value: torch.tensor([value])])
def test_a_tracker_gets_the_same_truth_as_the_line(kind):
    fork = Fork()
    fork.run(1, {"lm loss": kind(2.0)}, Step(1, 1.0))
    fork.run(2, {"lm loss": kind(4.0)}, Step(2, math.inf, reason="nonfinite"))
    fork.run(3, {"lm loss": kind(math.nan)}, Step(3, 0.5))
    shown = fields(fork.lines[0])
    assert (fork.tracked["lm loss"], fork.tracked["nan"]) == (3, 2)
    assert (float(shown["lm loss"]), shown["number of nan iterations"]) == (3, "2")
    assert float(shown["router"]) == -2


@pytest.mark.parametrize("bad", [1, 2, 3])
@pytest.mark.parametrize("on_the_bad_step, mean", [(4.0, 2), (math.nan, 1)])
def test_a_loss_that_the_fork_adds_up_itself_is_the_mean_of_its_finite_steps(bad, on_the_bad_step, mean):
    fork = Fork()
    for iteration in (1, 2, 3):
        fork.router = on_the_bad_step if iteration == bad else 1.0
        step = Step(iteration, math.nan, reason="nonfinite") if iteration == bad else Step(iteration, 1.0)
        fork.run(iteration, {"lm loss": torch.tensor(1.0)}, step)
    assert float(fields(fork.lines[0])["router"]) == mean


def test_a_total_that_is_no_single_number_is_left_to_the_fork():
    fork = Fork()
    training_log = fork.training_log

    def count_tokens(total_loss_dict, **rest):
        total_loss_dict["tokens"] = total_loss_dict.get("tokens", 0) + torch.ones(4)
        training_log(total_loss_dict=total_loss_dict, **rest)

    fork.training_log = count_tokens
    for iteration in (1, 2, 3):
        fork.run(iteration, {"lm loss": torch.tensor(1.0)}, Step(iteration, 1.0))
    assert fork.totals["tokens"].tolist() == [3] * 4 and "tokens" not in fields(fork.lines[0])


def test_totals_may_be_floats_and_a_logger_may_have_its_own_info():
    class Logger(logging.Logger):
        def info(self, text):
            fork.lines.append(text)

    def training_log(loss_dict, total_loss_dict, skipped_iter, **rest):
        totals = total_loss_dict
        totals["advanced iterations"] = totals.get("advanced iterations", 0) + 1 - skipped_iter
        totals["lm loss"] = totals.get("lm loss", 0) + float(loss_dict["lm loss"])
        logger.info(f" iteration | lm loss: {totals['lm loss']:.1f} | {COUNTERS}")

    fork, logger = Fork(), Logger("fork")
    fork.log, fork.training_log = Log(SimpleNamespace(log=logger)), training_log
    fork.run(3, {"lm loss": 2.0}, Step(3, math.nan, reason="nonfinite"))
    assert fields(fork.lines[0])["number of nan iterations"] == "1"


@pytest.mark.parametrize("lazily", [False, True])
def test_a_logger_keeps_its_prefix(caplog, lazily):
    fork, logger = Fork(), logging.getLogger("fork")
    fork.log = Log(SimpleNamespace(log=logger))
    form = f" iteration %d | done: 5%% | grad norm: %.3f | {COUNTERS}"

    def training_log(iteration, **rest):
        logger.info(*((form, iteration, 7) if lazily else [form % (iteration, 7)]))

    fork.training_log = training_log
    with caplog.at_level(logging.INFO, "fork"):
        fork.run(3, {"lm loss": 2.0}, Step(3, 1.0))
    (record,) = caplog.records
    assert (record.funcName, record.filename) == ("training_log", "test_log.py")
    assert record.message.startswith(" iteration 3 | done: 5% | lm loss: 2.000000E+00 | grad norm: 1.000 |")


def test_a_stage_with_no_loss_still_counts():
    fork = Fork()
    for iteration in (1, 2, 3):
        fork.run(
            iteration,
            {},
            Step(iteration, math.nan if iteration == 2 else 1.0, reason={2: "nonfinite"}.get(iteration)),
        )
    shown = fields(fork.lines[0])
    assert (shown["number of skipped iterations"], shown["number of nan iterations"]) == ("1", "1")


def test_values_left_over_from_the_last_step_are_not_reported_again():
    fork, last = Fork(), {"lm loss": torch.tensor(1.0)}
    fork.run(1, {"lm loss": torch.tensor(3.0)}, Step(1, 1.0))
    fork.run(2, last, Step(2, 7.0))
    fork.run(3, last, None, skipped_iter=1, grad_norm=7.0)
    shown = fields(fork.lines[0])
    assert float(shown["lm loss"]) == 2 and "grad norm" not in shown
