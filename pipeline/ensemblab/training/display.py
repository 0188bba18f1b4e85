"""A job's progress: a bar on a terminal, and a plain line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch

from ensemblab.config.specs import Job
from ensemblab.runs.record import Row
from ensemblab.training.device import Runtime

SECONDS_BETWEEN_LINES = 30


class Display(NamedTuple):
    on_step: Callable[[], None]
    on_epoch: Callable[[Row], None]


def announce(job: Job, runtime: Runtime) -> None:
    """A job's first line."""
    threads = torch.get_num_threads()
    detail = f"{threads} thread{'s' * (threads > 1)}" if runtime.device.type == "cpu" else runtime.device
    print(f"{job.name}: on {runtime.name}, {detail}, in {runtime.precision}", flush=True)


@contextmanager
def display(job: Job, steps_per_epoch: int, epochs_done: int) -> Iterator[Display]:
    if not sys.stdout.isatty():
        yield Display(lambda: None, _line_printer(job, job.epochs.start - 1 + epochs_done))
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    with Progress(BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn(), transient=True) as bar:
        steps = job.recipe.epochs * steps_per_epoch
        task = bar.add_task("first epoch", total=steps, completed=epochs_done * steps_per_epoch)
        yield Display(lambda: bar.advance(task), lambda row: bar.update(task, description=_status(job, row)))


def _status(job: Job, row: Row) -> str:
    epoch = f"{row['epoch']:.0f}/{job.epochs[-1]}"
    return f"epoch {epoch}  loss {row['train_loss']:.3f}  held-out {row['heldout_accuracy']:.2f}%"


def _line_printer(job: Job, epoch_before: int) -> Callable[[Row], None]:
    started, printed = time.monotonic(), -float("inf")

    def on_epoch(row: Row) -> None:
        nonlocal printed
        if (now := time.monotonic()) - printed >= SECONDS_BETWEEN_LINES:
            left = (now - started) / (row["epoch"] - epoch_before) * (job.epochs[-1] - row["epoch"])
            print(f"{job.name}: {_status(job, row)}  {timedelta(seconds=round(left))} left", flush=True)
            printed = now

    return on_epoch
