"""Run tasks on this machine's cores or GPUs, or on a Dask cluster's, the longest first."""

import asyncio
import errno
import os
import signal
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ensemblab.errors import DISK_FULL, OUT_OF_MEMORY, UserError
from ensemblab.schedule.display import Display
from ensemblab.schedule.placement import Machine, Placement, Resources, check_device, local_jobs, this_machine
from ensemblab.schedule.sharing import MOST, Sharing
from ensemblab.schedule.worker import Task, launch
from ensemblab.study import Study

ATTEMPTS = 5
HEADWAY_SECONDS = 600  # an attempt this long has saved work, so a long job may outlive any number of short-lived nodes
REST_SECONDS = 10.0  # for a cluster's worker that lost a task: it is probably closing, and would lose the next at once
# No status, or the ways in which a process ends on SIGTERM: its node is being taken away.
PREEMPTED = (None, 130, -signal.SIGTERM, -signal.SIGINT)
Launch = Callable[[Task, Placement], Awaitable[int | None]]


@dataclass(eq=False)
class Slot:
    """Runs one task at a time."""

    machine: Machine
    gpu: str | None
    launch: Launch
    task: Task | None = None
    rests_until: float = 0.0


class Pool:
    """`failures` has the message of each task that failed."""

    def __init__(self, asked: Resources, display: Display) -> None:
        self.asked, self.display = asked, display
        self.slots: list[Slot] = []
        self.failures: dict[str, str] = {}
        self._waiting: dict[Task, asyncio.Future[Slot]] = {}
        self._sharing: dict[tuple[str, str], Sharing] = {}  # by GPU and kind of task, where the user left that to us
        self._wake = asyncio.Event()

    def add(self, machine: Machine, launch: Launch) -> Slot:
        """On the machine's GPU that has the fewest slots so far."""
        taken = [slot.gpu for slot in self.slots if slot.machine == machine]
        self.slots.append(slot := Slot(machine, min(machine.gpus, key=taken.count, default=None), launch))
        return slot

    async def run(self, task: Task) -> bool:
        """Whether it succeeded. One that is stopped from outside, or lost with its worker, starts again."""
        attempts = 0
        while True:
            self._waiting[task] = asyncio.get_running_loop().create_future()
            self._wake.set()
            slot = await self._waiting[task]
            self.display.started(task)
            started, status = time.monotonic(), await slot.launch(task, self._placement(slot, task))
            message, sharing = self.display.ended(task, status == 0), self._sharing_of(slot, task)
            slot.task = None
            self._wake.set()
            attempts = 1 if time.monotonic() - started > HEADWAY_SECONDS else attempts + 1
            if status == 0:
                return True
            if status in PREEMPTED and attempts < ATTEMPTS:
                slot.rests_until = time.monotonic() + REST_SECONDS * bool(self.asked.scheduler)
                self.display.say(f"{task.name}: its worker went away or it was stopped, so it starts again")
            elif message == OUT_OF_MEMORY and sharing and sharing.was_shared and attempts == 1:
                sharing.stop()
                self.display.say(f"{task.name}: out of memory beside other jobs, so it goes on alone")
            else:
                self.failures[task.name] = f"{message or _cause(status, task.log)} (log: {task.log})"
                self.display.say(f"{task.name} failed: {self.failures[task.name]}")
                return False

    async def serve(self, work: Coroutine[Any, Any, None], census: Callable[[], Awaitable[None]] | None) -> None:
        """Give waiting tasks their slots until `work` has ended, or the time that was asked for."""
        running = asyncio.ensure_future(work)
        running.add_done_callback(lambda _: self._wake.set())
        timer = asyncio.get_running_loop().call_later
        while not running.done() and time.time() < (self.asked.deadline or float("inf")):
            if census:
                await census()
            self._wake.clear()
            self._assign()
            self.display.refresh(workers=sum(slot.task is not None for slot in self.slots))
            self._observe()
            tick = timer(0.25, self._wake.set)
            await self._wake.wait()
            tick.cancel()
            await asyncio.sleep(0.002)  # so that the tasks that an ending has made ready are among those to choose from
            if any(DISK_FULL in text or os.strerror(errno.ENOSPC) in text for text in self.failures.values()):
                raise UserError(DISK_FULL)  # the other jobs would train in vain
        if running.done():
            self.display.refresh(workers=0)
            running.result()

    def _assign(self) -> None:
        free = [slot for slot in self.slots if not slot.task and slot.rests_until <= time.monotonic()]
        for task in sorted(self._waiting, key=lambda task: -task.epochs) if free else ():
            busy = Counter((slot.machine, slot.gpu) for slot in self.slots if slot.task)
            if not free or busy.total() >= (self.asked.jobs or len(self.slots)):
                break
            if fitting := [slot for slot in free if self._admits(slot, task)]:
                free.remove(slot := min(fitting, key=lambda slot: busy[slot.machine, slot.gpu]))
                slot.task = task
                self._waiting.pop(task).set_result(slot)

    def _placement(self, slot: Slot, task: Task) -> Placement:
        sharers = min(sum(other.machine == slot.machine for other in self.slots), self.asked.jobs or task.planned)
        threads = max(1, slot.machine.cores // min(sharers, task.planned))
        return Placement(self.asked.chosen_threads or threads, slot.gpu)

    def _sharing_of(self, slot: Slot, task: Task) -> Sharing | None:
        if not slot.gpu or not self.asked.automatic:
            return None
        return self._sharing.setdefault((slot.gpu, task.kind), Sharing(slot.gpu))

    def _on(self, gpu: str | None) -> list[Task]:
        return [slot.task for slot in self.slots if slot.task and slot.gpu == gpu]

    def _admits(self, slot: Slot, task: Task) -> bool:
        sharing, others = self._sharing_of(slot, task), self._on(slot.gpu)
        return not sharing or (len(others) < sharing.limit and all(other.kind == task.kind for other in others))

    def _observe(self) -> None:
        for (gpu, kind), sharing in self._sharing.items():
            sharing.observe(time.monotonic(), {t.name: self.display.epochs(t) for t in self._on(gpu) if t.kind == kind})


def _cause(status: int | None, log: Path) -> str:
    if status in PREEMPTED or status is None:
        return f"stopped, or lost with its worker, {ATTEMPTS} times in a row"
    if status == -signal.SIGKILL:
        return "killed, most likely for lack of memory. Try `ensemblab run` with fewer --jobs"
    with log.open("a", encoding="utf-8") as file:  # on a full disk this fails too, and says what the task could not
        print(cause := f"exit status {status}" if status > 0 else f"ended by signal {-status}", file=file)
    return cause


def run_in_pool(
    study: Study, asked: Resources, display: Display, work: Callable[[Pool], Coroutine[Any, Any, None]]
) -> dict[str, str]:
    """Returns the failures. Whatever ends this, every task is stopped."""
    check_device(device := os.environ.get("ENSEMBLAB_DEVICE"))

    async def main() -> dict[str, str]:
        pool, census = Pool(asked, display), None
        async with AsyncExitStack() as stack:
            threads = stack.enter_context(ThreadPoolExecutor(1024))  # each only waits for its task's process
            driver = stack.enter_context(_driver_lock(study))
            if asked.scheduler:
                from ensemblab.schedule.cluster import connected

                census = await stack.enter_async_context(connected(pool, driver))
            else:
                machine = this_machine(device)
                for _ in range(local_jobs(asked, machine) * (MOST if machine.gpus and asked.automatic else 1)):
                    pool.add(machine, lambda task, at: asyncio.wrap_future(threads.submit(launch, task, at, driver)))
            await pool.serve(work(pool), census)
        return pool.failures

    with display:
        return asyncio.run(main())


def raise_failures(failures: dict[str, str]) -> None:
    if failures:
        heading = "These jobs failed. Mend the cause and run the same command again; what finished is kept."
        raise UserError("\n  ".join([heading, *(f"{name}: {message}" for name, message in failures.items())]))


@contextmanager
def _driver_lock(study: Study) -> Iterator[Path]:
    """The system lets go of it even if this process is killed, and the tasks on every node see that."""
    path = study.state / "drivers" / uuid.uuid4().hex
    try:
        with FileLock(path):
            yield path
    finally:
        path.unlink(missing_ok=True)
