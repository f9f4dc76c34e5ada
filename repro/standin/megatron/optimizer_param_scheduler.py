"""A learning rate that falls in a straight line, by samples trained on."""

from __future__ import annotations

from typing import Any


class OptimizerParamScheduler:
    def __init__(self, optimizer: Any, max_lr: float, min_lr: float, lr_decay_steps: int) -> None:
        self.optimizer = optimizer
        self.max_lr, self.min_lr, self.lr_decay_steps = max_lr, min_lr, lr_decay_steps
        self.num_steps = 0

    def step(self, increment: int) -> None:
        self.num_steps += increment
        left = max(0.0, 1 - self.num_steps / self.lr_decay_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = self.min_lr + left * (self.max_lr - self.min_lr)

    def state_dict(self) -> dict[str, int]:
        return {"num_steps": self.num_steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["num_steps"] - self.num_steps)
