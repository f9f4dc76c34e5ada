"""scripts/repro_gradnorm_nan.sh, run as a user would, in a copy of the project with a space in its path."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROJECT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    copy = tmp_path_factory.mktemp("repro") / "my project"
    for folder in ("megatron_logfix", "repro", "scripts"):
        shutil.copytree(PROJECT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    return copy


def reproduce(project, folder, *args, **env):
    # With no index, pip can install nothing: the script has to reuse this Python's torch.
    env = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": "", "PIP_NO_INDEX": "1", **env}
    command = ["bash", str(project / "scripts" / "repro_gradnorm_nan.sh"), *args]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--megatron", "no such $folder"], "no such $folder is not a folder"),
        (["--megatron=."], "has no megatron/ folder"),
        (["--megatron", ""], "needs the path of a checkout"),
        (["--out", "a file"], "cannot make the folder a file"),
        (["--typo"], "unrecognized arguments: --typo"),
    ],
)
def test_a_mistake_is_named_before_anything_is_set_up(project, tmp_path, args, message):
    (tmp_path / "a file").touch()
    done = reproduce(project, tmp_path, *args)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Setting up" not in done.stderr


def test_it_shows_the_fault_and_the_fix(project, tmp_path):
    out = tmp_path / "my logs"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    done = reproduce(project, tmp_path, "--out", "my logs")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "stand-in" in done.stdout and "Device:" in done.stdout
    assert "28 of 28 weight tensors are NaN; the final loss is nan" in done.stdout
    assert " 0 of 28 weight tensors are NaN" in done.stdout

    assert sorted(path.name for path in out.iterdir()) == ["notes.txt", "patched.log", "stock.log"]
    stock, patched = (" ".join((out / name).read_text().split()) for name in ("stock.log", "patched.log"))
    counts = "number of skipped iterations: {0} | number of nan iterations: {0}"
    ending = "loss scale: 1.0 | grad norm: nan | actual seqlen: 16 | " + counts
    assert f"global batch size: 4 | {ending.format(0)}" in stock
    assert f"global batch size: 4 | lm loss: nan | {ending.format(1)}" in patched
    assert not list(project.glob(".venv*/lib/*/site-packages/torch"))


def test_it_fails_if_the_patched_run_dies_too(project, tmp_path):
    """This run also has the default folder, and a driver that lists a GPU which torch cannot see."""
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho 'GPU 0: a card'\n")
    driver.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    done = reproduce(project, tmp_path, MEGATRON_LOGFIX_SKIP="0", PATH=path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "FAILED: expected that the patched run ends with finite weights" in done.stderr
    assert "a GPU that torch cannot use" in done.stderr
    assert f"CPU (torch {torch.__version__})" in done.stdout
    assert (project / "repro-out" / "patched.log").exists()
