"""`ensemblab doctor`."""

import platform
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from ensemblab import __version__
from ensemblab.config.settings import Precision
from ensemblab.errors import UserError
from ensemblab.study import Study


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
    print(
        f"ensemblab {__version__}, torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    print(f"Device: {runtime.name}, in {runtime.precision}. CPU threads: {torch.get_num_threads()}.")
    print("\nEach method's first step is compared with an eager one in float32. Then its job is stopped and resumed.")
    rows = _print_table(checks.COLUMNS, checks.check_methods(runtime))
    if timing:
        with TemporaryDirectory() as scratch:
            stopwatch = Stopwatch(Study.at(Path(scratch)))
            _print_table(speed.NETWORK_COLUMNS, speed.time_networks(stopwatch, runtime))
            _print_table(speed.PRESET_COLUMNS, speed.time_presets(stopwatch, runtime))
        print(
            "\nThese times are for one job at a time, without tuning. `ensemblab check --time` is closer, for a study."
        )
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
