"""Watches a replay's backward pass, and finds the autograd node that spoilt a parameter's gradient.

A non-finite gradient that a later node masks out, as ReLU does after a root of 0, blames nobody.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Callable, Iterable

import torch

from .causes import Cause, Scope
from .tensors import flaw


class BackwardTracer:
    def __init__(
        self,
        parameter_cause: Callable[[torch.Tensor, Scope, str, int], Cause],
        found: Callable[[Cause], None],
        resume: Callable[[Scope], None],
        guarded: Callable[..., None],
    ) -> None:
        self._parameter_cause, self._found, self._resume, self._guarded = (
            parameter_cause,
            found,
            resume,
            guarded,
        )
        self._tagged: set[Any] = set()
        self._handles: list[Any] = []
        self._flowing: dict[Any, Cause] = {}  # by the node that a non-finite gradient is on its way to
        self._escaped: Cause | None = None  # reached an input: of a pipeline stage, or of a checkpointed part
        self._scope: Scope | None = None
        self._clock = 0
        self.finished = False  # set at the first finding: nothing later in the pass can be the cause

    def tag(self, tensors: Iterable[torch.Tensor], scope: Scope) -> None:
        """Give `scope` every node behind these tensors that no scope has yet."""
        waiting = [] if self.finished else [tensor.grad_fn for tensor in tensors]
        while waiting:
            node: Any = waiting.pop()
            if node is None or node in self._tagged:
                continue
            self._tagged.add(node)
            if hasattr(node, "variable"):
                self._handles.append(
                    node.variable.register_hook(partial(self._guarded, self._at_leaf, node, scope))
                )
                continue
            waiting += [earlier for earlier, _ in node.next_functions]
            self._handles.append(node.register_hook(partial(self._guarded, self._after_node, node, scope)))
            if _is_custom(node) and hasattr(node, "register_prehook"):
                self._handles.append(node.register_prehook(lambda _: self._resume(scope)))

    def close(self) -> None:
        if self._escaped and not self.finished:
            self._found(self._escaped)
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._tagged.clear()
        self._flowing.clear()

    def _after_node(self, node: Any, scope: Scope, produced: Any, received: Any) -> None:
        if self.finished:
            return
        self._clock += 1
        self._scope = scope
        cause = None
        for (earlier, _), gradient in zip(node.next_functions, produced):
            if earlier is not None and gradient is not None and (value := flaw(gradient)):
                cause = cause or self._cause(node, scope, value, received)
                self._flowing.setdefault(earlier, cause)

    def _cause(self, node: Any, scope: Scope, value: str, received: Any) -> Cause:
        place = "backward" if scope.place == "forward" and "Loss" not in node.name() else "loss"
        if scope.place == "data":
            place = "data"
        if any(gradient is not None and flaw(gradient) for gradient in received):
            return self._flowing.get(node) or Cause(scope, place, value, self._clock)
        if _is_custom(node) and self._escaped:
            cause, self._escaped = self._escaped, None
            return cause
        if scope.seen and scope.seen.scope is not scope:  # 0 * nan: a forward fault that the loss had masked
            return replace(scope.seen, clock=self._clock)
        return Cause(scope, place, value, self._clock, True)

    def _at_leaf(self, node: Any, scope: Scope, gradient: torch.Tensor | None) -> None:
        if self.finished:
            return
        leaf, cause = node.variable, self._flowing.pop(node, None)
        # With Megatron's fused accumulation, autograd gets an uninitialised placeholder.
        if (
            gradient is None
            or getattr(leaf, "grad_added_to_main_grad", False)
            or not (value := flaw(gradient))
        ):
            return
        if isinstance(leaf, torch.nn.Parameter):
            self._found(cause or self._parameter_cause(leaf, self._scope or scope, value, self._clock))
        else:
            self._escaped = self._escaped or cause


def _is_custom(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)
