"""Run the stale stages of one or more pipelines on a pool, in dependency order."""

import errno
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from threading import Event
from typing import Literal

from ensemblab.errors import DISK_FULL, UserError, explain
from ensemblab.runner.cluster import PREEMPTED, Pool
from ensemblab.runner.display import Board, label
from ensemblab.runner.logs import Log
from ensemblab.runner.pipeline import Stages, Work
from ensemblab.runner.warm import GRACE_SECONDS
from ensemblab.runner.worker import Order

State = Literal["fresh", "restored", "ran", "failed", "blocked"]
ATTEMPTS = 5
HEADWAY_SECONDS = 600  # an attempt this long has saved work, so a long job may outlive any number of short-lived nodes


@dataclass(eq=False)
class Course:
    """One pipeline's way through its DAG. `experiment` is its name if it is a point of a sweep."""

    pipeline: Stages
    experiment: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    states: dict[str, State] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        upstream = self.pipeline.upstream
        self.sorter = TopologicalSorter(upstream)
        self.sorter.prepare()
        self.height = dict.fromkeys(upstream, 0)  # the longest chain of stages that wait for each
        for name in reversed(upstream):
            for other in upstream[name]:
                self.height[other] = max(self.height[other], self.height[name] + 1)

    @property
    def over(self) -> bool:
        return len(self.states) == len(self.pipeline.upstream)


@dataclass(eq=False)
class Ticket:
    course: Course
    name: str
    work: Work | None = None
    attempts: int = 0
    started: float = 0.0

    @property
    def label(self) -> str:
        return label(self.course.experiment, self.name)

    @cached_property
    def log(self) -> Log:
        return Log.of(self.course.pipeline.study, self.course.experiment, self.name)


class Driver:
    """Stages that several courses share run once: the others wait, and restore them from the run cache."""

    def __init__(self, pool: Pool, display: Board, stop: Event) -> None:
        self._pool, self._display, self._stop = pool, display, stop
        self._ready: list[Ticket] = []
        self._waiting: dict[str, list[Ticket]] = {}  # by the key of a stage that is running
        self._failures: dict[str, str] = {}  # by key
        self._running: set[Ticket] = set()
        self._full = False

    def run(self, courses: Iterator[Course], ended: Callable[[Course], None]) -> None:
        """Takes a course from `courses` when a worker would otherwise be idle. `ended` gets those that are over."""
        active: list[Course] = []
        more, announced = True, False
        while not self._stop.is_set():
            for course in [course for course in active if course.over]:
                active.remove(course)
                ended(course)
            if self._ready and self._pool.has_room:
                step = max(self._ready, key=lambda step: step.course.height[step.name])
                self._ready.remove(step)
                self._begin(step)
                self._collect(0)
            elif more and (not active or (self._pool.has_room and len(active) < 4 * len(self._pool.slots))):
                if new := next(courses, None):
                    active.append(new)
                    self._display.expect(len(new.pipeline.upstream))
                    self._advance(new)
                more = new is not None
            elif active:
                if not self._pool.slots and not announced:
                    self._display.say("Waiting for a worker to join the cluster.")
                announced = not self._pool.slots
                self._collect(0.25)
            else:
                return
        self._display.say(f"Stopping the jobs. Any that has not ended in {GRACE_SECONDS} s is killed.")
        self._pool.stop()
        while self._running:
            self._collect(0.25)
        if self._full:
            raise UserError(DISK_FULL)

    def _begin(self, step: Ticket) -> None:
        try:
            begun = step.course.pipeline.begin(step.name)
        except (UserError, OSError) as error:
            return self._fail(step, str(explain(error)))
        if not isinstance(begun, Work):
            return self._settle(step, begun)
        if begun.key in self._failures:
            return self._fail(step, self._failures[begun.key])
        if begun.key in self._waiting:
            return self._waiting[begun.key].append(step)
        if begun.key:
            self._waiting[begun.key] = []
        if not step.attempts:
            step.log.clear()
        step.work, step.attempts, step.started = begun, step.attempts + 1, time.monotonic()
        self._pool.submit(step, Order(begun.commands, begun.shell, begun.folder, _variables(step), str(step.log.path)))
        self._running.add(step)
        return self._display.started(step.label)

    def _collect(self, timeout: float) -> None:
        ended = self._pool.collect(timeout)
        for step in self._running:
            for line in step.log.news():
                self._display.relay(step.course.experiment, line)
        for step, status in ended:
            self._running.remove(step)
            self._display.left(step.label)
            self._end(step, status)
        self._display.show_epochs()

    def _end(self, step: Ticket, status: int | None) -> None:
        assert step.work
        self._ready += self._waiting.pop(step.work.key or "", [])
        if status == 0:
            try:
                step.course.pipeline.finish(step.name, step.work)
            except (UserError, OSError) as error:
                return self._fail(step, str(explain(error)))
            return self._settle(step, "ran")
        if self._stop.is_set():
            return None
        if time.monotonic() - step.started > HEADWAY_SECONDS:
            step.attempts = 1
        if status in PREEMPTED and step.attempts < ATTEMPTS:
            self._display.say(f"lost      {step.label}: its worker went away or it was stopped, so it starts again")
            return self._ready.append(step)
        message, details = step.log.failure(_cause(status))
        if step.work.key and step.work.exact:
            self._failures[step.work.key] = message
        return self._fail(step, message, details)

    def _fail(self, step: Ticket, message: str, details: str = "") -> None:
        step.course.errors[step.name] = message
        self._display.say(f"failed    {step.label}: {message}{details}")
        self._settle(step, "failed")
        if DISK_FULL in message or os.strerror(errno.ENOSPC) in message:  # the other jobs would train in vain
            self._full = True
            self._stop.set()

    def _settle(self, step: Ticket, state: State) -> None:
        if state == "ran":
            self._display.say(f"finished  {step.label} in {time.monotonic() - step.started:,.1f} s")
        self._mark(step.course, step.name, state)
        self._advance(step.course)

    def _mark(self, course: Course, name: str, state: State) -> None:
        course.states[name] = state
        course.sorter.done(name)
        self._display.settled()

    def _advance(self, course: Course) -> None:
        while names := course.sorter.get_ready():
            for name in names:
                if any(course.states[other] in ("failed", "blocked") for other in course.pipeline.upstream[name]):
                    self._mark(course, name, "blocked")
                else:
                    self._ready.append(Ticket(course, name))


def summary(courses: list[Course]) -> str:
    counts = Counter(state for course in courses for state in course.states.values())
    words: dict[State, str] = {
        "ran": "ran",
        "restored": "restored from the cache",
        "fresh": "up to date",
        "failed": "failed",
        "blocked": "held back by a failure",
    }
    return (
        "Stages: "
        + ", ".join(f"{counts[state]} {text}" for state, text in words.items() if counts[state] or state == "ran")
        + "."
    )


@contextmanager
def stop_requests() -> Iterator[Event]:
    """The first Ctrl-C, SIGTERM or hang-up only sets the event, so that none cuts a write of DVC's short."""
    stop = Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield stop


def _cause(status: int | None) -> str:
    if status in PREEMPTED or status is None:
        return f"stopped, or lost with its worker, {ATTEMPTS} times in a row"
    if status == -signal.SIGKILL:
        return "killed, most likely for lack of memory. Try fewer --jobs"
    return f"exit status {status}" if status > 0 else f"ended by signal {-status}"


def _variables(step: Ticket) -> dict[str, str]:
    """The driver's settings outrank a worker's own."""
    home = step.course.pipeline.study.home
    variables = {name: value for name, value in os.environ.items() if name.startswith("ENSEMBLAB_")}
    if cache := variables.get("ENSEMBLAB_CACHE"):  # a relative one would go with a sweep's copy
        variables["ENSEMBLAB_CACHE"] = str(home / Path(cache).expanduser())
    variables |= {"DVC_ROOT": str(home), "DVC_STAGE": step.name, "PYTHONUNBUFFERED": "1"}
    return variables | step.course.variables | {"ENSEMBLAB_MIRROR": "off"}  # only the driver writes to MLflow
