"""What DeepSpeed, from 0.10.1 on, needs to train on a CPU over gloo with a current torch."""

from __future__ import annotations

import functools
import logging
import os
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy
import torch
from packaging.version import Version

from repro.rig.stubs import IdleStream, nothing, stub_module


@functools.lru_cache(maxsize=None)
def prepare() -> None:
    """Import DeepSpeed, ready for the CPU. Call it before anything else imports DeepSpeed.

    Nothing is compiled, so give `deepspeed.initialize` a torch optimizer. DeepSpeed's arithmetic, its
    overflow checks and its norms stay as they are.
    """
    os.environ["DS_ACCELERATOR"] = "cpu"
    release = Version(version("deepspeed"))
    _restore_removed_names()
    if release < Version("0.14"):
        # These releases insist on Intel's packages for the CPU; over gloo they never call them.
        stub_module("intel_extension_for_pytorch")
        stub_module("oneccl_bindings_for_pytorch")

    import deepspeed

    # The shared-memory all-reduce is a C++ build of 40 s.
    vars(import_module("deepspeed.comm.torch"))["build_shm_op"] = nothing
    accelerator = type(deepspeed.accelerator.get_accelerator())
    accelerator.communication_backend_name = lambda self: "gloo"
    accelerator.current_device = lambda self: "cpu"
    accelerator.device_count = lambda self: int(os.environ.get("WORLD_SIZE", 1))
    accelerator.is_fp16_supported = lambda self: True
    accelerator.supported_dtypes = lambda self: [torch.float32, torch.bfloat16, torch.float16]
    if release < Version("0.14"):
        _lend_streams(accelerator)
        _bucket_by_dtype()
    _step_without_autograd()


def _restore_removed_names() -> None:
    """Old releases import names that torch and NumPy have since dropped."""
    elastic = vars(import_module("torch.distributed.elastic.agent.server.api"))
    elastic.setdefault("log", logging.getLogger("torch.distributed.elastic"))
    elastic.setdefault("_get_socket_with_port", nothing)
    vars(numpy).setdefault("BUFSIZE", 8192)


def _lend_streams(accelerator: Any) -> None:
    """Old releases use streams and events without asking whether the device has any."""
    accelerator.Stream = accelerator.Event = IdleStream
    accelerator.current_stream = accelerator.default_stream = IdleStream
    torch.Tensor.record_stream = nothing  # type: ignore[method-assign]


def _bucket_by_dtype() -> None:
    """Old releases sort gradients by names like `torch.cpu.FloatTensor`, which no tensor has.

    Every bucket then stays empty, and ZeRO 1 reduces nothing without a word.
    """

    def buckets(tensors: list[Any]) -> list[tuple[torch.dtype, list[Any]]]:
        groups: dict[torch.dtype, list[Any]] = {}
        for tensor in tensors:
            groups.setdefault(tensor.dtype, []).append(tensor)
        return list(groups.items())

    zero = vars(import_module("deepspeed.runtime.zero.stage_1_and_2"))
    zero["split_half_float_double"] = lambda tensors: [group for _, group in buckets(tensors)]
    engine = vars(import_module("deepspeed.runtime.engine"))
    # Once it goes by dtype, this function also returns another shape.
    if "torch.{}.FloatTensor" in engine["split_half_float_double_sparse"].__code__.co_consts:
        engine["split_half_float_double_sparse"] = buckets


def _step_without_autograd() -> None:
    """On 0.18.9, ZeRO 1 and 2 gather into views that track gradients, which gloo refuses."""
    zero = import_module("deepspeed.runtime.zero.stage_1_and_2").DeepSpeedZeroOptimizer
    zero.step = torch.no_grad()(zero.step)
