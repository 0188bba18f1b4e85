"""What every stage has in common, and the DVC process that runs it."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ensemblab.config.numerics import require_pinned
from ensemblab.errors import plain_errors
from ensemblab.study import Study


@contextmanager
def stage() -> Iterator[Study]:
    with plain_errors():
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, signal.default_int_handler)
        if "DVC_STAGE" in os.environ:
            threading.Thread(target=_stop_with_dvc, args=(child := _below_dvc(), child.ppid()), daemon=True).start()
        require_pinned(study := Study.here())
        yield study


def runs_every_stage(study: Study) -> bool:
    """Whether this is a stage of `dvc repro` or `dvc exp run` without a target. In doubt, it is not."""
    words = psutil.Process(_below_dvc().ppid()).cmdline() if "DVC_STAGE" in os.environ else []
    command = next((index for index, word in enumerate(words) if word in ("repro", "run")), None)
    if command is None or b"frozen:" in (study.root / "dvc.yaml").read_bytes():
        return False
    return all((arg[:1] == "-" or "=" in arg) and arg not in ("-i", "--interactive") for arg in words[command + 1 :])


def _below_dvc() -> psutil.Process:
    child = psutil.Process()
    shell = child.parent()
    between = shell and shell.name() in ("sh", "dash") and shell.cmdline()[1:2] == ["-c"]  # other shells exec
    return shell if between else child


def _stop_with_dvc(child: psutil.Process, dvc: int) -> None:
    """DVC passes no SIGTERM on, and once it is gone nothing would record this stage."""
    with suppress(psutil.NoSuchProcess):
        while child.ppid() == dvc:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
