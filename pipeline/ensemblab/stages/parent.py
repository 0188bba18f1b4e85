"""The DVC process that runs this stage."""

import os
import re
import signal
import threading
import time
from contextlib import suppress

import psutil


def stop_on_signals() -> None:
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, signal.default_int_handler)


def _below_dvc() -> psutil.Process:
    child = psutil.Process()
    shell = child.parent()
    between = shell and shell.name() in ("sh", "dash") and shell.cmdline()[1:2] == ["-c"]  # other shells exec
    return shell if between else child


def dvc_process() -> psutil.Process:
    return psutil.Process(_below_dvc().ppid())


def dvc_was_given(letter: str, *options: str) -> bool:
    """Whether this is a stage of a DVC command with that short option, or one of these long ones."""
    words = dvc_process().cmdline()[1:] if "DVC_STAGE" in os.environ else []
    return any(word in options or re.fullmatch(rf"-[a-z]*{letter}[a-z]*", word) for word in words)


def tie_to_dvc() -> int:
    """Return DVC's process id, and stop when it goes: it passes no SIGTERM on, and would never record this stage."""
    child = _below_dvc()
    dvc: int = child.ppid()

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while child.ppid() == dvc:
                time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    stop_on_signals()
    threading.Thread(target=watch, daemon=True).start()
    return dvc
