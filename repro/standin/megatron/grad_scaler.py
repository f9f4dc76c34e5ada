"""Static and dynamic loss scales."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import torch


class ConstantGradScaler:
    def __init__(self, initial_scale: float, device: torch.device) -> None:
        self._scale = torch.tensor([initial_scale], device=device)

    @property
    def scale(self) -> torch.Tensor:
        return self._scale

    @property
    def inv_scale(self) -> torch.Tensor:
        return 1 / self._scale

    def update(self, found_inf: bool) -> None:
        """A static scale stays as it is."""

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _scale=state["_scale"].to(self._scale.device))


class DynamicGradScaler(ConstantGradScaler):
    """Halves the scale on an overflow, once `hysteresis` is used up; doubles it after a calm stretch."""

    def __init__(self, args: Namespace) -> None:
        super().__init__(args.initial_loss_scale, args.device)
        self.min_scale = torch.tensor([args.min_loss_scale], device=args.device)
        self.growth_factor = torch.tensor([2.0], device=args.device)
        self.backoff_factor = torch.tensor([0.5], device=args.device)
        self.growth_interval = args.loss_scale_window
        self.hysteresis = self._hysteresis_tracker = args.hysteresis
        self._growth_tracker = 0

    def update(self, found_inf: bool) -> None:
        self._growth_tracker = 0 if found_inf else self._growth_tracker + 1
        self._hysteresis_tracker -= found_inf
        if found_inf and self._hysteresis_tracker < 1:
            self._scale = (self._scale * self.backoff_factor).maximum(self.min_scale)
        elif self._growth_tracker >= self.growth_interval:
            self._scale = self._scale * self.growth_factor
            self._growth_tracker, self._hysteresis_tracker = 0, self.hysteresis
