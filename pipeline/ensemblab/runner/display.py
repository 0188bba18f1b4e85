"""One progress display: a bar for the whole run and a line for each running stage. In a log, a line an event."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from ensemblab.errors import without_credentials
from ensemblab.runs.live import live_files, read_live
from ensemblab.study import Study


def label(experiment: str | None, stage: str) -> str:
    return f"{experiment}: {stage}" if experiment else stage


class Board:
    def __init__(self, study: Study, progress: Progress) -> None:
        self._study = study
        self._progress = progress
        self._total = 0
        self._done = 0
        self._bar = progress.add_task("stages", total=None, note="")
        self._rows: dict[str, TaskID] = {}
        self._read = time.time()
        self._warnings: set[str] = set()

    def say(self, text: str) -> None:
        self._progress.console.print(without_credentials(text))

    def relay(self, experiment: str | None, line: str) -> None:
        """A line from a stage's log. Many jobs may give one warning, and it is shown once."""
        if not line.startswith("warning:"):
            self.say(label(experiment, line))
        elif line not in self._warnings:
            self._warnings.add(line)
            self.say(line)

    def expect(self, stages: int) -> None:
        self._total += stages

    def started(self, name: str) -> None:
        self._rows[name] = self._progress.add_task(name, total=None, note="")
        if self._progress.disable:
            self.say(f"started   {name}")

    def left(self, name: str) -> None:
        if name in self._rows:
            self._progress.remove_task(self._rows.pop(name))

    def settled(self) -> None:
        self._done += 1
        self._progress.update(self._bar, total=self._total, completed=self._done, note=f"{self._done}/{self._total}")

    def show_epochs(self) -> None:
        """From the live files that jobs have written since the last look, at most once a second."""
        if self._progress.disable or time.time() - self._read < 1:
            return
        since, self._read = self._read, time.time()
        for path in live_files(self._study):
            with suppress(OSError, ValueError):  # the mirror has just removed it, or it is another version's
                if path.stat().st_mtime < since - 5:
                    continue
                live = read_live(path)
                job, experiment = live.record.job, live.record.environment.dvc_experiment
                row = self._rows.get(label(experiment, job.stage))
                if row is not None and live.record.status == "running":
                    done, total = len(live.history), job.recipe.epochs
                    self._progress.update(row, total=total, completed=done, note=f"epoch {done}/{total}")


@contextmanager
def open_display(study: Study) -> Iterator[Board]:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    name, note = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[note]}")
    columns = (name, BarColumn(), note, TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bars:
        yield Board(study, bars)
