"""`install` and `uninstall`, each in a fresh interpreter, against the stand-in or an edited copy of it."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from repro.processes import ROOT

STANDIN = ROOT / "repro" / "standin"


def python(code, *path, **env):
    env = dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, path or [STANDIN, ROOT])), **env)
    return subprocess.run(
        [sys.executable, "-c", code], env=env, cwd="/", text=True, capture_output=True, timeout=120
    )


def test_importing_the_package_and_installing_it_early_import_no_torch():
    done = python("import sys, megatron_logfix.auto; assert 'torch' not in sys.modules")
    assert done.returncode == 0, done.stderr
    assert done.stdout == ""  # nothing is guarded yet


@pytest.mark.parametrize("early", [True, False])
def test_either_order_patches_once_and_uninstall_restores_everything(early):
    done = python(f"""
import sys, megatron_logfix
finders = list(sys.meta_path)
if {early}: megatron_logfix.install()
import megatron.training as training
from megatron.training import train_step, train_step as alias
megatron_logfix.install()
megatron_logfix.install()
kept = [train_step.__wrapped__]
assert training.train_step is train_step is alias and not hasattr(kept[0], "__wrapped__")
megatron_logfix.uninstall()
megatron_logfix.uninstall()
assert training.train_step is train_step is alias is kept[0]
assert not any(hasattr(f, "__wrapped__") for f in (training.training_log, training.save_checkpoint))
assert not any("logfix" in type(finder).__module__ for finder in sys.meta_path)
""")
    assert done.returncode == 0, done.stderr


def test_the_import_keeps_the_settings_of_an_earlier_install():
    done = python("""
import megatron_logfix
megatron_logfix.install(skip=False)
import megatron_logfix.auto
assert not megatron_logfix.adapters.install._current.settings.skip
""")
    assert done.returncode == 0, done.stderr


def test_a_finder_of_the_old_kind_is_passed_over():
    """Such as that of six 1.15."""
    done = python("""
import importlib.util, sys, types, megatron_logfix.auto
sys.meta_path.insert(1, types.SimpleNamespace(find_module=lambda name, path=None: None))
assert importlib.util.find_spec("megatron.training")
""")
    assert done.returncode == 0, done.stderr


PLAIN_LOOP = """
{}
import megatron_logfix, torch
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
{}
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.AdamW(model.parameters())
guard = megatron_logfix.Guard(model, optimizer)
(model(torch.ones(2)).sum() * 0).backward()
optimizer.step()  # as frameworks do, to allocate the moments
for _ in range(2):
    (loss := model(torch.ones(2)).sum()).backward()
    guard.step(loss)
print("guarded until here")
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
assert not hooks
"""


@pytest.mark.skipif(not hasattr(torch, "func"), reason="torch has had optimizer hooks since 2.0")
@pytest.mark.parametrize("order", [("import megatron_logfix.auto", ""), ("", "import megatron_logfix.auto")])
def test_an_optimizer_that_steps_unguarded_is_told_once(order):
    done = python(PLAIN_LOOP.format(*order))
    assert done.returncode == 0, done.stderr
    marker, warning = done.stdout.splitlines()
    assert marker == "guarded until here"
    assert (
        warning.startswith("[logfix] warning: an optimizer (AdamW) is stepping unguarded")
        and "Guard" in warning
    )


@pytest.mark.parametrize(
    "old, named",
    [
        ("training_log", "megatron.training.training_log"),
        ("skipped_iter", "`skipped_iter` of megatron.training.training_log"),
        ("print_rank_last", "megatron.training.print_rank_last"),
    ],
)
def test_a_missing_seam_is_named_before_the_first_step(tmp_path, old, named):
    shutil.copytree(STANDIN / "megatron", tmp_path / "megatron")
    for source in (tmp_path / "megatron").glob("*.py"):
        source.write_text(source.read_text().replace(old, "renamed").replace("print_rank_0", "gone"))
    done = python("import megatron_logfix.auto, megatron.training", tmp_path, ROOT)
    assert done.returncode == 1 and named in done.stderr


def test_a_training_log_whose_arguments_are_hidden_is_left_alone():
    done = python("""
import megatron.training as training
training.training_log = hidden = lambda *args, **kwargs: None
import megatron_logfix.auto
assert training.training_log is hidden and hasattr(training.train_step, "__wrapped__")
""")
    assert done.returncode == 0, done.stderr


def test_it_works_as_a_folder_inside_a_fork_without_its_optional_parts(tmp_path):
    shutil.copytree(STANDIN, tmp_path, dirs_exist_ok=True)
    other_adapters = ("deepspeed", "trainer", "guard.py", "megatron_core.py", "parameters.py")
    optional = shutil.ignore_patterns(
        "explain", "locate", "checkpoints", "cli.py", "__main__.py", "hooks.py", "stall.py", *other_adapters
    )
    shutil.copytree(ROOT / "megatron_logfix", tmp_path / "vendored", ignore=optional)
    done = python(
        """
import runpy, sys, vendored.auto
import megatron.model
real = megatron.model.GPTModel.forward
calls = iter(range(1000))
megatron.model.GPTModel.forward = lambda *a, **k: real(*a, **k) * (float("nan") if next(calls) == 5 else 1)
sys.argv[1:] = "--bf16 --train-iters 3 --log-interval 1 --micro-batch-size 1 --global-batch-size 4".split()
runpy.run_module("pretrain_gpt", run_name="__main__")
""",
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert "will not be replayed" in done.stdout
    assert "iteration 2: loss is nan (rank 0, micro-batch 1, samples 5-5)" in done.stdout
