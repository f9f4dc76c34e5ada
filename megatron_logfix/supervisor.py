"""What every adapter does once a step is measured: count it, explain it if bad, and stop if it must."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist

from . import messages
from .norm import local_values, sum_of_squares
from .policy import Policy, TrainingDiverged
from .ranks import Ranks
from .record import Evidence, Origin, Step
from .settings import Settings
from .window import to_floats


@dataclass
class _Report:
    """One rank's view of a bad step."""

    origin: Origin  # its first micro-batch with a non-finite loss, if any, and its bad gradients
    bad_loss: bool
    bad_weight: Origin | None


class Supervisor:
    def __init__(self, settings: Settings, ranks: Ranks, models: Sequence[torch.nn.Module]) -> None:
        self.ranks, self.models = ranks, [unwrapped(model) for model in models]
        self.policy = Policy(settings)
        self.locator = self._locator(settings)
        self.loaded_from: str | None = None
        self.last_checkpoint: str | None = None
        self.bad_weight: Origin | None = None
        self._checkpoint_before_trouble: str | None = None
        self._due: tuple[Step, Evidence, str] | None = None
        self._said: set[str] = set()

    def note(self, text: str) -> None:
        """Say something once in the run."""
        if text not in self._said:
            self._said.add(text)
            self.ranks.say(f"note: {text}")

    def resumed(self, checkpoint: str) -> None:
        self.loaded_from = self.last_checkpoint = checkpoint
        self.policy = Policy(self.policy.settings)

    def conclude(self, step: Step, evidence: Evidence, fatal: str | None = None) -> None:
        """Call on every rank after each step. `fatal` is the framework's own reason to stop, if it has one."""
        policy = self.policy
        policy.count(step)
        self.bad_weight = None
        if not (step.bad_gradients or step.nonfinite_loss):
            return
        if step.routine and not fatal:
            if "overflow" not in self._said:
                self._said.add("overflow")
                self.ranks.say(messages.first_overflow(step))
            return
        if policy.first_bad is step:
            self._checkpoint_before_trouble = self.last_checkpoint
        self._investigate(step, evidence)
        self.ranks.say(messages.bad_step(step, policy))
        if self.bad_weight and policy.settings.skip and not policy.has_updated:
            source = (
                f"the checkpoint {self.loaded_from}"
                if self.loaded_from
                else "the checkpoint or initialisation"
            )
            fatal = (
                f"the weights, such as {self.bad_weight.weight}, were non-finite before the first update. "
                f"The cause is {source} that the run started from"
            )
            self._checkpoint_before_trouble = None
        elif policy.exhausted:
            fatal = f"{policy.streak} updates in a row were skipped"
        self._due = (step, evidence, fatal) if fatal else None

    def stop_if_due(self, save: Callable[[], str] | None = None) -> None:
        """Raise `TrainingDiverged` if the last step called for it. `save` writes a checkpoint and names it."""
        if self._due is None:
            return
        (last, evidence, reason), self._due = self._due, None
        first = self.policy.first_bad or last
        ranks_in_step = True
        if self.bad_weight:
            saved = f"nothing was saved: the weight {self.bad_weight.weight} is non-finite"
        elif save is None:
            saved = "nothing was saved now; the weights are finite, as the last good step left them"
        else:
            try:
                saved = f"saved now, with the weights of the last good step: {save()}"
            except Exception as error:  # the reason for stopping must not be lost behind this one
                saved, ranks_in_step = f"saving failed: {error!r}", False
        checkpoints = [
            saved,
            f"last checkpoint before the trouble: {self._checkpoint_before_trouble or 'none known'}",
        ]
        located = any(step.origin and step.origin.place for step in (first, last))
        if self.locator and ranks_in_step and last.skipped and not located:
            self.locator.locate(last, evidence, stopping=True)
        raise TrainingDiverged(messages.stop(first, last, reason, checkpoints), first, last)

    def _investigate(self, step: Step, evidence: Evidence) -> None:
        mine = Origin(self.ranks.rank, parameters=evidence.parameters)
        losses = to_floats(evidence.losses)
        mine.micro_batch = next((i for i, loss in enumerate(losses) if not math.isfinite(loss)), None)
        if evidence.bad_loss and evidence.tape:
            mine.micro_batch = evidence.tape.first_suspect()
        if mine.micro_batch is not None and evidence.samples:
            mine.samples = evidence.samples(mine.micro_batch)
        bad_loss = evidence.bad_loss or mine.micro_batch is not None
        reports: list[_Report] = self.ranks.gather(_Report(mine, bad_loss, self._first_bad_weight()))

        origins = [report.origin for report in reports]
        holders = [origin.rank for origin in origins if origin.parameters and origin.rank is not None]
        with_bad_loss = [report.origin for report in reports if report.bad_loss]
        origin = min(with_bad_loss, key=lambda o: o.micro_batch or 0, default=Origin())
        if len(reports) == 1:
            origin.rank = self.ranks.rank
        origin.parameters = list(dict.fromkeys(name for each in origins for name in each.parameters))
        origin.gradient_ranks = holders
        step.origin = origin
        self.bad_weight = next((report.bad_weight for report in reports if report.bad_weight), None)
        if self.locator and step.skipped and step.bad_gradients:
            self.locator.locate(step, evidence, first_in_a_row=self.policy.streak == 1)
        if self.bad_weight and not step.origin.place:
            step.origin.note = f"the weight {self.bad_weight.weight} is {self.bad_weight.value} on rank {self.bad_weight.rank}"

    def _first_bad_weight(self) -> Origin | None:
        weights = [(name, _held_here(p)) for name, p in named_parameters(self.models) if p.requires_grad]
        if math.isfinite(sum_of_squares(values for _, values in weights)):
            return None
        for name, values in weights:
            top = float(values.float().max()) if values.numel() else 0.0
            if not top < math.inf:  # -inf alone may be a learned mask
                return Origin(self.ranks.rank, weight=name, value=str(top))
        return None

    def _locator(self, settings: Settings) -> Any:
        if not settings.locate:
            return None
        try:
            from .locate.locator import Locator
        except ModuleNotFoundError as error:
            self.ranks.say(f"note: bad steps will not be replayed, because {error.name} is not in this copy")
            return None
        return Locator(settings, self.ranks, self.models)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The user's model inside DDP, Float16Module, torch.compile and their like."""
    while list(model._modules) in (["module"], ["_orig_mod"]) and not model._parameters:
        model = next(model.children())
    return model


def named_modules(models: Iterable[torch.nn.Module]) -> Iterator[tuple[str, torch.nn.Module]]:
    """Modules by the names that their author gave them, without those of compile and checkpoint wrappers."""
    for model in models:
        for name, module in model.named_modules():
            parts = [
                part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module")
            ]
            yield ".".join(parts), module


def named_parameters(models: Iterable[torch.nn.Module]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for prefix, module in named_modules(models):
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                yield f"{prefix}.{name}" if prefix else name, parameter


def _held_here(parameter: Any) -> torch.Tensor:
    shard = getattr(parameter, "ds_tensor", None)
    if shard is None:
        return local_values(parameter)
    # ZeRO 3 pads the last shards with uninitialised memory.
    start = dist.get_rank(parameter.ds_process_group) * shard.numel()
    return shard.detach()[: max(0, parameter.ds_numel - start)]
