"""Saving and loading, in the fork's layout of folders."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from .global_vars import get_args
from .utils import print_rank_0


def get_checkpoint_name(checkpoints_path: str, iteration: int) -> Path:
    return Path(checkpoints_path, f"iter_{iteration:07d}", "mp_rank_00", "model_optim_rng.pt")


def get_checkpoint_tracker_filename(checkpoints_path: str) -> Path:
    return Path(checkpoints_path, "latest_checkpointed_iteration.txt")


def save_checkpoint(iteration: int, model: list[Any], optimizer: Any, opt_param_scheduler: Any) -> None:
    # Fault: NaN weights are saved like any others, and the tracker file then points at them.
    args = get_args()
    state = {
        "iteration": iteration,
        "consumed_train_samples": args.consumed_train_samples,
        "consumed_train_tokens": args.consumed_train_tokens,
        "model": model[0].state_dict(),
        "optimizer": optimizer.state_dict(),
        "opt_param_scheduler": opt_param_scheduler.state_dict(),
        "rng_state": torch.get_rng_state(),
        "cuda_rng_states": torch.cuda.get_rng_state_all(),
    }
    path = get_checkpoint_name(args.save, iteration)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)
    get_checkpoint_tracker_filename(args.save).write_text(str(iteration))
    print_rank_0(f"saved the checkpoint of iteration {iteration} to {args.save}")


def load_checkpoint(model: list[Any], optimizer: Any, opt_param_scheduler: Any) -> int:
    """Restore the latest checkpoint under `--load` and return its iteration, or 0 if there is none."""
    args = get_args()
    tracker = get_checkpoint_tracker_filename(args.load)
    if not tracker.exists():
        print_rank_0(f"WARNING: {tracker} does not exist; starting from random weights")
        return 0
    state = torch.load(get_checkpoint_name(args.load, int(tracker.read_text())), map_location="cpu")
    model[0].load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    opt_param_scheduler.load_state_dict(state["opt_param_scheduler"])
    torch.set_rng_state(state["rng_state"])
    torch.cuda.set_rng_state_all(state["cuda_rng_states"])
    args.consumed_train_samples = state["consumed_train_samples"]
    args.consumed_train_tokens = state["consumed_train_tokens"]
    print_rank_0(f"loaded the checkpoint of iteration {state['iteration']} from {args.load}")
    return state["iteration"]
