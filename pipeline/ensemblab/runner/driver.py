"""Run the stale stages of one or more pipelines on a pool, in dependency order."""

import os
import re
import signal
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from threading import Event
from typing import Literal

from ensemblab.errors import TRACEBACK, UserError
from ensemblab.runner.cluster import PREEMPTED, Pool
from ensemblab.runner.display import Display, label
from ensemblab.runner.pipeline import Pipeline, Work
from ensemblab.runner.warm import GRACE_SECONDS
from ensemblab.runner.worker import Order

State = Literal["fresh", "restored", "ran", "failed", "blocked"]
ATTEMPTS = 5
HEADWAY_SECONDS = 600  # an attempt this long has saved work, so a long job may outlive any number of short-lived nodes
FORWARDED = ("ENSEMBLAB_DEVICE", TRACEBACK)


@dataclass(eq=False)
class Course:
    """One pipeline's way through its DAG. `experiment` is its name if it is a point of a sweep."""

    pipeline: Pipeline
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
class Step:
    course: Course
    name: str
    work: Work | None = None
    attempts: int = 0
    started: float = 0.0

    @property
    def label(self) -> str:
        return label(self.course.experiment, self.name)

    @property
    def log(self) -> Path:
        logs = self.course.pipeline.study.state / "logs" / (self.course.experiment or "")
        return logs / (re.sub(r"[^\w@.-]", "_", self.name) + ".log")


class Driver:
    """Stages that several courses share run once: the others wait, and restore them from the run cache."""

    def __init__(self, pool: Pool, display: Display, stop: Event) -> None:
        self._pool, self._display, self._stop = pool, display, stop
        self._ready: list[Step] = []
        self._waiting: dict[str, list[Step]] = {}  # by the key of a stage that is running
        self._failures: dict[str, str] = {}  # by key
        self._running: set[Step] = set()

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

    def _begin(self, step: Step) -> None:
        try:
            begun = step.course.pipeline.begin(step.name)
        except (UserError, OSError) as error:
            return self._fail(step, str(error))
        if not isinstance(begun, Work):
            return self._settle(step, begun)
        if begun.key in self._failures:
            return self._fail(step, self._failures[begun.key])
        if begun.key in self._waiting:
            return self._waiting[begun.key].append(step)
        if begun.key:
            self._waiting[begun.key] = []
        step.log.parent.mkdir(parents=True, exist_ok=True)
        if not step.attempts:
            step.log.write_bytes(b"")
        step.work, step.attempts, step.started = begun, step.attempts + 1, time.monotonic()
        variables = {name: os.environ[name] for name in FORWARDED if name in os.environ} | step.course.variables
        variables |= {"DVC_ROOT": str(step.course.pipeline.study.home), "DVC_STAGE": step.name}
        variables["ENSEMBLAB_MIRROR"] = "off"  # only the driver writes to MLflow
        self._pool.submit(step, Order(begun.commands, begun.shell, begun.folder, variables, str(step.log)))
        self._running.add(step)
        return self._display.started(step.label)

    def _collect(self, timeout: float) -> None:
        for step, status in self._pool.collect(timeout):
            self._running.remove(step)
            self._display.left(step.label)
            self._end(step, status)
        self._display.show_epochs()

    def _end(self, step: Step, status: int | None) -> None:
        assert step.work
        self._ready += self._waiting.pop(step.work.key or "", [])
        if status == 0:
            try:
                step.course.pipeline.finish(step.name, step.work)
            except (UserError, OSError) as error:
                return self._fail(step, str(error))
            for line in _last_lines(step.log, 200):
                if line.startswith("warning:"):
                    self._display.say(line)
            return self._settle(step, "ran")
        if self._stop.is_set():
            return None
        if time.monotonic() - step.started > HEADWAY_SECONDS:
            step.attempts = 1
        if status in PREEMPTED and step.attempts < ATTEMPTS:
            self._display.say(f"lost      {step.label}: its worker went away or it was stopped, so it starts again")
            return self._ready.append(step)
        lines = _last_lines(step.log, 12)
        explained = bool(lines) and lines[-1].startswith("error: ")
        message = f"{lines[-1].removeprefix('error: ') if explained else _cause(status)} (log: {step.log})"
        if step.work.key:
            self._failures[step.work.key] = message
        return self._fail(step, message, "" if explained else "".join(f"\n    {line}" for line in lines))

    def _fail(self, step: Step, message: str, details: str = "") -> None:
        step.course.errors[step.name] = message
        self._display.say(f"failed    {step.label}: {message}{details}")
        self._settle(step, "failed")

    def _settle(self, step: Step, state: State) -> None:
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
                    self._ready.append(Step(course, name))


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


def _last_lines(log: Path, count: int) -> list[str]:
    try:
        with log.open(encoding="utf-8", errors="replace") as file:
            return [line.rstrip() for line in deque(file, count)]
    except OSError:
        return []
