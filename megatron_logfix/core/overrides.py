"""Replace attributes of other people's objects, and put them back."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any, Callable


class MissingSeam(RuntimeError):
    """A framework is present but lacks something that the patch attaches to."""

    def __init__(self, symbol: str) -> None:
        super().__init__(
            f"megatron_logfix cannot protect this run: it needs {symbol}, which is missing. "
            "docs/forks.md lists what a fork must provide."
        )


def cannot_hold_back(what: str) -> RuntimeError:
    return RuntimeError(
        f"megatron_logfix cannot hold back a bad update with {what}. "
        "Set skip=False (MEGATRON_LOGFIX_SKIP=0) to run without that protection."
    )


def require(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise MissingSeam(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")


def nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a call that must not happen."""


class Overrides:
    """Undone in reverse order, by `undo()` or at the end of a `with` block."""

    def __init__(self) -> None:
        self._undo: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        attributes = owner.__dict__
        if isinstance(owner, type):
            if name in attributes:
                self.on_undo(setattr, owner, name, attributes[name])
            else:
                self.on_undo(delattr, owner, name)
            setattr(owner, name, value)
            return
        # Past __setattr__, which a torch module uses to register things.
        if name in attributes:
            self._undo.append((attributes.__setitem__, (name, attributes[name])))
        else:
            self._undo.append((attributes.pop, (name, None)))
        attributes[name] = value

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of `owner.name(...)` to `wrapper(original, ...)`. Cheap enough for every step."""
        self.set(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def patch(self, owner: type | ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrap` for a whole run: it keeps the signature, and a function's from-imports follow along."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(owner, name, wrapped)
        if isinstance(owner, ModuleType):
            _rebind(original, wrapped)
            self.on_undo(_rebind, wrapped, original)

    def on_undo(self, action: Callable[..., Any], *args: Any) -> None:
        self._undo.append((action, args))

    def undo(self) -> None:
        while self._undo:
            action, args = self._undo.pop()
            action(*args)

    def __enter__(self) -> Overrides:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            names = [name for name, value in list(vars(module).items()) if value is old]
            vars(module).update(dict.fromkeys(names, new))
