"""The patch inside whole training loops: the stand-in's, megatron-core's and a checkout's."""

import pytest

pytest.register_assert_rewrite("tests.forks.checks")
