"""Training runs, each made once and shared by the tests that ask for it."""

import pytest

from repro.rig import run


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """`repro.rig.run` without its `out`, with the fork's arguments as one string. It must end cleanly."""
    finished = {}

    def train(checkout, args="", *, may_fail=False, load=None, **settings):
        words = args.split() + (["--load", load] if load else [])
        key = repr((checkout, words, sorted(settings.items())))
        if key not in finished:
            out = tmp_path_factory.mktemp("run")
            finished[key] = run(checkout, out, args=words, time_limit=90, **settings)
        result = finished[key]
        if "not implemented for 'Half'" in (result.ranks[0].error or ""):
            pytest.skip("this torch has no fp16 kernels for the CPU")
        assert not result.timed_out and (result.ok or may_fail), result.tail()
        return result

    return train
