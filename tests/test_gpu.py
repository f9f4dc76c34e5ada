"""What differs on CUDA: the fused norm, real host syncs, and the device's random state."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

from megatron_logfix import Guard, grad_norm
from tests.test_norm import exact

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@contextlib.contextmanager
def syncs():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


@pytest.mark.parametrize(
    "dtype, size", [(torch.float32, 1e25), (torch.float32, 1e-25), (torch.bfloat16, 1), (torch.float16, 100)]
)
def test_the_norm_is_accurate_and_does_not_sync(dtype, size):
    tensors = [(torch.randn(count, device="cuda") * size).to(dtype) for count in (3, 768, 30_000_001)]
    with syncs() as found:
        norm = grad_norm(tensors)
    assert norm.is_cuda and not found and float(norm) == pytest.approx(exact(tensors), rel=1e-5, abs=0)


def test_the_norm_is_a_few_launches():
    tensors = [torch.ones(100, device="cuda") for _ in range(500)]
    with torch.profiler.profile() as profile:
        grad_norm(tensors)
    assert 0 < sum("LaunchKernel" in event.name for event in profile.events()) < 50


def test_a_guarded_step_syncs_once_and_a_bad_one_is_located():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 1)).cuda()
    guard = Guard(
        model, torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(init_scale=8.0), max_norm=0.1
    )
    x = torch.randn(64, 8, device="cuda")

    def train():
        with torch.autocast("cuda"):
            loss = model(x).float().square().mean()
        guard.scaler.scale(loss).backward()
        return guard.step(loss)

    train()
    with syncs() as found:
        assert not train().skipped
    assert len(found) == 1
    seen = []
    model[1].register_forward_hook(lambda module, args, output: (seen.append(output), output.log())[1])
    assert train().origin.module == "1" and torch.equal(*seen)
