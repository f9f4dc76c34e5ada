import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_logfix.core.line import corrected, new_line
from megatron_logfix.core.ranks import to_floats
from megatron_logfix.core.step import Step
from megatron_logfix.core.window import Window

COUNTERS = "number of skipped iterations:   0 | number of nan iterations:   0 |"


def window_of(*steps):
    window = Window()
    for step, losses in steps:
        window.add(step, losses)
    return window


def fields(line):
    return {
        name.strip(): value.strip()
        for name, _, value in (cell.partition(":") for cell in line.split("|")[1:-1])
    }


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.floats(-1e6, 1e6, width=32) | st.sampled_from([math.nan, math.inf, 0.0]),
            st.floats(0, 1e30) | st.sampled_from([math.nan, math.inf]),
            st.booleans(),
            st.sampled_from([float, torch.tensor, lambda value: torch.tensor([value])]),
        ),
        min_size=1,
        max_size=6,
    )
)
def test_the_line_tells_the_truth_about_any_window(steps):
    window = window_of(
        *[
            (Step(1, norm, 1.0, "nonfinite" if skipped else None), {"loss": kind(loss)})
            for loss, norm, skipped, kind in steps
        ]
    )
    shown = fields(new_line(window))
    finite = [loss for loss, *_ in steps if math.isfinite(loss)]
    if finite:
        assert float(shown["loss"]) == pytest.approx(sum(finite) / len(finite), rel=1e-6)
    else:
        assert shown["loss"] == ("nan" if any(math.isnan(loss) for loss, *_ in steps) else "inf")
    norm = steps[-1][1]
    assert float(shown["grad norm"]) == pytest.approx(norm, rel=1e-3, abs=6e-4, nan_ok=True)
    assert (float(shown["grad norm"]) == 0) == (norm == 0)
    assert int(shown["number of skipped iterations"]) == sum(skipped for _, _, skipped, _ in steps)
    assert int(shown["number of nan iterations"]) == sum(
        not math.isfinite(loss + norm) for loss, norm, *_ in steps
    )


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.floats(-6e4, 6e4) | st.sampled_from([math.nan, math.inf]),
            st.sampled_from([None, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64]),
            st.sampled_from([(), (), (1,), (1, 1)]),
        ),
        max_size=4,
    )
)
def test_numbers_of_any_mix_of_types_are_read_exactly(numbers):
    values = [
        n if dtype is None else torch.tensor(n, dtype=torch.float64).to(dtype).view(shape)
        for n, dtype, shape in numbers
    ]
    assert repr(to_floats(values)) == repr([float(value) for value in values])


def test_a_true_line_keeps_every_character():
    line = f" [1:01] iteration 1/ 9 | lm loss: 2.500001E+00 | grad norm: 0.12346 | {COUNTERS} x: 1 |"
    assert corrected(line, window_of((Step(1, 0.123456), {"lm loss": 2.5})), {}) == line


def test_dropped_losses_return_to_their_places():
    line = f" iteration 1/ 9 | batch: 4 | b: 2.0 | loss scale: 1.0 | actual seqlen: 8 | {COUNTERS}"
    window = window_of((Step(1, 2.0), {"a": math.nan, "b": 2.0, "c": -1.0}))
    shown = fields(corrected(line, window, {"router loss": 0.0}))
    assert list(shown)[:8] == [
        "batch",
        "a",
        "b",
        "c",
        "router loss",
        "loss scale",
        "grad norm",
        "actual seqlen",
    ]
    assert (shown["a"], shown["c"], shown["number of nan iterations"]) == ("nan", "-1.000000E+00", "1")


def test_a_line_of_key_equals_value_keeps_its_style():
    line = " iteration= 4/ 8 | loss_scale=0.0 | number_of_skipped_iterations=0 | number_of_nan_iterations=0 |"
    assert corrected(line, window_of((Step(4, 2e-5, 2**-6, "spike"), {"lm loss": 1.5})), {}) == (
        " iteration= 4/ 8 | lm loss=1.500000 | loss_scale=1.562E-02 | grad_norm=2.000E-05 |"
        " number_of_skipped_iterations=  1 | number_of_nan_iterations=0 |"
    )


def test_a_loss_tensor_that_is_reused_is_read_as_it_was():
    loss = torch.tensor(1.0)
    window = window_of((Step(1, 1.0), {"loss": loss}))
    loss.fill_(3.0)
    window.add(Step(2, 1.0), {"loss": loss})
    assert float(fields(new_line(window))["loss"]) == 2
