"""What runs on a Dask worker. It only hands commands to a warm process, and touches neither DVC nor MLflow."""

import json
import os
import select
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from distributed import get_worker

from ensemblab import __version__
from ensemblab.runner.placement import Machine, Placement, this_machine
from ensemblab.threads import wait_politely

LIBRARIES = ("torch", "torchvision", "timm", "numpy", "scipy", "pandas", "pillow", "pydantic", "safetensors")


@dataclass(frozen=True)
class Order:
    """One stage's commands, to run in `folder` with `variables` on top of the worker's environment."""

    commands: list[str]
    shell: list[str]
    folder: str
    variables: dict[str, str]
    log: str


@dataclass(frozen=True)
class Inspection:
    machine: Machine
    versions: dict[str, str]
    sees_study: bool


def versions() -> dict[str, str]:
    found = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}", "ensemblab": __version__}
    for name in LIBRARIES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "none"
    return found


def inspect(token: str, device: str | None, dask_worker: Any) -> Inspection:
    """`token` is a file that the driver has just made in the study: a copy at the same path lacks it."""
    dask_worker.extensions.setdefault(Path(token).name, Launcher())
    machine = this_machine(device or os.environ.get("ENSEMBLAB_DEVICE"))
    return Inspection(machine, versions(), os.access(token, os.R_OK | os.W_OK))


class Launcher:
    """One driver's warm process on one worker."""

    def __init__(self) -> None:
        self.stopped = False
        self._process: subprocess.Popen[bytes] | None = None
        self._placement: Placement | None = None

    def run(self, order: Order, placement: Placement, abandoned: Callable[[], bool]) -> int | None:
        """The exit status of the first command that fails, or 0. None if the stage never got to give one."""
        if (os.environ | order.variables).get("ENSEMBLAB_DEVICE", "").startswith("cuda:") and placement.gpu:
            order = replace(order, variables=order.variables | {"ENSEMBLAB_DEVICE": "cuda"})  # it sees only that one
        for command in order.commands:
            if self.stopped:
                return None
            process = self._warm(placement)
            assert process.stdin
            assert process.stdout
            with suppress(BrokenPipeError, ValueError):  # it has ended, or `close` was called: the answer says so
                process.stdin.write(json.dumps({**vars(order), "command": command}).encode() + b"\n")
                process.stdin.flush()
            while not select.select([process.stdout], [], [], 0.5)[0]:
                if self.stopped or abandoned():
                    self.close()
            answer = process.stdout.readline()
            if not answer:
                process.wait()
                return None
            if status := int(answer):
                return status
        return 0

    def close(self) -> None:
        """Stop the running command and take no more. Dask calls this too, when the worker closes."""
        self.stopped = True
        self._hang_up()

    def _hang_up(self) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()

    def _warm(self, placement: Placement) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None or placement != self._placement:
            self._hang_up()
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
            self._placement = placement
            wait_politely()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", str(Path(__file__).with_name("warm.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd="/",  # the driver's own may be a sweep's copy, soon deleted
                env={**os.environ, **placement.variables(), "PATH": path},
                start_new_session=True,  # Ctrl-C is for the driver, which stops the jobs in good order
            )
        return self._process


def run_stage(driver: str, order: Order, placement: Placement) -> int | None:
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    launcher: Launcher = worker.extensions.setdefault(driver, Launcher())
    # Dask cannot interrupt a task. It marks it cancelled, as when the driver was killed.
    return launcher.run(order, placement, abandoned=lambda: task.state == "cancelled")


def stop(driver: str, dask_worker: Any) -> None:
    """The closed launcher stays, to turn away a stage that is still on its way."""
    dask_worker.extensions.setdefault(driver, Launcher()).close()
