"""What the forward and backward tracers know about a place, and about a non-finite value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Scope:
    """One call of a module, or the code before the model ("data") or after it ("loss")."""

    place: str
    name: str | None
    micro_batch: int
    stage: tuple[int, int]  # the model chunk, then the pipeline rank
    module: Any = None
    seen: Cause | None = None  # of the first non-finite value that came in or arose here


@dataclass(eq=False)
class Cause:
    scope: Scope
    place: str  # as in `Origin`
    value: str
    clock: int
    seen_happen: bool = False  # False if the value was only found afterwards, as when another rank sent it
    scalar: bool = False
    weight: str | None = None


# A -inf that was written on purpose, as in an attention mask. Whoever turns it into a NaN is the cause.
DELIBERATE = Cause(Scope("data", None, 0, (0, 0)), "data", "-inf", 0)
