"""Runs an unedited Megatron fork's own training loop on the CPU, with a fault, and records the truth."""

from repro.rig.forks import STANDIN, Fork, RigError, detect
from repro.rig.job import FAULTS, deepspeed_config
from repro.rig.launch import run
from repro.rig.result import Rank, Result, Step

__all__ = [
    "FAULTS",
    "STANDIN",
    "Fork",
    "Rank",
    "Result",
    "RigError",
    "Step",
    "deepspeed_config",
    "detect",
    "run",
]
