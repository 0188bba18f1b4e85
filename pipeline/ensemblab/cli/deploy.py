"""`ensemblab export` and `ensemblab predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ensemblab.study import Study


def export(
    run: Annotated[str, typer.Argument(help="`best`, or a name from the `run` column of reports/runs.csv.")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write model.onnx.")] = False,
) -> None:
    """Save a run as weights, a torch.export program, a script that classifies photos, and an MLflow model."""
    from ensemblab.export.write import export_run

    export_run(Study.here(), run, folder, onnx)
    print(f"Exported {run} to {folder}")


def predict(
    model: Annotated[Path, typer.Argument(help="A folder that `export` wrote.")],
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    top: Annotated[int, typer.Option(min=1, help="Rows for each image, the likeliest class first.")] = 1,
    calibrated: Annotated[bool, typer.Option("--calibrated", help="Apply the fitted temperature.")] = False,
) -> None:
    """Print each image's predicted class as CSV. Images in folders named after classes are also scored."""
    from ensemblab.export.predictor import write_predictions

    write_predictions(model, images, top, sys.stdout, calibrated)
