"""Run a function on real processes, joined over loopback. For the tests and the benchmark."""

from __future__ import annotations

import datetime
import faulthandler
import importlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

ROOT = Path(__file__).resolve().parent.parent


def on_ranks(
    function: Callable[..., Any],
    ranks: int,
    *args: Any,
    path: str | None = None,
    backend: str = "gloo",
    limit: float = 240,
) -> tuple[list[Any], list[str]]:
    """Each rank's JSON result and output. `path` goes first on their import path."""
    with tempfile.TemporaryDirectory() as folder:
        env = dict(os.environ, WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks), OMP_NUM_THREADS="1")
        env.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [path, str(ROOT)]))
        target = [function.__module__, function.__name__, json.dumps(args)]
        command = [sys.executable, "-m", __name__, backend, folder, *target]
        logs = [Path(folder, f"{rank}.log") for rank in range(ranks)]
        processes = []
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                own = dict(env, RANK=str(rank), LOCAL_RANK=str(rank))
                processes.append(subprocess.Popen(command, env=own, cwd=folder, stdout=output, stderr=output))
        deadline = time.monotonic() + limit
        while (
            None in (codes := [p.poll() for p in processes])
            and not any(codes)
            and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        for process in processes:
            process.send_signal(signal.SIGABRT)  # one that is still running prints where it was
            process.wait()
        outputs = [log.read_text() for log in logs]
        assert codes == [0] * ranks, f"exit codes {codes}\n" + "\n---\n".join(
            text[-3000:] for text in outputs
        )
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)], outputs


def _main(backend: str, folder: str, module: str, name: str, args: str) -> None:
    import torch.distributed as dist

    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    result = getattr(importlib.import_module(module), name)(*json.loads(args))
    Path(folder, f"{rank}.json").write_text(json.dumps(result))
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads can abort an orderly shutdown


if __name__ == "__main__":
    _main(*sys.argv[1:])
