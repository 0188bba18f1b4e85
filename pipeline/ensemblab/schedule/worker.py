"""Run a task in a process of its own, forked from a server that has imported torch once and never computes.

So a task starts in milliseconds, gives its memory back, and can be killed without harm to another.
"""

import fcntl
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name

from ensemblab.errors import plain_errors
from ensemblab.schedule.placement import Placement, wait_politely

GRACE_SECONDS = 30
SOURCE = Path(__file__).resolve().parents[2]
_STARTING = threading.Lock()  # starting one process reads the exit status of the others


@dataclass(frozen=True, eq=False)
class Task:
    """A call of `function`, given as module:name, in `folder`.

    Tasks of one `kind` cost about the same for each of their `epochs`. `planned` counts the tasks among which the
    cores are shared, finished ones included, so that a resumed task gets as many threads and gives the same bits.
    """

    name: str
    function: str
    arguments: tuple[object, ...]
    folder: Path
    log: Path
    planned: int
    kind: str = ""
    epochs: int = 0
    variables: dict[str, str] = field(default_factory=dict)
    preload: tuple[str, ...] = ()


def launch(task: Task, placement: Placement, driver: Path) -> int:
    """Returns the exit status, negative for a signal. The task stops when nobody holds the lock on `driver`."""
    # Elsewhere, a forked process cannot use the system's libraries, Apple's GPU among them.
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    with _STARTING:
        wait_politely()
        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if SOURCE.name == "pipeline" and paths[0] != str(SOURCE):  # a checkout's server must import this very copy
            os.environ["PYTHONPATH"] = os.pathsep.join([str(SOURCE), *filter(None, paths)])
        # With this, a library that asks for a GPU as it is imported does not start CUDA, which no fork survives.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        # Each worker imports its driver's main module again, which may be the command line's.
        multiprocessing.set_forkserver_preload([*task.preload, "ensemblab.cli.app", "ensemblab.schedule.preload"])
        multiprocessing.current_process().daemon = False  # a Dask worker is one, and a daemon may have no children
        environment = placement.environment({**os.environ, **task.variables})
        process = context.Process(target=_work, args=(task, environment, driver))  # type: ignore[attr-defined]
        process.start()
    multiprocessing.connection.wait([process.sentinel])
    with _STARTING:
        process.join()
        return int(process.exitcode)


def _work(task: Task, environment: dict[str, str], driver: Path) -> None:
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(task.folder)
    with task.log.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True, encoding="utf-8")  # type: ignore[union-attr]
    with plain_errors():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _interrupt_once)
        parent = multiprocessing.parent_process()
        for wait in (lambda: fcntl.flock(driver.open("rb"), fcntl.LOCK_SH), parent and parent.join):
            threading.Thread(target=_stop_after, args=(wait,), daemon=True).start()
        import numpy as np
        import torch

        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
        np.random.seed()  # noqa: NPY002  # or every task would draw the server's numbers
        resolve_name(task.function)(*task.arguments)


def _interrupt_once(*_: object) -> None:
    """Ctrl-C reaches a task twice: from the terminal, and through its driver."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _stop_after(wait: Callable[[], object]) -> None:
    with suppress(FileNotFoundError):  # the driver has ended already
        wait()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)
