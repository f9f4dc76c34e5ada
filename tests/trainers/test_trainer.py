"""The Hugging Face Trainer, Lightning and Accelerate, on real processes. The cases name their checks."""

import functools
import importlib.util
import os

import pytest

from repro.processes import on_ranks
from tests.trainers.worker import run_checks

PACKAGES = ("transformers", "accelerate", "deepspeed", "trl", "peft", "lightning")
pytestmark = pytest.mark.skipif(not all(map(importlib.util.find_spec, PACKAGES)), reason=f"needs {PACKAGES}")

OLD_RELEASES = [path for path in os.environ.get("TRANSFORMERS_PATHS", "").split(os.pathsep) if path]


def crossed(checks, setups):
    return [f"checks.{check} {setup}".strip() for setup in setups for check in checks]


MAIN = ("healthy", "a_bad_step")
ONE_RANK = [
    *crossed(
        MAIN, ["", "accumulation=3", "clip=0", "precision=bf16", "precision=fp16", "precision=fp16 clip=0"]
    ),
    *crossed(MAIN, ["layout=zero0", "layout=zero1 precision=fp16 accumulation=2"]),
    *crossed(
        ["a_lasting_fault", "skip_steps_and_spikes", "only_reporting"], ["", "layout=zero2 precision=bf16"]
    ),
    *crossed(["the_norm_is_true_with_and_without_clipping"], ["", "precision=fp16"]),
    *crossed(
        ["routine_overflows", "skip_steps_and_spikes", "a_nan_that_the_trainers_norm_misses"],
        ["precision=fp16"],
    ),
    "checks.the_stock_trainer_logs_zero_and_applies_the_nan",
    "checks.a_line_is_the_mean_of_its_finite_steps accumulation=2",
    "checks.a_line_is_the_mean_of_its_finite_steps accumulation=2 layout=zero2",
    "checks.logging_and_saving_by_epoch",
    "checks.bad_gradients_under_a_finite_loss",
    "checks.clipping_does_not_hide_which_gradients_were_bad",
    *crossed(["a_subclass_that_steps_by_itself", "a_second_optimizer_is_not_claimed"], ["", "layout=zero2"]),
    *crossed(["a_callback_that_saves_during_a_skip_saves_nothing_of_ours"], ["", "layout=zero2"]),
    "checks.a_closure_is_not_claimed",
    "checks.saves_and_resumes_as_stock",
    "checks.a_save_of_ruined_weights_deletes_nothing",
    "checks.nan_weights_are_neither_saved_nor_returned",
    "checks.a_refused_save_is_not_the_best_model",
    "checks.a_run_that_ends_on_bad_steps_fails_each_time",
    "checks.training_twice",
    "checks.a_retry_with_a_smaller_batch",
    "checks.other_optimizers",
    "checks.other_ways_to_run_the_model",
    "checks.an_update_in_the_backward_pass_is_not_claimed",
    "checks.a_loop_that_cannot_be_followed_is_not_claimed",
    "checks.the_trainers_own_norm_is_reused",
    "checks.the_bad_batch_is_kept_on_request",
    "checks.no_more_host_reads_than_stock",
]
BUILT_ON_IT = [
    "subclasses.sft accumulation=2",
    "subclasses.sft layout=zero2 precision=bf16",
    "subclasses.dpo",
    "subclasses.lora",
    "other_loops.lightning_only_warns",
    "other_loops.lightning_with_guard precision=fp16 accumulation=2",
    "other_loops.lightning_with_deepspeed layout=zero2",
    "other_loops.accelerate_only_warns",
    "other_loops.accelerate_with_guard precision=fp16 accumulation=2",
    "other_loops.accelerate_with_deepspeed layout=zero0",
    "other_loops.accelerate_with_deepspeed layout=zero2 accumulation=2",
]
SHARDED = ["layout=fsdp1 clip=0", "layout=fsdp2 accumulation=2", "layout=zero3 precision=bf16 accumulation=2"]
TWO_RANKS = [
    *crossed([*MAIN, "a_lasting_fault"], ["accumulation=2", *SHARDED]),
    *crossed(MAIN, ["precision=fp16", "layout=fsdp2 precision=bf16", "layout=zero2 precision=fp16"]),
    *crossed(["a_nan_that_the_trainers_norm_misses"], ["", "layout=fsdp2"]),
    "checks.a_line_is_the_mean_of_its_finite_steps",
    "checks.a_nan_loss_with_finite_gradients_is_applied",
    "checks.only_one_rank_may_log",
    "checks.one_rank_may_call_save_model",
    "checks.no_more_host_reads_than_stock",
]
RECIPES = ["other_loops.lightning_with_guard", "other_loops.accelerate_with_guard"]

# One set of processes for each entry: the release's folder (None for the installed one), and the ranks.
CASES = {
    (None, 1): ONE_RANK + BUILT_ON_IT,
    (None, 2): TWO_RANKS + RECIPES,
    **{(path, 1): ONE_RANK for path in OLD_RELEASES},
    **{(path, 2): crossed(MAIN, ["accumulation=2", *SHARDED]) for path in OLD_RELEASES},
}


@functools.lru_cache(maxsize=None)
def failures(release, ranks):
    cases = CASES[release, ranks]
    try:
        return on_ranks(run_checks, ranks, cases, path=release, limit=400)[0][0]
    except AssertionError as error:
        return dict.fromkeys(cases, str(error))


@pytest.mark.parametrize(
    "release, ranks, case",
    [
        pytest.param(release, ranks, case, id=f"{os.path.basename(release or 'installed')} x{ranks} {case}")
        for (release, ranks), cases in CASES.items()
        for case in cases
    ],
)
def test_case(release, ranks, case):
    failure = failures(release, ranks)[case]
    assert failure is None, failure
