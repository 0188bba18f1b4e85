"""The Dask workers that stages run on: admitting them, placing a stage on each, and noticing their loss."""

import logging
import os
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import dask
from distributed import Client, Future, KilledWorker, LocalCluster

from ensemblab.errors import UserError
from ensemblab.runner import worker
from ensemblab.runner.placement import (
    Machine,
    Placement,
    Resources,
    check_device,
    chosen_threads,
    local_jobs,
    next_gpu,
    this_machine,
)
from ensemblab.study import Study

LOOPBACK = "127.0.0.1"
CENSUS_SECONDS = 2.0
SILENCE_SECONDS = 60.0  # after which a scheduler counts as gone
REST_SECONDS = 10.0  # for a worker that lost a stage: it is probably closing, and would lose the next at once
# No status, or the ways in which a process ends on one SIGTERM or two: its node is being taken away.
PREEMPTED = (None, 130, 128 + signal.SIGTERM, -signal.SIGTERM, -signal.SIGINT)
# Dask always opens an HTTP port beside each server. Without routes it serves nothing.
LOCAL_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.worker-ttl": None,  # a suspended laptop has lost no worker
    "distributed.admin.tick.limit": "1h",
    # Dask's watch on itself would take a few percent of a core from the jobs.
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "60s",
}


@dataclass
class Slot:
    """An admitted worker. It runs one stage at a time."""

    machine: Machine
    gpu: str | None
    future: "Future[int | None] | None" = None
    ticket: object = None
    rests_until: float = 0.0

    @property
    def device(self) -> tuple[Machine, str | None]:
        return self.machine, self.gpu


@dataclass
class Pool:
    """Each stage is pinned to one worker, so Dask never runs one again behind the driver's back."""

    client: Client
    token: Path
    asked: Resources
    say: Callable[[str], None]
    slots: dict[str, Slot] = field(default_factory=dict)
    _refused: set[str] = field(default_factory=set)
    _wake: SimpleQueue[object] = field(default_factory=SimpleQueue)
    _counted: float = 0.0
    _started: bool = False
    _present: set[str] = field(default_factory=set)

    @property
    def busy(self) -> int:
        return sum(slot.future is not None for slot in self.slots.values())

    @property
    def has_room(self) -> bool:
        return self._free() is not None and self.busy < (self.asked.jobs or len(self.slots))

    def submit(self, ticket: object, order: worker.Order) -> None:
        """`collect` gives `ticket` back with the stage's exit status."""
        address = self._free()
        assert address is not None
        slot = self.slots[address]
        sharers = min(len(self._on(slot.machine)), self.asked.jobs or len(self.slots))
        placement = Placement(chosen_threads(self.asked) or max(1, slot.machine.cores // sharers), slot.gpu)
        slot.ticket = ticket
        slot.future = self.client.submit(
            worker.run_stage, self.token.name, order, placement, workers=[address], pure=False
        )
        slot.future.add_done_callback(self._wake.put)

    def collect(self, timeout: float) -> list[tuple[Any, int | None]]:
        """The stages that have ended, waiting up to `timeout` for one. A lost one has None for its status."""
        with suppress(Empty):
            self._wake.get(timeout=timeout)
        if time.monotonic() - self._counted > CENSUS_SECONDS:
            self.census()
        ended = []
        for address, slot in list(self.slots.items()):
            if slot.future and (slot.future.done() or address not in self._present):
                status = _status(slot.future)
                ended.append((slot.ticket, status))
                slot.future.release()
                slot.future = None
                if status in PREEMPTED:
                    slot.rests_until = time.monotonic() + REST_SECONDS
            if address not in self._present:
                del self.slots[address]
        return ended

    def census(self) -> None:
        """Admit new workers. An unfit one among the first refuses the cluster, and a later one is left idle."""
        try:
            self._present = set(self.client.nthreads(callback_timeout=SILENCE_SECONDS))
        except (OSError, RuntimeError, AttributeError) as error:  # the last from a client that has closed itself
            raise UserError("The Dask scheduler is gone or silent. Start it and run the same command again.") from error
        self._counted = time.monotonic()
        new = sorted(self._present - self.slots.keys() - self._refused)
        found = self._ask(new, worker.inspect, str(self.token), os.environ.get("ENSEMBLAB_DEVICE"))
        ours, refusals = worker.versions(), []
        for address, inspection in found.items():
            if isinstance(inspection, OSError):  # it left meanwhile; the next census will tell
                continue
            if fault := _fault(inspection, ours, self.token):
                self._refused.add(address)
                refusals.append(f"The worker at {address} {fault}.")
            else:
                machine = inspection.machine
                self.slots[address] = Slot(machine, next_gpu(machine, [slot.gpu for slot in self._on(machine)]))
        if refusals and not self._started:
            raise UserError("\n  ".join(["This cluster cannot run the study:", *refusals]))
        self._started = self._started or bool(self.slots)
        for refusal in refusals:
            self.say(f"warning: {refusal} It gets no work.")

    def stop(self) -> None:
        """Ask every stage to end. `collect` still reports them."""
        if self.client.status == "running":
            self._ask(list(self.slots), worker.stop, self.token.name)

    def _ask(self, workers: list[str], question: Callable[..., Any], *arguments: object) -> dict[str, Any]:
        """Each worker's answer or exception. There are none from a cluster that is silent."""
        if workers:
            with suppress(OSError):
                options: dict[str, Any] = {"on_error": "return", "callback_timeout": SILENCE_SECONDS}
                return dict(self.client.run(question, *arguments, workers=workers, **options))
        return {}

    def _on(self, machine: Machine) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.machine == machine]

    def _free(self) -> str | None:
        """The idle worker whose GPU, or else machine, is the least busy."""
        now = time.monotonic()
        busy = [slot.device for slot in self.slots.values() if slot.future]
        idle = [address for address, slot in self.slots.items() if not slot.future and slot.rests_until <= now]
        return min(idle, key=lambda address: busy.count(self.slots[address].device), default=None)


def _status(future: "Future[int | None]") -> int | None:
    if not future.done() or future.cancelled():
        return None
    try:
        status: int | None = future.result(timeout=10)
    except (KilledWorker, TimeoutError, CancelledError):
        return None
    return status


def _fault(inspection: worker.Inspection | Exception, ours: dict[str, str], token: Path) -> str | None:
    if isinstance(inspection, UserError):
        return f"cannot take a job: {str(inspection).removesuffix('.')}"
    if isinstance(inspection, Exception):
        return f"cannot run this ensemblab ({inspection!r}). Start it in the same environment"
    if not inspection.sees_study:
        return f"cannot read and write {token.parents[2]}. Share the study's folder with it, at that path"
    other = [
        f"{name} {inspection.versions.get(name)}, not {ours[name]}"
        for name in ours
        if inspection.versions.get(name) != ours[name]
    ]
    return f"has {'; '.join(other)}. Start it in the same environment" if other else None


@contextmanager
def open_pool(study: Study, asked: Resources, say: Callable[[str], None]) -> Iterator[Pool]:
    check_device(os.environ.get("ENSEMBLAB_DEVICE"))
    token = study.state / "drivers" / f"ensemblab-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        client = stack.enter_context(_connect(asked.scheduler) if asked.scheduler else _local_client(asked))
        token.parent.mkdir(parents=True, exist_ok=True)
        token.touch()
        stack.callback(token.unlink, missing_ok=True)
        pool = Pool(client, token, asked, say)
        pool.census()
        stack.callback(pool.stop)
        yield pool


def _connect(address: str) -> Client:
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    if address.partition("://")[0] not in (address, "tcp", "tls"):
        raise UserError(f"--scheduler takes tcp://HOST:PORT or tls://HOST:PORT, not {address}")
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"Cannot use the Dask scheduler at {address}: {error}") from error


@contextmanager
def _local_client(asked: Resources) -> Iterator[Client]:
    """The workers are threads of this process, since each only waits for its own warm process."""
    jobs = local_jobs(asked, this_machine(os.environ.get("ENSEMBLAB_DEVICE")))
    with (
        dask.config.set(LOCAL_SETTINGS),
        LocalCluster(
            n_workers=jobs,
            threads_per_worker=1,
            processes=False,
            # With any other protocol or no host, Dask finds its own address by a route to the internet.
            protocol="tcp://",
            host=LOOPBACK,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
