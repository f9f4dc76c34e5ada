import re
import runpy

import pytest

from repro.processes import ROOT, on_ranks

SKIP = (
    "[logfix] iteration 12: loss is nan (rank 0, micro-batch 0); it arose in the input data; update skipped"
)


def run_example(name):
    if name == "deepspeed_loop":
        from tests.engines.setups import load_deepspeed

        load_deepspeed()
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize("name", ["plain_loop", "deepspeed_loop"])
def test_an_example_skips_its_bad_step_and_learns(name):
    _, (output,) = on_ranks(run_example, 1, name)
    losses = [float(loss) for loss in re.findall(r"\| loss: (\S+)", output)]
    assert SKIP in output and len(losses) == 4 and losses[-1] < losses[0] / 2
