"""The reproduction: train twice with one seed, without and with the patch, and set the two side by side."""

from __future__ import annotations

import argparse
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from repro.rig import FAULTS, STANDIN, Result, RigError, deepspeed_config, detect, run

BAD_STEP, LAST_STEP = 4, 40
SKIPPED, NAN = "number of skipped iterations", "number of nan iterations"

# The reported set-up is native bf16 with one empty loss mask. Some forks need another to go the same way.
_REPORTED = {"fault": "mask", "args": ["--bf16"]}
_UNCHECKED = {"fault": "forward", "args": ["--bf16", "--no-check-for-nan-in-loss-and-grad"]}
_FP32_ENGINE = {"fault": "mask", "args": ["--clip-grad", "0"], "deepspeed": deepspeed_config("fp32")}
_SET_UPS: dict[str, dict[str, Any]] = {
    "epfllm": {"fault": "mask", "args": ["--bf16", "--clip-grad", "0"]},
    "nvidia": _UNCHECKED,
    "megatron-core": _UNCHECKED,
    "argonne": _FP32_ENGINE,
    "neox": _FP32_ENGINE,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="repro_gradnorm_nan.sh",
        description="Reproduce `grad norm: nan` with no loss and both counters at 0, then train patched.",
        allow_abbrev=False,
    )
    parser.add_argument("--megatron", metavar="CHECKOUT", help="use this fork, unedited, not the stand-in")
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        default=STANDIN.parents[1] / "repro-out",
        help="where to write stock.log and patched.log (default: repro-out/ in the project)",
    )
    # The shell script asks for this first, so that a mistake shows before anything is installed.
    parser.add_argument("--check-arguments", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.megatron == "":
        parser.error("--megatron needs the path of a checkout")
    checkout = given.megatron or STANDIN
    try:
        fork = detect(checkout)
        given.out.mkdir(parents=True, exist_ok=True)
    except RigError as error:
        parser.error(f"--megatron: {error}")
    except OSError as error:
        parser.error(f"--out: cannot make the folder {given.out}: {error.strerror}")
    if given.check_arguments:
        return 0

    set_up = _SET_UPS.get(fork.name, _REPORTED)
    if fork.name == "standin":
        print(
            "Trainer: a stand-in with the seams and faults of Megatron-DeepSpeed; --megatron runs a real fork"
        )
        env = choose_device()
    else:
        print(f"Trainer: {fork.name}, unedited, from {checkout}\nDevice:  CPU, with CUDA and apex faked")
        env = {}
    engine = ", DeepSpeed in fp32" if "deepspeed" in set_up else ""
    print(f"Set-up:  {' '.join(set_up['args'])}{engine}; at iteration {BAD_STEP}, {FAULTS[set_up['fault']]}")

    runs = {}
    for name in ("stock", "patched"):
        with tempfile.TemporaryDirectory() as scratch:
            settings = {**set_up, "args": [*set_up["args"], "--train-iters", LAST_STEP]}
            result = run(
                checkout,
                scratch,
                patched=name == "patched",
                fault_step=BAD_STEP,
                env=env,
                save=False,
                **settings,
            )
        log = given.out / f"{name}.log"
        log.write_text(result.log)
        if not result.ok:
            print(f"{result.tail()}\nFAILED: the {name} run did not finish; see {log}", file=sys.stderr)
            return 1
        runs[name] = result
    show(runs)
    print(f"\nThe full logs are stock.log and patched.log in {given.out}")
    surprises = unmet_expectations(**runs)
    for surprise in surprises:
        print(f"FAILED: expected that {surprise}", file=sys.stderr)
    return 1 if surprises else 0


def choose_device() -> dict[str, str]:
    """Say which device the stand-in will train on, and return the environment that makes it so."""
    import torch

    try:
        torch.ones(2, dtype=torch.bfloat16, device="cuda").sum().item()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA asserts
        print(f"Device:  CPU (torch {torch.__version__})")
        if (
            shutil.which("nvidia-smi")
            and b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
        ):
            print(f"Warning: this machine has a GPU that torch cannot use: {error}", file=sys.stderr)
        return {"CUDA_VISIBLE_DEVICES": ""}
    print(f"Device:  {torch.cuda.get_device_name()} (torch {torch.__version__})")
    return {}


def show(runs: dict[str, Result]) -> None:
    def cells(*values: str) -> str:
        return "{:>13} {:>9} {:>7} {:>3}".format(*values)

    print("", f"{'':9} | " + " | ".join(f"{name:^35}" for name in runs).rstrip(), sep="\n")
    print("iteration", *[cells("lm loss", "grad norm", "skipped", "nan")] * len(runs), sep=" | ")
    for iteration in [*range(BAD_STEP - 2, BAD_STEP + 3), LAST_STEP]:
        logged = [result.fields(iteration) for result in runs.values()]
        row = [
            cells(*(fields.get(key, "(missing)") for key in ("lm loss", "grad norm", SKIPPED, NAN)))
            for fields in logged
        ]
        print(f"{iteration:9}", *row, sep=" | ")
    for name, result in runs.items():
        last = result.steps[LAST_STEP]
        print(f"\n{name}.log:", *result.notes, " ".join(result.lines[BAD_STEP].split()), sep="\n  ")
        print(
            f"  Outcome: {last.nonfinite_weights} of {last.tensors} weight tensors are NaN; "
            f"the final loss is {_loss(result, LAST_STEP):.4f}"
        )


def unmet_expectations(stock: Result, patched: Result) -> list[str]:
    before, after = stock.fields(BAD_STEP), patched.fields(BAD_STEP)
    early = range(1, BAD_STEP)
    expectations = {
        "both runs have the same weights until the bad step": all(
            stock.steps[step].weights == patched.steps[step].weights for step in early
        ),
        "the stock log shows no finite loss at the bad step": before.get("lm loss", "nan").lower() == "nan",
        "the stock log counts nothing": (before[SKIPPED], before[NAN]) == ("0", "0"),
        "the stock run ends with NaN weights": bool(stock.steps[LAST_STEP].nonfinite_weights),
        "the patched log shows a loss and a norm of nan": after.get("lm loss")
        == after.get("grad norm")
        == "nan",
        "the patched log counts one skipped and one nan iteration": (after[SKIPPED], after[NAN])
        == ("1", "1"),
        "the patched run ends with finite weights": not patched.steps[LAST_STEP].nonfinite_weights,
        "the patched run goes on learning": _loss(patched, LAST_STEP) < _loss(patched, BAD_STEP - 1),
    }
    return [expectation for expectation, met in expectations.items() if not met]


def _loss(result: Result, iteration: int) -> float:
    return next(iter(result.steps[iteration].losses.values()), math.nan)


if __name__ == "__main__":
    sys.exit(main())
