"""The commands that set a study up: `init`, `check`, `upgrade` and `doctor`."""

import math
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ensemblab import __version__
from ensemblab.config.settings import Precision
from ensemblab.errors import UserError, warn
from ensemblab.studies.scaffold import create_study, presets, require_room
from ensemblab.study import Study

if TYPE_CHECKING:
    from ensemblab.config.specs import Job, Plan


def init(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    preset: Annotated[
        str | None, typer.Option(help=f"One of: {', '.join(presets())}.", autocompletion=lambda: list(presets()))
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Your images: a folder, an archive, a table or an .npz.")] = None,
    hours: Annotated[
        float | None, typer.Option(help="With --data: how long the study may take on this machine.", show_default="1")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=0, max=256, help="Tune each of a preset's arms in this many trials.")
    ] = None,
    pixels: Annotated[
        int | None, typer.Option(min=64, max=1024, help="With --data: the side at which networks see the images.")
    ] = None,
    recall: Annotated[
        str | None,
        typer.Option(metavar="CLASS=SHARE", help="With --data: find this share of a class, such as bad=0.95."),
    ] = None,
    coverage: Annotated[
        float | None,
        typer.Option(help="With --data: answer with sets of labels that are right this often, such as 0.9."),
    ] = None,
) -> None:
    """Make a study, ready for `dvc repro`."""
    if (preset or "default") not in presets():
        raise UserError(f"There is no preset `{preset}`. The presets are: {', '.join(presets())}.")
    for option, value in (("--hours", hours), ("--pixels", pixels), ("--recall", recall), ("--coverage", coverage)):
        if value is not None and (preset or not data):
            raise UserError(f"{option} is for a study of your own images, so it needs --data, and no --preset.")
    if hours is not None and not 0 < hours < math.inf:
        raise UserError(f"--hours takes a number above 0, such as 0.5, and not {hours:g}.")
    if trials is not None and data and not preset:
        raise UserError("--trials is for a preset. With --data alone, --hours decides how much is tuned.")
    require_room(folder)
    params = presets()[preset or "default"].read_text(encoding="utf-8")
    words = [line.removeprefix("#").removeprefix(" ") for line in params.partition("\n\n")[0].splitlines()]
    if trials is not None:
        params = re.sub(r"(?m)(^tuning:[^#]*?trials: )\d+", rf"\g<1>{trials}", params, count=1)
    if data:
        data = data.expanduser().resolve()
        params, words = _for_own_data(
            params, data, folder.resolve(), bool(preset), hours or 1, pixels, _decision(recall, coverage)
        )
    create_study(folder, params)
    print(*words, f"\nNext: cd {shlex.quote(str(folder))} && dvc repro", sep="\n")


def _decision(recall: str | None, coverage: float | None) -> dict[str, Any] | None:
    from ensemblab.config.sections import Decision

    label, _, share = (recall or "").rpartition("=")
    try:
        asked: dict[str, Any] = {} if recall is None else {"recall": {label: float(share if label else "")}}
        asked |= {} if coverage is None else {"coverage": coverage}
        return asked if asked and Decision.model_validate(asked) else None
    except ValueError:
        raise UserError("Give either --recall CLASS=SHARE or --coverage SHARE, with a share between 0 and 1.") from None


def _for_own_data(
    params: str,
    data: Path,
    folder: Path,
    keep_recipe: bool,
    hours: float,
    pixels: int | None,
    decision: dict[str, Any] | None,
) -> tuple[str, list[str]]:
    from ensemblab.config.specs import DataSpec
    from ensemblab.plan.faults import unknown
    from ensemblab.sources.own import survey
    from ensemblab.sources.watch import watch_source
    from ensemblab.studies.recipe import swap_data

    if not data.exists():
        raise UserError(f"{data} does not exist.")
    if folder.is_relative_to(data):
        raise UserError(f"{folder} would be inside the images' folder. Put the study beside it.")
    watch_source(DataSpec(name="own", path=str(data)), Study.at(folder))
    found = survey(data)
    if keep_recipe:
        return swap_data(params, data, found)
    for label in (label for label in (decision or {}).get("recall", ()) if label not in found.names):
        raise UserError(unknown("--recall", label, found.names))
    from ensemblab.studies.sizing import sized_study
    from ensemblab.training.device import find_device

    print("Fetching pretrained networks, and timing them on this machine...", file=sys.stderr, flush=True)
    return sized_study(data, found, find_device().type != "cpu", hours, pixels, decision)


def check(
    time: Annotated[bool, typer.Option("--time", help="Time a few steps, to estimate hours on this machine.")] = False,
) -> None:
    """Validate params.yaml, try a few steps of your own methods, and list the jobs and which are stale."""
    from ensemblab.config.numerics import require_pinned_numerics
    from ensemblab.config.specs import OWN
    from ensemblab.plan.dry_run import dry_run_networks
    from ensemblab.plan.load import load_params
    from ensemblab.plan.planner import make_plan
    from ensemblab.schedule.display import duration
    from ensemblab.schedule.status import stale_jobs
    from ensemblab.sources.watch import watch_source
    from ensemblab.studies.estimate import estimate_seconds
    from ensemblab.sweeps.experiments import warn_of_untracked_source
    from ensemblab.training.device import find_device

    study = Study.here()
    require_pinned_numerics(study)
    plan = make_plan(load_params(study), study)
    dry_run_networks(plan, study)
    try:
        find_device()
    except UserError as error:  # the jobs may run on another machine
        warn(str(error))
    else:  # a few steps of each of the user's methods, to find their mistakes
        estimate_seconds(study, plan, [job for job in plan.jobs if job.code.startswith(OWN)])
    for spec in (spec for spec in plan.datasets if spec.path):
        watch_source(spec, study)
    _warn_of_hidden_data(study, plan)
    warn_of_untracked_source(study)
    due = stale_jobs(study, plan)
    stale, trials = [job for job in due if not job.trial_name], [job for job in due if job.trial_name]
    seconds = estimate_seconds(study, plan, due) if time else None
    _print_jobs(plan, {job.name for job in stale}, seconds)
    print(f"\n{_size(plan.jobs)}. Stale: {_size(stale)}.")
    if tuning := [*plan.trial_teachers, *(job for search in plan.searches for job in search.expected_trials)]:
        print(f"Tuning adds {_size(tuning)}, and up to two spare trials an arm. Stale: {_size(trials)}.")
    for arch, licence in plan.licences.items():
        print(f"The licence of the weights of {arch} is {licence}.")
    if plan.budget:
        print(f"The budget of {plan.budget.hours:g} h buys only some of these, step by step.")
    if plan.second_look:
        print(f"The second look adds at most {_size(plan.second_jobs)}.")
    if plan.trial:
        print(f"This is a trial: at most {plan.trial.epochs} epochs and {plan.trial.images} images a split.")
    if seconds is not None:
        print(f"About {duration(sum(seconds.values()))} of training here, one job at a time.")


def upgrade(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say which runs it would keep.")] = False,
    set_aside: Annotated[
        bool,
        typer.Option("--set-aside", help="Go on despite edits to the study's copy of the code; keep them in edits/."),
    ] = False,
) -> None:
    """Bring this study to the installed version. It first says which runs it keeps, and which go stale and why."""
    from ensemblab.migrate.upgrade import apply, preview

    study = Study.here()
    found = preview(study)
    print(found.describe(), flush=True)
    if not dry_run:
        apply(study, found, set_aside)
        print("Upgraded. `dvc repro` brings the report up to date; then commit the study with `git commit --all`.")


def _size(jobs: list["Job"]) -> str:
    return f"{len(jobs)} jobs, {sum(job.recipe.epochs for job in jobs):,} epochs"


def _print_jobs(plan: "Plan", stale: set[str], seconds: dict[str, float] | None) -> None:
    """A line for each method, data set and model, with its seeds together."""
    from ensemblab.schedule.display import duration

    arm = attrgetter("folder")
    width = max(len(arm(job)) for job in plan.jobs)
    print(f"{'job':{width}}  epochs  seeds  stale seeds")
    for name, group in groupby(sorted(plan.jobs, key=arm), arm):
        jobs = list(group)
        due = [job for job in jobs if job.name in stale]
        cost = f"  ({duration(sum(seconds[job.name] for job in due))})" if seconds and due else ""
        listed = ", ".join(str(job.seed) for job in due) or "-"
        print(f"{name:{width}}  {jobs[0].recipe.epochs:6}  {len(jobs):5}  {listed}{cost}")


def _warn_of_hidden_data(study: Study, plan: "Plan") -> None:
    for spec in plan.datasets:
        if spec.path and not Path(spec.path).is_absolute():
            path = study.root / spec.path
            if not any(Path(f"{part}.dvc").is_file() for part in (path, *path.parents)):
                warn(
                    f"own_datasets.{spec.name}.path is relative. `dvc repro` finds it, but sweeps and queued "
                    f"experiments run in a copy of the study. Write {path.resolve()}, or track it with `dvc add`."
                )


def doctor(
    precision: Annotated[Precision, typer.Option(help="As in params.yaml.")] = "auto",
    timing: Annotated[bool, typer.Option(help="Also time the papers' networks and the presets.")] = True,
) -> None:
    """Check training on this machine, and time it. It takes about two minutes, and downloads nothing."""
    import torch

    from ensemblab.doctor import checks, speed
    from ensemblab.studies.estimate import Stopwatch
    from ensemblab.training.device import set_up

    runtime = set_up(precision, deterministic=True)
    python = f"Python {platform.python_version()}, {platform.platform()}"
    print(f"ensemblab {__version__}, torch {torch.__version__}, {python}")
    print(f"Device: {runtime.name}, in {runtime.precision}. CPU threads: {torch.get_num_threads()}.")
    print("\nEach method's first step is compared with an eager one in float32. Then its job is stopped and resumed.")
    rows = _print_table(checks.COLUMNS, checks.check_methods(runtime))
    if timing:
        with TemporaryDirectory() as scratch:
            stopwatch = Stopwatch(Study.at(Path(scratch)))
            _print_table(speed.NETWORK_COLUMNS, speed.time_networks(stopwatch, runtime))
            _print_table(speed.PRESET_COLUMNS, speed.time_presets(stopwatch, runtime))
        print("\nThese times are for one job at a time, without tuning. For a study, use `ensemblab check --time`.")
    if failed := [row[0] for row in rows if row[-1] != "ok"]:
        raise UserError(f"These checks failed: {'; '.join(failed)}. Please paste the tables into a bug report.")
    print(f"\nAll {len(rows)} checks passed.")


def _print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> list[Sequence[str]]:
    """In Markdown, a row at a time."""
    widths, printed = [max(23 if at == 0 else 8, len(name)) for at, name in enumerate(columns)], []
    print()
    for row in chain([columns, ["-" * width for width in widths]], rows):
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)
        printed.append(row)
    return printed[2:]
