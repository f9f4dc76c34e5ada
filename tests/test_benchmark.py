"""The benchmark's arithmetic. Its timings are never tested."""

from benchmarks.timing import overhead


def test_the_overhead_is_found_under_a_drifting_step_time():
    times = [0.010 + index * 1e-5 + index % 2 * 50e-6 for index in range(40)]
    assert "added     50 +- 0 us, 1.005x" in overhead(times)
