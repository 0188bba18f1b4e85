"""The commands that train. Their imports wait until they are called."""

import os
import shutil
import time
from typing import Annotated

import typer

from ensemblab.commands import dvc_command
from ensemblab.errors import plain_errors
from ensemblab.schedule.placement import Resources
from ensemblab.study import Study

Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, help="Jobs at once. Default: what the GPUs can take, or else one a core."),
]
PerGpu = Annotated[int | None, typer.Option(min=1, help="Jobs at once on each GPU, in place of --jobs.")]
Threads = Annotated[
    int | None,
    typer.Option(min=1, help="CPU threads for each job. Default: OMP_NUM_THREADS, else the cores shared out."),
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Use this Dask cluster, whose workers share the study's folder."),
]


def run(
    jobs: Jobs = None,
    per_gpu: PerGpu = None,
    threads: Threads = None,
    scheduler: Scheduler = None,
    force: Annotated[
        list[str] | None, typer.Option(metavar="RUN", help="Train this run again, such as fashion/cnn/sgd/seed1.")
    ] = None,
) -> None:
    """`dvc repro`, with options."""
    from ensemblab.config.numerics import require_pinned
    from ensemblab.runs.store import Store

    study, asked = Study.here(), Resources(jobs, per_gpu, threads, scheduler)
    command, environment = dvc_command(study.root, "repro", *["--no-run-cache"] * bool(force))
    require_pinned(study)
    Store(study).discard(force or [])
    os.chdir(study.root)
    os.execve(command[0], command, environment | asked.variables())


def train(
    phases: Annotated[
        list[str] | None, typer.Argument(help="teacher, ine, ste, transfer or compare. Default: all of them.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(min=0.01, help="Stop after this long.")] = None,
    jobs: Jobs = None,
    per_gpu: PerGpu = None,
    threads: Threads = None,
) -> None:
    """Train where DVC and MLflow are not installed. The study adopts the runs when you copy them back."""
    asked = Resources(jobs, per_gpu, threads, deadline=minutes and time.time() + 60 * minutes)
    with plain_errors():  # here, because Typer would swallow an interrupt before anything says how to go on
        from ensemblab.stages.offline import train_offline

        train_offline(Study.here(), phases or [], asked)


def sweep(
    grid: Annotated[list[str], typer.Argument(metavar="KEY=A,B...", help="Keys of params.yaml, and their values.")],
    name: Annotated[str | None, typer.Option(help="The folder under reports/sweeps. Default: the keys.")] = None,
    jobs: Jobs = None,
    per_gpu: PerGpu = None,
    threads: Threads = None,
    scheduler: Scheduler = None,
) -> None:
    """Run a grid of parameters as DVC experiments, and rank them on validation data."""
    from ensemblab.sweeps.sweep import sweep_study

    with plain_errors():
        sweep_study(Study.here(), grid, Resources(jobs, per_gpu, threads, scheduler), name)


def set_keys(
    values: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="Keys of params.yaml, as in a sweep.")],
) -> None:
    """Change these keys of params.yaml, and nothing else. This adopts a sweep's point."""
    from ensemblab.sweeps.grid import adopt

    adopt(Study.here(), values)
    print("params.yaml has them now. `dvc repro` trains only the runs that are not stored yet.")


def prune(yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False) -> None:
    """Delete the stored runs and checkpoints that the study's last plan does not use."""
    from ensemblab.config.plan import read_written_plan
    from ensemblab.schedule.status import unused

    folders = unused(study := Study.here(), read_written_plan(study))
    size = sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())
    print(f"{len(folders)} stored runs and checkpoints are not in the plan. They take {size / 1e6:,.0f} MB.")
    if folders and (yes or typer.confirm("Delete them?", abort=True)):
        for folder in folders:
            shutil.rmtree(folder)
        print("Deleted. `dvc gc --workspace` removes the copies in DVC's cache.")
