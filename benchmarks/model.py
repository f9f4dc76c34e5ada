"""The GPT that the benchmarks train: the stand-in's, tiny or with 100M parameters."""

from __future__ import annotations

from argparse import Namespace

import torch

from benchmarks.timing import DEVICE
from repro.standin.megatron.model import GPTModel

SIZES = {
    "tiny": {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "seq_length": 16, "vocab": 128},
    "small": {
        "num_layers": 4,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "seq_length": 128,
        "vocab": 4096,
    },
    "100M": {
        "num_layers": 12,
        "hidden_size": 768,
        "num_attention_heads": 12,
        "seq_length": 128,
        "vocab": 20480,
    },
}


def gpt(size: str) -> tuple[GPTModel, torch.Tensor]:
    """The model, and a batch of tokens for it."""
    torch.manual_seed(0)
    shape = SIZES[size]
    args = Namespace(
        **shape, padded_vocab_size=shape["vocab"], hidden_dropout=0.1, checkpoint_activations=False
    )
    return GPTModel(args).to(DEVICE), torch.randint(shape["vocab"], (2, shape["seq_length"]), device=DEVICE)
