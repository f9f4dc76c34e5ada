"""Megatron's own optimizers: reads the norm that they compute, and holds back a bad update."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

from torch import Tensor, nn

from ...core.adapter import KnownNorm, Scale
from ...core.models import in_place_of, version_of
from ...core.overrides import MissingSeam, Overrides, cannot_hold_back, require
from ...core.ranks import Ranks
from ...core.step import FRAMEWORK, Evidence, Step
from ...core.supervisor import Supervisor
from ..scale_audit import AS_HANDED_OVER, NEVER_APPLIED, ScaleAudit
from .gradients import NativeGradients

UNSCALED = f"this fork {NEVER_APPLIED} To avoid it, use --loss-scale 1 or --bf16"
SUMMED = (
    "this fork adds up the micro-batches' gradients instead of averaging them, so they are that many times "
    f"too large. {AS_HANDED_OVER} To avoid it, leave out --no-pipeline-parallel"
)
_NORM_METHODS = ("get_grad_norm", "clip_grad_norm")


class NativeWatch:
    """A `Watch`. `args` is whatever holds the run's settings: the fork's arguments, or a config."""

    runs_the_schedule = False

    def __init__(
        self, optimizer: Any, models: Sequence[nn.Module], args: Any, ranks: Ranks, wants_loss: bool
    ) -> None:
        """`wants_loss` is for a loop that is no fork's: with no log line to wait for, each step reads it."""
        require(optimizer, "step", "get_loss_scale")
        self._optimizer, self._args = optimizer, args
        self._gradients = NativeGradients(optimizer, models, ranks)
        for part in self._gradients.parts:
            require(part, "optimizer")
        self.shards_weights = any(
            getattr(args, f"use_{kind}", False) for kind in ("megatron_fsdp", "torch_fsdp2")
        )
        self._graphed = getattr(args, "optimizer_cuda_graph", False)
        parts = self._gradients.parts
        self._links = [part for part in parts if hasattr(part, "get_grad_norm")] if len(parts) > 1 else []
        self._seams = self._find_seams()
        self._scaler: Any = next((getattr(part, "grad_scaler", None) for part in self._gradients.parts), None)
        self._scale_read: tuple[Any, Any] = None, None  # the tensor that was read last, and its version
        self._scale = Scale()
        if (minimum := getattr(self._scaler, "min_scale", None)) is not None:
            self._scale = Scale(dynamic=True, minimum=float(minimum))
        self._audit = ScaleAudit()
        self.audit: ScaleAudit | None = None
        self._audits = not (wants_loss or self._graphed)  # what it finds are faults of forks' own schedules
        # Whether a healthy step needs our all-reduce. None until the first step has asked all ranks.
        self._reduces = True if wants_loss or getattr(args, "tensor_model_parallel_size", 1) > 1 else None
        self._step: Step | None = None
        self._has_clipped = False  # once we have seen how the fork clips, a step without that is unclipped

    def optimizers(self) -> list[Any]:
        return [part.optimizer for part in self._gradients.parts if part.optimizer is not None]

    def follow(self, supervisor: Supervisor, iteration: int, evidence: Evidence, during: Overrides) -> None:
        self.begin(supervisor, iteration, evidence)
        during.wrap(self._optimizer, "step", self.optimizer_step)

    def begin(self, supervisor: Supervisor, iteration: int, evidence: Evidence) -> None:
        if self._graphed and supervisor.settings.skip:
            raise cannot_hold_back("--optimizer-cuda-graph")
        self._supervisor, self._iteration, self._evidence, self._step = supervisor, iteration, evidence, None
        if self._scaler:
            self._read_scale()
        self.audit = self._audit if self._audits and self._audit.is_due(self._scale.value) else None

    def outcome(self) -> tuple[Step | None, str | None]:
        step, self._step = self._step, None
        del self._evidence
        return step, None

    def holding(self) -> bool:
        """Whether the step that is being followed has been found bad."""
        return self._step is not None and self._step.skipped

    def discard_updates(self, during: Overrides) -> None:
        during.set(self._optimizer, "step", lambda *args, **kwargs: (False, None, None))

    def state(self) -> list[Any]:
        return []

    def optimizer_step(self, optimizer_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._graphed:
            return optimizer_step(*args, **kwargs)
        if self.audit:
            self._settle_audit()
        if self._step and not self._step.skipped:  # a second update in one step needs its own verdict
            self._step = None
        self._link_norms: list[Any] = []
        with Overrides() as during:
            for owner, name, wrapper in self._seams:
                during.wrap(owner, name, wrapper)
            # Only the innermost step is held back. The fork's copies, gathers and clean-up still run.
            for inner in self.optimizers():
                during.wrap(inner, "step", self._apply_or_hold)
            applied, forks_norm, *rest = optimizer_step(*args, **kwargs)
        step = self._step or self.decide(None)  # with no decision yet, the scaler found an overflow
        if not applied and not step.skipped:
            step.reason = FRAMEWORK
        applied = not step.skipped
        if not isinstance(forks_norm, Tensor):
            return (applied, step.grad_norm, *rest)
        if not applied or self._scale.exponent:  # in the fork's own dtype, which it may reduce over ranks
            forks_norm = in_place_of(forks_norm, step.grad_norm).to(forks_norm.dtype)
        return (applied, forks_norm, *rest)

    def _read_scale(self) -> None:
        """It takes a host read, so it is done only when the scale has changed."""
        scale = self._optimizer.get_loss_scale()
        version = version_of(scale) if isinstance(scale, Tensor) else None
        if scale is not self._scale_read[0] or version != self._scale_read[1]:
            self._scale_read, self._scale.value = (scale, version), float(scale)

    def _find_seams(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        """The calls that the fork makes within its optimizer's step, each with our wrapper for it."""
        optimizer = self._optimizer
        clips_apart = getattr(self._args, "dsa_indexer_clip_grad", None) is not None
        norm_methods = ["get_dsa_split_grad_norms"] if clips_apart else _NORM_METHODS
        seams: list[tuple[Any, str, Callable[..., Any]]] = [
            *((optimizer, name, self._take_norm) for name in norm_methods),
            *((link, "get_grad_norm", self._keep_link_norm) for link in self._links),
            (self._gradients.clip_module, "multi_tensor_applier", self._refuse_to_clip_by_zero),
            (optimizer, "step_with_ready_grads", self._decide_first),  # ranks with no parameters reach it too
        ]
        return [(owner, name, wrapper) for owner, name, wrapper in seams if hasattr(owner, name)]

    def _take_norm(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = compute(*args, **kwargs)
        if self._step is None:
            self.decide(math.hypot(*norm) if isinstance(norm, tuple) else norm)
        return norm

    def _keep_link_norm(self, compute: Callable[[], Any]) -> Any:
        """Before megatron-core 0.12, a chain asks each link for its norm, and has no call for the whole."""
        self._link_norms.append(compute())
        return self._link_norms[-1]

    def _refuse_to_clip_by_zero(self, applier: Callable[..., Any], *args: Any) -> Any:
        """An infinite norm makes the fork clip by 0, which would wipe out what there is to measure."""
        by_zero = len(args) == 4 and type(args[3]) is float and args[3] == 0
        return None if by_zero and self._supervisor.settings.skip else applier(*args)

    def _decide_first(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._verdict()
        return update(*args, **kwargs)

    def _apply_or_hold(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if self._verdict().skipped else update(*args, **kwargs)

    def _verdict(self) -> Step:
        if self._step is None and self._links and len(self._link_norms) == len(self._links):
            self.decide(math.sqrt(sum(float(norm or 0) ** 2 for norm in self._link_norms)))
        clips = (getattr(self._args, "clip_grad", 0) or 0) > 0
        if self._step is None and clips and not self._has_clipped:
            raise MissingSeam(f"a call of {type(self._optimizer).__name__}.clip_grad_norm before the update")
        return self._step or self.decide(None)

    def decide(self, forks_norm: Any) -> Step:
        gradients, known = self._gradients, None
        if forks_norm is not None:
            self._has_clipped = True
            if self._reduces is None:
                self._reduces = self._supervisor.ranks.total([len(gradients.unseen())])[0] > 0
            # Replicas may round the norm differently, and must still agree on whether to skip a spike.
            reduces = self._reduces or self._supervisor.settings.skip_spikes
            known = KnownNorm(forks_norm, gradients.unseen() if reduces else None, clipped=True)
        self._step = self._supervisor.decide(self._iteration, gradients, self._evidence, self._scale, known)
        return self._step

    def _settle_audit(self) -> None:
        audit, supervisor = self._audit, self._supervisor
        # The schedule multiplies the loss by the context-parallel size, and the all-reduce divides it again.
        context = getattr(self._args, "context_parallel_size", None) or 1
        audit.settle(supervisor.ranks, self._scale.value, len(self._evidence.losses), 1 / context)
        self._scale.exponent = -audit.unscaled
        if audit.unscaled:
            supervisor.reporter.note(UNSCALED)
        if audit.summed:
            supervisor.reporter.note(SUMMED)
