"""Tasks that take no time, for the pool's tests. A worker imports this, so it imports little."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from ensemblab.schedule.display import Display
from ensemblab.schedule.placement import Resources
from ensemblab.schedule.pool import run_in_pool
from ensemblab.schedule.training import driver_variables
from ensemblab.schedule.worker import Task
from ensemblab.study import Study


def shell(command):
    """$PPID is the task's own process."""
    sys.exit(subprocess.run(["sh", "-c", command], check=False).returncode)


def describe(name):
    import numpy as np
    import torch

    found = {"threads": torch.get_num_threads(), "server": os.getppid(), "cuda": torch.cuda.is_initialized()}
    Path(name).write_text(json.dumps({**os.environ, **found, "draw": np.random.rand()}))  # noqa: NPY002


def until(condition):
    """A shell's loop."""
    return f"for i in $(seq 1200); do {condition} && break; sleep 0.05; done; {condition}"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_tasks(folder, commands, asked=None, planned=None, function="tasks:shell", epochs=None):
    """Each command by its name. Returns the failures."""
    study, epochs = Study.at(Path(folder)), epochs or {}
    tasks = [
        Task(
            name,
            function,
            (command,),
            study.root,
            study.root / "logs" / name,
            planned or len(commands),
            epochs=epochs.get(name, 0),
            variables=driver_variables(study),
        )
        for name, command in commands.items()
    ]

    async def work(pool):
        await asyncio.gather(*map(pool.run, tasks))

    return run_in_pool(study, asked or Resources(jobs=2), Display((t.kind, t.epochs) for t in tasks), work)
