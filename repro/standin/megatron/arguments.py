"""The stand-in's command line: a subset of the fork's, with defaults for a tiny model."""

from __future__ import annotations

import argparse
from typing import Any, Callable

import torch

_VALUES = {
    "num-layers": 2,
    "hidden-size": 32,
    "num-attention-heads": 4,
    "seq-length": 16,
    "vocab-size": 127,
    "hidden-dropout": 0.0,
    "micro-batch-size": 1,
    "global-batch-size": 4,
    "train-iters": 8,
    "seed": 1234,
    "lr": 1e-2,
    "min-lr": 1e-3,
    "clip-grad": 1.0,
    "initial-loss-scale": 2.0**32,
    "min-loss-scale": 1.0,
    "loss-scale-window": 1000,
    "hysteresis": 2,
    "log-interval": 1,
    "save-interval": 0,
    "exit-interval": 0,
}


def parse_args(extra_args_provider: Callable[[Any], Any] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="A stand-in for Megatron-DeepSpeed.", allow_abbrev=False)
    for name, default in _VALUES.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--bf16", action="store_true")
    precision.add_argument("--fp16", action="store_true")
    parser.add_argument("--loss-scale", type=float, help="a static scale; without it, fp16's is dynamic")
    parser.add_argument(
        "--never-scale-loss",
        action="store_true",
        help="as the fork does: divide the gradients by a loss scale that was never applied",
    )
    parser.add_argument("--checkpoint-activations", action="store_true")
    parser.add_argument("--log-num-zeros-in-grad", action="store_true")
    for name in ("--save", "--load", "--tensorboard-dir"):
        parser.add_argument(name, metavar="DIR")
    if extra_args_provider is not None:
        parser = extra_args_provider(parser)
    args = parser.parse_args()
    if args.global_batch_size % args.micro_batch_size:
        parser.error("--global-batch-size must be a multiple of --micro-batch-size")

    args.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    args.params_dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
    args.padded_vocab_size = args.vocab_size + 1  # the last token ends a document
    args.rank = args.local_rank = 0
    args.world_size = args.data_parallel_size = 1
    args.tensor_model_parallel_size = args.pipeline_model_parallel_size = 1
    args.deepspeed = args.ds_pipeline_enabled = False
    args.iteration = args.consumed_train_samples = args.consumed_train_tokens = 0
    return args
