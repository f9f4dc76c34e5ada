"""What a run leaves behind: each rank's exit code, its log, and the truth about each of its steps."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Step:
    """One call of `train_step` on one rank. The fields from `weights` on are None with `inspect=False`."""

    iteration: int
    losses: dict[str, float]  # these three are as `train_step` returned them; empty or None if it raised
    skipped: bool | None
    grad_norm: float | None
    lr: float  # the rest is read off the model and the optimizer, after the step
    cpu_seconds: float
    wall_seconds: float
    engine_norm: float | None  # what a DeepSpeed engine's `get_global_grad_norm()` says
    weights: str | None = None  # hashes
    optimizer: str | None = None  # of the master weights, the moments and the step counts
    rng: str | None = None
    tensors: int | None = None  # how many weight tensors this rank has
    nonfinite_weights: int | None = None  # how many of them hold a NaN or an inf
    nonfinite_state: int | None = None  # the same for the optimizer's tensors


@dataclass(frozen=True)
class Rank:
    exit_code: int  # negative if a signal ended it, as when the rig gave up on it
    log: str
    steps: dict[int, Step]  # by iteration, counted from 1
    error: str | None  # the exception that ended it, as "Type: message"

    @classmethod
    def read(cls, out: Path, rank: int, exit_code: int) -> Rank:
        records = [json.loads(line) for line in truth_path(out, rank).read_text().splitlines()]
        steps = {record["iteration"]: Step(**record) for record in records if "iteration" in record}
        error = next((record["error"] for record in records if "error" in record), None)
        return cls(exit_code, log_path(out, rank).read_text(errors="replace"), steps, error)


@dataclass(frozen=True)
class Result:
    ranks: list[Rank]
    checkpoints: Path
    timed_out: bool

    @property
    def exit_codes(self) -> list[int]:
        return [rank.exit_code for rank in self.ranks]

    @property
    def ok(self) -> bool:
        return not any(self.exit_codes)

    @property
    def log(self) -> str:
        """All that was printed, rank after rank."""
        return "".join(rank.log for rank in self.ranks)

    @property
    def steps(self) -> dict[int, Step]:
        """The steps of the last rank, which has the losses under pipeline parallelism too."""
        return self.ranks[-1].steps

    @property
    def notes(self) -> list[str]:
        """The patch's own lines."""
        return re.findall(r"\[logfix\].*", self.log)

    @property
    def lines(self) -> dict[int, str]:
        """The fork's log line of each iteration that has one."""
        matches = re.finditer(r"^.*\biteration[ =]+(\d+)/.*nan.iterations.*$", self.log, re.MULTILINE)
        return {int(match[1]): match[0] for match in matches}

    def fields(self, iteration: int) -> dict[str, str]:
        """The fields of a log line, in order; `lm_loss=1` and `lm loss: 1` both give {"lm loss": "1"}."""
        pairs = re.findall(r"(?<=\|) *([^|:=]+)[:=] *([^|]*?) *(?=\|)", self.lines[iteration])
        return {name.replace("_", " "): value for name, value in pairs}

    def tail(self, lines: int = 25) -> str:
        """The end of each rank's log, to show when a run goes wrong."""
        return "\n".join(
            "\n".join([f"--- rank {number}, exit code {rank.exit_code}", *rank.log.splitlines()[-lines:]])
            for number, rank in enumerate(self.ranks)
        ) + ("\n--- the run passed its time limit" if self.timed_out else "")


def log_path(out: Path, rank: int) -> Path:
    return out / f"rank{rank}.log"


def truth_path(out: Path, rank: int) -> Path:
    return out / f"rank{rank}.jsonl"
