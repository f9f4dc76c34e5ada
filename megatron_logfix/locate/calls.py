"""Replays for loops that call the model themselves: `Guard`, the Trainer, DeepSpeed without its pipeline.

A micro-batch is all the calls of the model up to a backward pass. There may be several, as for two views
of an image or the steps of a recurrent cell.
"""

from __future__ import annotations

import contextlib
import math
from functools import partial
from typing import Any, Callable, Iterator

import torch

from ..core.hooks import SEES_KEYWORDS, around_each_call, is_transformed
from ..core.models import has_fsdp1
from ..core.overrides import Overrides, nothing
from ..core.step import Evidence, Step
from ..core.witnesses import with_a_bad_loss
from . import sandbox
from .inputs import MOST_BATCHES, twin
from .outputs import BackwardPass, Output, SendBack, differentiable, outermost
from .random_state import RandomState
from .tape import NOT_SEEN, TRANSFORMED, Tape
from .tensors import flaw
from .tracer import Tracer

_COMPUTED = "it came into the model in a tensor that was computed outside it"
_OF_GRADIENTS = "the loss may be made of gradients, which are not replayed"
_BY_ANOTHER_WAY = "the model made a non-finite value that is not in its output, such as a loss that it stores"
_IN_A_HEAD = "the model's output was finite, but its module {} is used outside its calls"


class _Call:
    def __init__(self, model: torch.nn.Module) -> None:
        self.random, self.autocast = RandomState(python=True), _autocast_state()
        self.forward = vars(model).get("forward")  # Lightning puts its `training_step` there for one call
        self.training = model.training
        self.computed = slice(0)  # its part of `Inputs.computed`
        self.arguments: Any = None  # as `Inputs` keeps them
        self.outputs: list[Output] = []


class _MicroBatch:
    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.backward = BackwardPass()

    def in_the_loss(self) -> list[_Call]:
        """Without the calls of an evaluation that had gradients on."""
        return [call for call in self.calls if call.training or any(o.has_gradient for o in call.outputs)]

    def outputs(self) -> list[Output]:
        """Those that the loss used. Of a call that got no gradient, it may have used any."""
        outputs: list[Output] = []
        for call in self.in_the_loss():
            outputs += [output for output in call.outputs if output.has_gradient] or call.outputs
        return outputs

    def looks_bad(self) -> bool:
        return any(output.was_bad() or output.had_a_bad_gradient() for output in self.outputs())


class CallTape(Tape):
    NOT_MET = "it did not reproduce in a replay of the model, so check the code around its calls"
    # Runs `forward_and_loss(model)` and the backward pass, where the framework shards the weights.
    through_framework: Callable[[Callable[[Any], torch.Tensor]], None] | None = None
    outside_state: Any = ()

    def __init__(self, model: torch.nn.Module, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self._model = model
        self._micro_batches: list[_MicroBatch] = []
        self._calls = 0
        self._all_noted = True  # which may hold though the inputs were let go

    def note_call(self, args: Any, kwargs: Any) -> None:
        self._calls += 1
        if self._calls > MOST_BATCHES:
            self.lose_track(f"it has more than {MOST_BATCHES} calls of the model")
        if not self._all_noted:
            return
        if not self._micro_batches or self._micro_batches[-1].backward.has_begun:
            self._micro_batches.append(_MicroBatch())
        call = _Call(self._model)
        self._micro_batches[-1].calls.append(call)
        if not self.given_up:
            try:
                start = len(self._inputs.computed)
                call.arguments = self._inputs.keep({"args": args, "kwargs": kwargs})
                call.computed = slice(start, len(self._inputs.computed))
            except Exception as error:
                self.give_up(error)

    def note_output(self, output: Any) -> None:
        if self._all_noted:
            current = self._micro_batches[-1]
            if output is None:  # the call raised, as a checkpoint's recomputation does once it has enough
                current.calls.pop()
            else:
                current.calls[-1].outputs = [Output(t, current.backward) for t in differentiable(output)]

    def give_up(self, reason: str | Exception) -> None:
        super().give_up(reason)
        for micro_batch in self._micro_batches:
            for call in micro_batch.calls:
                call.arguments = None

    def lose_track(self, reason: str | Exception) -> None:
        """Give up, and forget the outputs too: a call is missing, so the count of micro-batches is wrong."""
        self.give_up(reason)
        self._all_noted, self._micro_batches = False, []

    def obstacle(self) -> str | None:
        if failure := next(filter(None, (each.backward.failure for each in self._micro_batches)), None):
            self.give_up(failure)
        return super().obstacle() or (None if self._micro_batches else NOT_SEEN)

    def state(self) -> list[Any]:
        return [*super().state(), *self.outside_state]

    def suspects(self) -> list[int]:
        try:
            return [number for number, each in enumerate(self._micro_batches) if each.looks_bad()]
        except Exception:  # a gradient from inside a transform cannot be read outside it
            return []

    def replay_alone(self, tracer: Tracer, step: Step, evidence: Evidence) -> None:
        suspects = self._to_blame(evidence)
        numbers = suspects if step.nonfinite_loss else range(len(self._micro_batches))
        with sandbox.spare_parameters(tracer.models), tracer:
            for number in numbers:
                for call in self._micro_batches[number].in_the_loss():
                    sandbox.backward(
                        self._run(tracer, step, number, number in suspects, call, tracer.models[0])
                    )
                if tracer.findings:
                    break
            self._blame_what_is_left(tracer, step, suspects)
            self._doubt_the_loss(tracer, step)
        self._renumber(tracer, evidence)

    def replay_together(self, tracer: Tracer, step: Step, evidence: Evidence) -> None:
        suspects = self._to_blame(evidence)
        spares = sandbox.spare_parameters([] if self.through_framework else tracer.models)
        with spares, tracer:
            for number, micro_batch in enumerate(self._micro_batches):
                for call in micro_batch.in_the_loss():
                    forward_and_loss = partial(self._run, tracer, step, number, number in suspects, call)
                    if self.through_framework:
                        self.through_framework(forward_and_loss)
                    else:
                        sandbox.backward(forward_and_loss(tracer.models[0]))
            self._blame_what_is_left(tracer, step, suspects)
            self._doubt_the_loss(tracer, step)
        self._renumber(tracer, evidence)

    def _kept(self) -> Iterator[tuple[int, Any]]:
        for number, micro_batch in enumerate(self._micro_batches):
            yield from ((number, call.arguments) for call in micro_batch.calls)

    def _renumber(self, tracer: Tracer, evidence: Evidence) -> None:
        """The loop's own count of micro-batches holds. Ours is off if one has several backward passes."""
        if len(evidence.losses) not in (0, len(self._micro_batches)):
            for finding in tracer.findings:
                finding.origin.micro_batch = next(iter(with_a_bad_loss(evidence)), None)

    def _to_blame(self, evidence: Evidence) -> list[int]:
        """The micro-batches in which a non-finite output can be to blame."""
        numbers = range(len(self._micro_batches))
        bad_losses = with_a_bad_loss(evidence)
        if bad_losses and len(evidence.losses) == len(numbers):
            return bad_losses
        loss_was_bad_here = bad_losses or (
            evidence.step_loss is not None and not math.isfinite(evidence.step_loss)
        )
        return self.suspects() or (list(numbers) if loss_was_bad_here else [])

    def _blame_what_is_left(self, tracer: Tracer, step: Step, suspects: list[int]) -> None:
        """If all that the model gave and got was finite, it is a term such as a penalty on the weights."""
        micro_batches = [self._micro_batches[number] for number in suspects]
        is_clear = micro_batches and all(each.outputs() and not each.looks_bad() for each in micro_batches)
        if step.nonfinite_loss and is_clear and not tracer.findings:
            tracer.blame_the_loss(str(step.loss), suspects[0] if len(suspects) == 1 else None, seen=False)
            if tracer.made_a_flaw:
                tracer.findings[-1].take_back(_BY_ANOTHER_WAY)

    def _doubt_the_loss(self, tracer: Tracer, step: Step) -> None:
        """It is blamed for all that follows the model's calls, which may hold parts of the model too."""
        for finding in tracer.findings:
            if finding.order.clock < math.inf or not finding.origin.place:
                continue
            if any(each.backward.has_a_graph for each in self._micro_batches):
                finding.take_back(_OF_GRADIENTS, reproduced=None)
            elif step.origin and (names := tracer.left_out(step.origin.parameters)):
                finding.take_back(_IN_A_HEAD.format(names[0]), reproduced=None)

    def _run(
        self, tracer: Tracer, step: Step, number: int, is_suspect: bool, call: _Call, model: Any
    ) -> torch.Tensor:
        """One call again. Returns a stand-in for the loss, which sends back the gradients that were seen."""
        tracer.begin(number)
        tensors = differentiable(self._forward(tracer, call, model))
        if len(tensors) != len(call.outputs):
            raise RuntimeError("the model gave other outputs than in the step itself")
        used = outermost({i: tensors[i] for i, output in enumerate(call.outputs) if output.has_gradient})
        came_back_bad = any(call.outputs[i].had_a_bad_gradient() for i in used)
        to_blame = is_suspect and (step.nonfinite_loss or came_back_bad)
        found = tracer.end([tensors[i] for i in used] or tensors, to_blame)
        is_in_the_input = found and tracer.findings[-1].origin.place == "data"
        if is_in_the_input and any(map(flaw, self._inputs.computed[call.computed])):
            tracer.findings[-1].take_back(_COMPUTED)
        if came_back_bad and not any(output.was_bad() for output in self._micro_batches[number].outputs()):
            value = step.loss if step.nonfinite_loss else step.grad_norm
            tracer.blame_the_loss(str(value), number, in_backward=not step.nonfinite_loss)
        # With another gradient than the step's, or a loss that was bad already, a finding would mean nothing.
        tracer.watch_backward(not came_back_bad and not step.nonfinite_loss)
        parts = [SendBack.apply(tensors[i], call.outputs[i].gradient_for(tensors[i])) for i in used]
        return sum(parts, torch.zeros((), requires_grad=True))

    def _forward(self, tracer: Tracer, call: _Call, model: Any) -> Any:
        given = twin(call.arguments)
        tracer.data(given)
        call.random.restore()
        with contextlib.ExitStack() as contexts:
            for device_type in {*call.autocast, *_autocast_state()}:
                dtype = call.autocast.get(device_type)
                contexts.enter_context(torch.autocast(device_type, dtype, enabled=dtype is not None))
            during = contexts.enter_context(Overrides())
            if call.forward is not None:
                during.set(self._model, "forward", call.forward)
            if hasattr(type(self._model), "log_dict"):  # Lightning's metrics have had this step already
                during.set(self._model, "log", nothing)
            return model(*given["args"], **given["kwargs"])


class Recorder:
    """Hooks on the model that write each training-mode call to the current step's tape."""

    def __init__(self, model: torch.nn.Module, max_bytes: int) -> None:
        self._model, self._max_bytes = model, max_bytes
        self._tape: CallTape | None = None
        self._depth = 0  # a model may call itself; only the outermost call counts
        self._has_shards = has_fsdp1(model) or any(hasattr(p, "to_local") for p in model.parameters())
        self._hooks = Overrides()
        if SEES_KEYWORDS:
            around_each_call(model, self._before, self._after, self._hooks)

    def take(self, through_framework: Any = None, state: Any = ()) -> CallTape:
        """The tape of the step that has just ended."""
        tape, self._tape = self._tape or CallTape(self._model, self._max_bytes), None
        if self._has_shards and through_framework is None:
            through_framework = self._through_fsdp
        tape.through_framework, tape.outside_state = through_framework, state
        tape.needs_peers = through_framework is not None
        if self._depth:
            self._depth = 0
            tape.lose_track("a call of the model had not ended")
        if not SEES_KEYWORDS:
            tape.give_up("that needs torch 2.0 or later")
        return tape

    def close(self) -> None:
        self._hooks.undo()
        self._tape = None

    def _through_fsdp(self, forward_and_loss: Callable[[Any], torch.Tensor]) -> None:
        try:
            forward_and_loss(self._model).backward()
        finally:
            self._model.zero_grad(set_to_none=True)

    def _before(self, model: Any, args: Any, kwargs: Any) -> None:
        if model is not self._model or Tracer.active:  # DataParallel's replicas share the model's hooks
            return
        self._depth += 1
        if self._depth == 1:
            tape = self._tape = self._tape or CallTape(model, self._max_bytes)
            try:
                if is_transformed():
                    tape.lose_track(TRANSFORMED)
                tape.note_call(args, kwargs)
            except Exception as error:
                tape.lose_track(error)

    def _after(self, model: Any, args: Any, output: Any) -> None:
        if model is not self._model or not self._depth:
            return
        self._depth -= 1
        if self._tape and not self._depth:
            try:
                self._tape.note_output(output)
            except Exception as error:
                self._tape.lose_track(error)


def _autocast_state() -> dict[str, torch.dtype]:
    """The autocast dtype of each device type for which it is on."""
    if not torch._C._is_any_autocast_enabled():
        return {}
    if hasattr(torch, "get_autocast_dtype"):
        kinds = [kind for kind in ("cuda", "cpu", "xpu") if torch.is_autocast_enabled(kind)]
        return {kind: torch.get_autocast_dtype(kind) for kind in kinds}
    state = {"cuda": torch.get_autocast_gpu_dtype()} if torch.is_autocast_enabled() else {}
    return {**state, "cpu": torch.get_autocast_cpu_dtype()} if torch.is_autocast_cpu_enabled() else state
