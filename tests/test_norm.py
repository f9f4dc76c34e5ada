import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_logfix import grad_norm
from megatron_logfix.core import norm

DTYPES = [torch.float32, torch.float16]
DTYPES += [torch.bfloat16] if hasattr(torch, "linalg") else []  # older releases have no CPU kernels for it
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-4, torch.bfloat16: 1e-4}


def exact(tensors):
    return math.sqrt(sum(float(t.double().pow(2).sum()) for t in tensors))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    shapes=st.lists(st.lists(st.integers(0, 70), max_size=3), min_size=1, max_size=6),
    dtype=st.sampled_from(DTYPES),
    exponent=st.integers(-3, 3),
    scale=st.sampled_from([1.0, 0.5, 1024.0]),
)
def test_any_shapes_match_float64(shapes, dtype, exponent, scale):
    torch.manual_seed(0)
    tensors = [(torch.randn(shape) * 10.0**exponent).to(dtype) for shape in shapes]
    assert float(grad_norm(tensors, scale)) == pytest.approx(exact(tensors) / scale, rel=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", ["even", "a few rows dominate", "one element dominates"])
def test_a_large_tensor_is_accurate(dtype, shape):
    torch.manual_seed(0)
    tensor = torch.randn(8_000_123)
    if shape == "a few rows dominate":
        tensor[5000:9000] *= 1000
    if shape == "one element dominates":
        tensor[77], tensor[78] = 30000, 21000
    tensor = tensor.to(dtype)
    assert float(grad_norm([tensor])) == pytest.approx(exact([tensor]), rel=TOLERANCE[dtype])


def test_equal_values_do_not_drift():
    assert float(grad_norm(torch.full((2**24,), 0.1))) == pytest.approx(0.1 * 2**12, rel=1e-5)


@pytest.mark.parametrize("value", [1e25, 1e-25, 3e38, 1e-40])
@pytest.mark.parametrize("size", [4, 40_000])
def test_extreme_finite_values_stay_finite_and_nonzero(value, size):
    tensor = torch.full((size,), value)
    assert float(grad_norm([tensor])) == pytest.approx(exact([tensor]), rel=1e-5, abs=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [3, 6_000_000])
@pytest.mark.parametrize(
    "values, expected", [([math.inf], "inf"), ([-math.inf], "inf"), ([math.inf, math.nan], "nan")]
)
def test_nan_is_told_from_inf(dtype, size, values, expected):
    tensor = torch.ones(size)
    tensor[: len(values)] = torch.tensor(values)
    assert str(float(grad_norm([torch.ones(5), tensor.to(dtype)]))) == expected


def test_every_layout_counts_each_element_once():
    torch.manual_seed(0)
    big = torch.randn(700, 600)
    sparse = torch.sparse_coo_tensor(torch.tensor([[1, 1, 3]]), torch.tensor([1.0, 2.0, 4.0]), (9,))
    dense = [big.t(), big[::2], big[:, :599], big[:1].expand(700, 600), big.double(), torch.tensor(2.0)]
    result = grad_norm(iter([*dense, None, sparse]))
    assert result.shape == () and float(result) == pytest.approx(exact([*dense, sparse.to_dense()]), rel=1e-6)
    assert float(grad_norm([])) == 0


@pytest.mark.skipif(not hasattr(torch, "profiler"), reason="needs torch.profiler")
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_full_size_copy(dtype):
    tensor = torch.ones(4096, 4096, dtype=dtype).t()
    with torch.profiler.profile(profile_memory=True) as profile:
        grad_norm([tensor])
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < tensor.numel() / 8


@pytest.mark.skipif(not norm._FUSED, reason="this torch has no float64 multi-tensor norm")
def test_the_fused_call_for_cuda_gives_the_same_answer():
    tensors = [torch.full((50,), 1e25), torch.ones(3, 3)]
    assert math.sqrt(norm._fused(tensors)) == pytest.approx(exact(tensors))


@pytest.mark.parametrize("scale", [0, -1, math.nan, math.inf])
def test_a_bad_scale_is_named(scale):
    with pytest.raises(ValueError, match="loss_scale"):
        grad_norm([torch.ones(1)], scale)


def test_parameters_are_not_taken_for_gradients():
    with pytest.raises(TypeError, match="Parameter"):
        grad_norm(torch.nn.Linear(2, 2).parameters())


@pytest.mark.skipif(not hasattr(torch, "set_default_device"), reason="needs torch 2.0")
@pytest.mark.parametrize("sizes, expected", [([], 0), ([2**14], 128)])
def test_the_default_device_plays_no_part(sizes, expected):
    gradients = [torch.ones(size) for size in sizes]
    with torch.device("meta"):
        assert grad_norm(gradients).item() == pytest.approx(expected)
