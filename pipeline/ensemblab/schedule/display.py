"""One progress display for all tasks, read from their logs: bars on a terminal, and otherwise a line now and then."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from ensemblab.errors import without_credentials
from ensemblab.schedule.worker import Task

SECONDS_BETWEEN_LINES = 30
EPOCH = re.compile(r"\S+: (epoch (\d+)/(\d+).*)")


def duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} h" if seconds >= 3600 else f"{seconds / 60:.1f} min"


@dataclass
class Running:
    row: TaskID
    read: int  # bytes of its log
    epochs: int = 0  # since it started
    done: int = 0  # with those before it resumed
    error: str = ""
    since: float = field(default_factory=time.monotonic)


class Display:
    """`expected` has the kind and the epochs of each task that is known to be due. `best` ends the first line."""

    def __init__(self, expected: Iterable[tuple[str, int]]) -> None:
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        name, note = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}"))
        columns = name, BarColumn(20), note
        self._bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._overall = self._bars.add_task("All jobs", note="")
        self._left, self._seconds, self._timed = Counter[str](), dict[str, float](), Counter[str]()
        self._total = self._finished = 0
        self.expect(expected)
        self.best = self._said = ""
        self._running: dict[Task, Running] = {}
        self._warnings: set[str] = set()
        self._printed = time.monotonic()

    def __enter__(self) -> None:
        self._bars.start()

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def expect(self, tasks: Iterable[tuple[str, int]]) -> None:
        """These may be unlike all that have run, so their speed is measured anew."""
        self._seconds.clear()
        self._timed.clear()
        for kind, epochs in tasks:
            self._left[kind] += epochs
            self._total += 1

    def say(self, text: str) -> None:
        self._bars.console.print(without_credentials(text))

    def started(self, task: Task) -> None:
        task.log.parent.mkdir(parents=True, exist_ok=True)
        with task.log.open("ab") as log:
            self._running[task] = Running(self._bars.add_task(task.name, total=None, note=""), log.tell())

    def epochs(self, task: Task) -> int:
        return self._running[task].epochs if task in self._running else 0

    def ended(self, task: Task, succeeded: bool) -> str:
        """Returns the task's own account of its failure, if it gave one."""
        self._read(task)
        running = self._running.pop(task)
        self._bars.remove_task(running.row)
        self._finished += succeeded
        self._left[task.kind] -= task.epochs * succeeded
        return running.error

    def refresh(self, workers: int) -> None:
        for task in self._running:
            self._read(task)
        total = max(self._total, self._finished + len(self._running))
        note = f"{self._finished} of {total} done{self._time_left(workers)}{self.best}"
        self._bars.update(self._overall, total=total, completed=self._finished, note=note)
        due = self.best != self._said or time.monotonic() - self._printed >= SECONDS_BETWEEN_LINES
        if self._bars.disable and due:
            self._printed, self._said = time.monotonic(), self.best
            self.say(note + "".join(f"; {t.name} at {r.done}/{t.epochs}" for t, r in self._running.items() if r.done))

    def _time_left(self, workers: int) -> str:
        """A kind of task that has not run yet is taken to be as fast as the others."""
        if not self._timed or not workers:
            return ""
        speeds = {kind: self._seconds[kind] / epochs for kind, epochs in self._timed.items()}
        usual, left = sum(speeds.values()) / len(speeds), self._left.copy()
        longest = 0.0
        for task, running in self._running.items():
            left[task.kind] -= running.done
            longest = max(longest, (task.epochs - running.done) * speeds.get(task.kind, usual))
        seconds = sum(max(epochs, 0) * speeds.get(kind, usual) for kind, epochs in left.items()) / workers
        return f", about {timedelta(seconds=round(max(seconds, longest)))} left"

    def _read(self, task: Task) -> None:
        """The whole lines since the last look. Many jobs may give one warning, which is shown once."""
        running = self._running[task]
        with task.log.open("rb") as log:
            log.seek(running.read)
            text = b"".join(log.read().rpartition(b"\n")[:2])
        running.read += len(text)
        for line in text.decode(errors="replace").splitlines():
            if epoch := EPOCH.fullmatch(line):
                running.epochs, running.done = running.epochs + 1, task.epochs - int(epoch[3]) + int(epoch[2])
                self._seconds[task.kind] = self._seconds.get(task.kind, 0) + time.monotonic() - running.since
                self._timed[task.kind] += 1
                running.since = time.monotonic()
                self._bars.update(running.row, total=task.epochs, completed=running.done, note=epoch[1])
            elif line.startswith("error: ") or running.error:
                running.error = f"{running.error}\n{line}" if running.error else line.removeprefix("error: ")
            elif line and line not in self._warnings and not line.startswith("Stopped."):
                self._warnings |= {line} if line.startswith("warning: ") else set()
                self.say(line)
