"""A Dask cluster's workers as a pool's slots: admitting them, and noticing their loss."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker

from ensemblab import __version__
from ensemblab.errors import UserError
from ensemblab.schedule.placement import Machine, Placement, this_machine
from ensemblab.schedule.pool import Pool, Slot
from ensemblab.schedule.worker import Task, launch

CENSUS_SECONDS = 2.0
SILENCE_SECONDS = 60.0  # after which a scheduler counts as gone
LIBRARIES = ("torch", "torchvision", "timm", "numpy", "scipy", "pandas", "pillow", "pydantic", "safetensors")


@dataclass(frozen=True)
class Inspection:
    machine: Machine
    versions: dict[str, str]
    sees_study: bool


def versions() -> dict[str, str]:
    found = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}", "ensemblab": __version__}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def inspect(driver: Path, device: str | None) -> Inspection:
    """On a worker. The driver has just made that file, so a copy of the study at the same path lacks it."""
    machine = this_machine(device or os.environ.get("ENSEMBLAB_DEVICE"))
    return Inspection(machine, versions(), os.access(driver, os.R_OK | os.W_OK))


class Cluster:
    """Each task is pinned to one worker, so Dask never runs one again behind the driver's back."""

    def __init__(self, client: Client, pool: Pool, driver: Path) -> None:
        self._client, self._pool, self._driver = client, pool, driver
        self._workers: dict[str, tuple[Slot, asyncio.Future[None]]] = {}  # the future ends when the worker is lost
        self._refused: set[str] = set()
        self._counted = -CENSUS_SECONDS
        self._started = self._announced = False

    async def census(self) -> None:
        """Admit new workers. An unfit one among the first refuses the cluster, and a later one is left idle."""
        if time.monotonic() - self._counted < CENSUS_SECONDS:
            return
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                present = set(await self._client.nthreads())
                new = sorted(present - self._workers.keys() - self._refused)
                question = inspect, self._driver, os.environ.get("ENSEMBLAB_DEVICE")
                answers = await self._client.run(*question, workers=new, on_error="return") if new else {}
        except (OSError, RuntimeError, AttributeError) as error:  # the last from a client that has closed itself
            raise UserError("The Dask scheduler is gone or silent. Start it and run the same command again.") from error
        self._counted, refusals = time.monotonic(), []
        for slot, lost in map(self._workers.pop, self._workers.keys() - present):
            self._pool.slots.remove(slot)
            lost.set_result(None)
        for address, answer in answers.items():
            if isinstance(answer, OSError):  # it left meanwhile
                continue
            if fault := _fault(answer, self._driver):
                self._refused.add(address)
                refusals.append(f"The worker at {address} {fault}.")
            else:
                lost = asyncio.get_running_loop().create_future()
                self._workers[address] = self._pool.add(answer.machine, partial(self._launch, address, lost)), lost
        if refusals and not self._started:
            raise UserError("\n  ".join(["This cluster cannot run the study:", *refusals]))
        for refusal in refusals:
            self._pool.display.say(f"warning: {refusal} It gets no work.")
        if not self._workers and not self._announced:
            self._pool.display.say("Waiting for a worker to join the cluster.")
        self._started, self._announced = self._started or bool(self._workers), not self._workers

    async def _launch(self, address: str, lost: asyncio.Future[None], task: Task, placement: Placement) -> int | None:
        async def status() -> int | None:
            with suppress(KilledWorker, CancelledError, TimeoutError):
                return int(await future)
            return None

        future = self._client.submit(launch, task, placement, self._driver, workers=[address], pure=False)
        ended = asyncio.ensure_future(status())
        try:
            either: list[asyncio.Future[Any]] = [ended, lost]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return ended.result() if ended.done() and not ended.cancelled() else None
        finally:
            ended.cancel()
            future.release()


def _fault(answer: Inspection | Exception, driver: Path) -> str | None:
    if isinstance(answer, UserError):
        return f"cannot take a job: {str(answer).removesuffix('.')}"
    if isinstance(answer, Exception):
        return f"cannot run this ensemblab ({answer!r}). Start it in the same environment"
    if not answer.sees_study:
        return f"cannot read and write {driver.parents[2]}. Share the study's folder with it, at that path"
    theirs = answer.versions
    other = [f"{name} {theirs.get(name)}, not {ours}" for name, ours in versions().items() if theirs.get(name) != ours]
    return f"has {'; '.join(other)}. Start it in the same environment" if other else None


@asynccontextmanager
async def connected(pool: Pool, driver: Path) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Yields the census, which the pool takes between its tasks."""
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    address = str(pool.asked.scheduler)
    try:
        client = await Client(address, asynchronous=True, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"Cannot use the Dask scheduler at {address}: {error}") from error
    try:
        yield Cluster(client, pool, driver).census
    finally:
        with suppress(OSError):
            await client.close(timeout=5)
