import os

import pytest

OLD_RELEASES = [path for path in os.environ.get("DEEPSPEED_PATHS", "").split(os.pathsep) if path]


@pytest.fixture(params=[None, *OLD_RELEASES], ids=lambda path: os.path.basename(path or "installed"))
def release(request):
    """A folder that holds a DeepSpeed release, or None for the installed one."""
    return request.param
