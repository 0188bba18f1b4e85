"""The commands, in the order that `--help` lists them. Each imports what it needs only when it runs."""

import os
import signal
import sys
from typing import Annotated

import typer

from ensemblab.cli import parallel, results, studies
from ensemblab.cli.own_code import defer_to_study, version
from ensemblab.errors import TRACEBACK, plain_errors
from ensemblab.schedule.placement import wait_politely

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(studies.init)
app.command()(studies.check)
app.command()(studies.upgrade)
app.command()(studies.doctor)
app.command()(parallel.run)
app.command()(parallel.train)
app.command()(parallel.sweep)
app.command("set")(parallel.set_keys)
app.command()(parallel.prune)
app.command()(results.ui)
app.command()(results.sync)
app.command()(results.export)
app.command()(results.predict)


def _print_version(asked: bool) -> None:
    if asked:
        print(version())
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    traceback: Annotated[bool, typer.Option("--traceback", help="Show an error's traceback.")] = False,
) -> None:
    """Test whether one network can give an ensemble's accuracy. `dvc repro` trains a study."""
    if traceback:
        os.environ[TRACEBACK] = "1"


def main() -> None:
    wait_politely()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with plain_errors():
        defer_to_study(sys.argv[1:])
        app()
