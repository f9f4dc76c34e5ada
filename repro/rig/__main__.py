"""The rig's command line: one run, then its log lines beside what really happened."""

from __future__ import annotations

import argparse
import sys

from repro.rig import FAULTS, Result, RigError, deepspeed_config, run


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m repro.rig",
        description="Train a tiny GPT for 8 steps on the CPU, with a fork's own unedited loop and a fault.",
        epilog="Whatever follows -- goes to the fork, as in: -- --bf16 --clip-grad 0",
    )
    parser.add_argument("checkout", help="a fork's checkout, or an unpacked megatron-core wheel")
    parser.add_argument("out", help="a new folder, for the logs and the checkpoints")
    parser.add_argument("--patched", action="store_true", help="import megatron_logfix.auto first")
    parser.add_argument("--ranks", type=int, default=1)
    faults = "; ".join(f"{name}: {meaning}" for name, meaning in FAULTS.items())
    parser.add_argument("--fault", choices=FAULTS, default="mask", metavar="FAULT", help=faults)
    parser.add_argument("--fault-step", type=int, default=4)
    parser.add_argument("--fault-rank", type=int, default=0)
    parser.add_argument("--fault-in", default="norm", help="part of the name of the module with the fault")
    parser.add_argument("--lasting", action="store_true", help="repeat the fault at every later step")
    parser.add_argument("--deepspeed", choices=("fp32", "bf16", "fp16"), help="train with DeepSpeed")
    parser.add_argument("--zero", type=int, choices=range(4), help="the ZeRO stage; needs --deepspeed")
    end = argv.index("--") if "--" in argv else len(argv)
    given = vars(parser.parse_args(argv[:end]))
    precision, zero = given.pop("deepspeed"), given.pop("zero")
    if zero is not None and not precision:
        parser.error("--zero needs --deepspeed")
    config = deepspeed_config(precision, zero or 0) if precision else None
    try:
        result = run(**given, deepspeed=config, args=argv[end + 1 :])
    except RigError as error:
        parser.error(str(error))
    _show(result)
    return 0 if result.ok else 1


def _show(result: Result) -> None:
    for line in [*result.lines.values(), *result.notes]:
        print(*line.split())
    for number, rank in enumerate(result.ranks):
        for step in rank.steps.values():
            print(
                f"rank {number} step {step.iteration}: {step.losses}, norm {step.grad_norm}, "
                f"skipped {step.skipped}, weights {step.weights}, non-finite tensors: "
                f"{step.nonfinite_weights} of {step.tensors} weights, {step.nonfinite_state} in the optimizer"
            )
    if not result.ok:
        print(result.tail())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
