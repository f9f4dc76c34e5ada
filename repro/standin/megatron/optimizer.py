"""The optimizers that wrap Adam: one for fp32, and one for 16-bit weights with fp32 masters."""

from __future__ import annotations

from argparse import Namespace
from typing import Any, Optional, Tuple

import torch
from torch import Tensor, nn

from .global_vars import Timers, get_args
from .grad_scaler import ConstantGradScaler, DynamicGradScaler

StepOutcome = Tuple[bool, Optional[float], Optional[float]]  # applied, grad norm, zeros in the gradients


class MegatronOptimizer:
    def __init__(self, weights: list[Any], models: list[nn.Module], args: Namespace) -> None:
        self.optimizer = torch.optim.AdamW(weights, lr=args.lr)
        self.models = models
        self.clip_grad = args.clip_grad
        self.log_num_zeros_in_grad = args.log_num_zeros_in_grad
        self.params_have_main_grad = self.use_contiguous_buffers_in_local_ddp = False
        self._scale_one = torch.ones(1, device=args.device)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def state(self) -> dict[Tensor, Any]:
        return self.optimizer.state

    def get_parameters(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def get_main_grads_for_grad_norm(self) -> list[Tensor]:
        return [weight.grad for weight in self.get_parameters() if weight.grad is not None]

    def get_model_parallel_group(self) -> None:
        """One process needs no group."""

    def get_loss_scale(self) -> Tensor:
        return self._scale_one

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss * self.get_loss_scale()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)
        self.models[0].zero_grad(set_to_none)

    def clip_grad_norm(self, clip_grad: float) -> float:
        gradients = self.get_main_grads_for_grad_norm()
        norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt().item()
        shrink = clip_grad / (norm + 1e-6)
        # Fault: a NaN norm fails this comparison, so it passes for a small one.
        if shrink < 1.0:
            for gradient in gradients:
                gradient.mul_(shrink)
        return norm

    def count_zeros(self) -> float:
        return float(sum((gradient == 0).sum() for gradient in self.get_main_grads_for_grad_norm()))

    def _clip_and_update(self) -> StepOutcome:
        norm = self.clip_grad_norm(self.clip_grad) if self.clip_grad > 0 else None
        zeros = self.count_zeros() if self.log_num_zeros_in_grad else None
        self.optimizer.step()
        return True, norm, zeros

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])


class FP32Optimizer(MegatronOptimizer):
    def __init__(self, models: list[nn.Module], args: Namespace) -> None:
        super().__init__(list(models[0].parameters()), models, args)

    @torch.no_grad()
    def step(self, args: Namespace, timers: Timers) -> StepOutcome:
        return self._clip_and_update()


class Float16OptimizerWithFloat16Params(MegatronOptimizer):
    def __init__(self, models: list[nn.Module], args: Namespace) -> None:
        weights = list(models[0].parameters())
        masters = [weight.detach().float() for weight in weights]
        super().__init__(masters, models, args)
        self.float16_groups, self.fp32_from_float16_groups = [weights], [masters]
        self.fp16, self.bf16, self.params_dtype = args.fp16, args.bf16, args.params_dtype
        self.grad_scaler: ConstantGradScaler | None = None
        if args.loss_scale:
            self.grad_scaler = ConstantGradScaler(args.loss_scale, args.device)
        elif args.fp16:
            self.grad_scaler = DynamicGradScaler(args)

    def get_loss_scale(self) -> Tensor:
        return self.grad_scaler.scale if self.grad_scaler else self._scale_one

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.float16_groups[0], self.fp32_from_float16_groups[0]))

    def _copy_model_grads_to_main_grads(self) -> None:
        for weight, master in self._pairs():
            if weight.grad is not None:
                master.grad, weight.grad = weight.grad.float(), None

    def _unscale_main_grads_and_check_for_nan(self) -> bool:
        assert self.grad_scaler
        inverse = self.grad_scaler.inv_scale
        finite = [gradient.mul_(inverse).isfinite().all() for gradient in self.get_main_grads_for_grad_norm()]
        self.found_inf = (~torch.stack(finite).all()).float().view(1)
        return bool(self.found_inf)

    def _copy_main_params_to_model_params(self) -> None:
        for weight, master in self._pairs():
            weight.copy_(master)

    @torch.no_grad()
    def step(self, args: Namespace, timers: Timers) -> StepOutcome:
        self._copy_model_grads_to_main_grads()
        # Fault: the only check for non-finite gradients needs a scaler, and bf16 has none.
        if self.grad_scaler:
            overflow = self._unscale_main_grads_and_check_for_nan()
            self.grad_scaler.update(overflow)
            if overflow:
                return False, None, None
        outcome = self._clip_and_update()
        self._copy_main_params_to_model_params()
        return outcome

    def state_dict(self) -> dict[str, Any]:
        state = {**super().state_dict(), "fp32_from_fp16_params": self.fp32_from_float16_groups}
        if self.grad_scaler:
            state["grad_scaler"] = self.grad_scaler.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for master, saved in zip(self.get_parameters(), state["fp32_from_fp16_params"][0]):
            master.copy_(saved)
        if self.grad_scaler:
            self.grad_scaler.load_state_dict(state["grad_scaler"])


def get_megatron_optimizer(models: list[nn.Module]) -> MegatronOptimizer:
    args = get_args()
    kind = Float16OptimizerWithFloat16Params if args.fp16 or args.bf16 else FP32Optimizer
    return kind(models, args)
