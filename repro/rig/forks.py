"""How the forks differ, and how to tell which of them a folder holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

_HERE = Path(__file__).resolve().parent
STANDIN = _HERE.parent / "standin"


class RigError(ValueError):
    """The rig cannot run what it was asked to."""


@dataclass(frozen=True)
class Fork:
    name: str
    marks: tuple[str, ...]  # files that this fork has, and that no fork later in the table has all of
    script: str = "pretrain_gpt.py"
    training: str = "megatron.training"  # the module that holds `train_step`
    random: str = "megatron.core.tensor_parallel.random"  # the module that tracks the device's random state
    flags: str = ""  # what it needs on a CPU, beyond the rig's defaults
    deepspeed: bool = False  # it imports DeepSpeed, and can train with it
    core: bool = False  # built on a current megatron-core: no apex, and its dataset makes the loss mask


_UNFUSED = """--max-position-embeddings 16 --lr-decay-style linear --eval-iters 0 --eval-interval 1000000
    --num-workers 0 --eod-mask-loss --attention-dropout 0 --distributed-backend gloo"""
_MEGATRON = f"{_UNFUSED} --no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion"
_LATER = f"{_MEGATRON} --no-gradient-accumulation-fusion --no-persist-layer-norm"
_NULL_TOKENIZER = f"{_LATER} --tokenizer-type NullTokenizer"
_VOCABULARY = "--vocab-file vocab.json --merge-file merges.txt"

_NVIDIA = Fork(
    "nvidia",
    ("megatron/training/training.py", "pretrain_gpt.py"),
    training="megatron.training.training",
    flags=f"{_NULL_TOKENIZER} --transformer-impl local --no-one-logger --no-rope-fusion --ckpt-format torch",
    core=True,
)

FORKS = (
    _NVIDIA,
    replace(
        _NVIDIA, name="megatron-core", marks=_NVIDIA.marks[:1], script=str(_HERE / "wheel_pretrain_gpt.py")
    ),
    Fork(
        "neox",
        ("megatron/neox_arguments/arguments.py", "train.py"),
        script="train.py",
        random="deepspeed.runtime.activation_checkpointing.checkpointing",
        flags=f"{_UNFUSED} --tokenizer-type CharLevelTokenizer --data-path unused --warmup 0.0",
        deepspeed=True,
    ),
    Fork(
        "argonne",
        ("megatron/training_log.py", "pretrain_gpt_alcf.py"),
        script="pretrain_gpt_alcf.py",
        flags=_NULL_TOKENIZER,
        deepspeed=True,
    ),
    Fork(
        "epfllm",
        ("megatron/wandb_logger.py", "finetune.py"),
        script="finetune.py",
        flags=f"{_LATER} {_VOCABULARY}",
    ),
    Fork(
        "bigscience",
        ("megatron/mpu/random.py", "pretrain_prefix_lm.py", "pretrain_gpt.py"),
        random="megatron.mpu.random",
        flags=f"{_MEGATRON} {_VOCABULARY}",
        deepspeed=True,
    ),
    Fork(
        "deepspeedai",
        ("megatron/core/tensor_parallel/random.py", "examples_deepspeed", "pretrain_gpt.py"),
        flags=_NULL_TOKENIZER,
        deepspeed=True,
    ),
    Fork("standin", ("megatron/grad_scaler.py", "pretrain_gpt.py"), random=""),
)


def detect(checkout: str | Path) -> Fork:
    """The fork whose checkout, or unpacked megatron-core wheel, is in this folder."""
    folder = Path(checkout)
    if not folder.is_dir():
        raise RigError(f"{checkout} is not a folder")
    if not (folder / "megatron").is_dir():
        raise RigError(f"{checkout} has no megatron/ folder: give the top of a Megatron checkout")
    for fork in FORKS:
        if all((folder / mark).exists() for mark in fork.marks):
            return fork
    known = ", ".join(fork.name for fork in FORKS if fork.name != "standin")
    raise RigError(f"{checkout} has a megatron/ folder, but is none of the forks that the rig knows: {known}")
