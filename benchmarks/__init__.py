"""Each target, as a ratio beside its peer in one run: `python -m benchmarks`."""
