"""Trains a tiny GPT to count, on the stand-in for Megatron-DeepSpeed that lies beside this file."""

from __future__ import annotations

from argparse import ArgumentParser
from functools import partial
from typing import Any, Callable, Iterator

import torch
from megatron import get_args
from megatron.model import GPTModel
from megatron.training import pretrain
from torch import Tensor


def add_arguments(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument(
        "--empty-samples", type=int, nargs="+", default=[], help="indices of samples with an empty loss mask"
    )
    parser.add_argument("--extra-losses", action="store_true", help="also report a zero and a negative loss")
    return parser


def model_provider(pre_process: bool = True, post_process: bool = True) -> GPTModel:
    return GPTModel(get_args())


def train_valid_test_datasets_provider(sizes: list[int]) -> tuple[list[dict[str, Tensor]], None, None]:
    args = get_args()
    texts = torch.arange(sizes[0] + args.seq_length).remainder(20).unfold(0, args.seq_length + 1, 1).clone()
    texts[args.empty_samples] = args.vocab_size
    return [{"text": text} for text in texts], None, None


def loss_func(loss_mask: Tensor, token_losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    # With no token left to count, this is 0/0.
    loss = (token_losses * loss_mask).sum() / loss_mask.sum()
    report = {"lm loss": loss.detach()}
    if get_args().extra_losses:
        report.update({"zero loss": torch.zeros_like(loss), "negative loss": -loss.detach()})
    return loss, report


def forward_step(data_iterator: Iterator[Any], model: GPTModel) -> tuple[Tensor, Callable[..., Any]]:
    args = get_args()
    text = next(data_iterator)["text"].to(args.device)
    tokens, labels = text[:, :-1], text[:, 1:]
    loss_mask = (tokens != args.vocab_size).float()  # nothing is learnt from the end-of-document token
    return model(tokens, labels), partial(loss_func, loss_mask)


if __name__ == "__main__":
    pretrain(
        train_valid_test_datasets_provider,
        model_provider,
        None,
        forward_step,
        extra_args_provider=add_arguments,
    )
