"""The rig's own promises, on which the other tests in this folder lean."""

import shutil

import pytest

from repro.rig import STANDIN, RigError, deepspeed_config, detect, run


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(RigError, match="absent is not a folder"):
        detect(tmp_path / "absent")
    with pytest.raises(RigError, match="has no megatron/ folder"):
        detect(tmp_path)
    (tmp_path / "megatron").mkdir()
    with pytest.raises(RigError, match="none of the forks"):
        detect(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fault": "typo"}, "no fault 'typo'"),
        ({"fault_rank": 1}, "no rank 1"),
        ({"ranks": 2}, "one process"),
        ({"deepspeed": deepspeed_config()}, "does not train with DeepSpeed"),
        ({"args": "--bf16"}, "must be a list"),
        ({"args": ["--tensor-model-parallel-size", "2"]}, "too few"),
    ],
)
def test_an_impossible_job_is_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(RigError, match=message):
        run(STANDIN, tmp_path / "out", patched=False, **settings)
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "rank0.log").write_text("mine")
    with pytest.raises(RigError, match="new or empty folder"):
        run(STANDIN, tmp_path, patched=False)
    assert (tmp_path / "rank0.log").read_text() == "mine"


def test_the_checkout_is_not_written_to(tmp_path):
    checkout = shutil.copytree(STANDIN, tmp_path / "a fork", ignore=shutil.ignore_patterns("__pycache__"))
    files = set(checkout.rglob("*"))
    result = run(
        checkout, tmp_path / "out", patched=False, inspect=False, env={"PYTHONDONTWRITEBYTECODE": ""}
    )
    assert result.ok, result.tail()
    assert set(checkout.rglob("*")) == files
    assert result.steps[8].weights is None and result.steps[8].cpu_seconds > 0


def test_a_run_that_passes_its_time_limit_is_ended(tmp_path):
    result = run(STANDIN, tmp_path, patched=False, args=["--train-iters", 10**6], time_limit=0)
    assert result.timed_out
    assert result.exit_codes[0] < 0
