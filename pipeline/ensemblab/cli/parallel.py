"""The commands that run many stages at once. Their imports wait until they are called."""

from typing import Annotated

import typer

from ensemblab.errors import plain_errors
from ensemblab.study import Study

Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, help="Stages at once. Default: one for each GPU, or with none, for each core."),
]
PerGpu = Annotated[int | None, typer.Option(min=1, help="Stages at once on each GPU, in place of --jobs.")]
Threads = Annotated[
    int | None,
    typer.Option(min=1, help="CPU threads for each stage. Default: OMP_NUM_THREADS, else the cores shared out."),
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Use this Dask cluster, whose workers share the study's folder."),
]


def run(jobs: Jobs = None, per_gpu: PerGpu = None, threads: Threads = None, scheduler: Scheduler = None) -> None:
    """Do what `dvc repro` does, on every core, GPU or node."""
    from ensemblab.runner.placement import Resources
    from ensemblab.runner.run import run_study

    with plain_errors():  # here, because Typer would swallow an interrupt before anything says how to go on
        run_study(Study.here(), Resources(jobs, per_gpu, threads, scheduler))


def sweep(
    grid: Annotated[list[str], typer.Argument(metavar="KEY=A,B...", help="Keys of params.yaml, and their values.")],
    name: Annotated[str | None, typer.Option(help="The folder under reports/sweeps. Default: the keys.")] = None,
    jobs: Jobs = None,
    per_gpu: PerGpu = None,
    threads: Threads = None,
    scheduler: Scheduler = None,
) -> None:
    """Run a grid of parameters as DVC experiments, and rank them on validation data."""
    from ensemblab.runner.placement import Resources
    from ensemblab.sweeps.sweep import sweep_study

    with plain_errors():
        sweep_study(Study.here(), grid, Resources(jobs, per_gpu, threads, scheduler), name)
