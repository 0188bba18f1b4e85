"""The commands that use a study's results: `ui`, `sync`, `export` and `predict`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ensemblab.errors import UserError, without_credentials
from ensemblab.study import Study

if TYPE_CHECKING:
    from ensemblab.tracking.experiment import Store

ON_ANOTHER_SERVER = (
    "To keep a link's columns and charts after Back or a reload, click `Override saved view` above the table.\n"
    "If a run opens in GenAI mode, click `Model training` at the top left. Your browser remembers both."
)


def ui(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Another is used if this one is taken.")] = 5000,
    host: Annotated[str, typer.Option(help="MLflow has no login: whoever reaches it can edit.")] = "127.0.0.1",
) -> None:
    """Serve this study's MLflow dashboard, and print the links to its runs."""
    from ensemblab.tracking.server import serving
    from ensemblab.tracking.store import server_address

    study = Study.here()
    store, _ = _synced(study)
    if (address := server_address() or "").startswith("http"):
        print(_links(without_credentials(address).replace("***@", "").removesuffix("?***").rstrip("/"), store))
        print(ON_ANOTHER_SERVER)
        return
    with serving(study, host, port) as (base, server):
        print(f"{_links(base, store)}\nCtrl-C stops the server.", flush=True)
        server.wait()


def sync() -> None:
    """Bring MLflow up to date from the run folders, the report and the sweeps."""
    from ensemblab.tracking.sync import is_synced

    updates = 0 if is_synced(study := Study.here()) else _synced(study)[1]
    print(f"MLflow is up to date: {updates} updates." if updates else "MLflow was up to date already.")


def _links(base: str, store: "Store") -> str:
    from ensemblab.tracking.views import run_link, view_link

    links = {"Accuracy by method": view_link(store, "accuracy")}
    for run in (run for run in store.known.values() if run.active):
        if run.tags.get("role") == "current" and "kl_teacher_student" in run.metric_names:
            links["KL curves"] = view_link(store, "kl")
        elif run.tags.get("role") == "current" and run.name == "report":
            links["Report"] = run_link(run, "index.html")
        elif run.tags.get("method") == "sweep":
            links[run.name.replace("sweep", "Sweep", 1)] = run_link(run)
    titled = (f"{title + ':':19} {base}/{link}" for title, link in links.items())
    return "\n".join([f"{base}/{view_link(store, 'runs')}", *titled])


def _synced(study: Study) -> tuple["Store", int]:
    from ensemblab.tracking.store import open_store, reason
    from ensemblab.tracking.sync import sync as sync_store

    try:
        store = open_store(study)
        return store, sync_store(study, store)
    except UserError:
        raise
    except Exception as error:  # MLflow passes on its database's and HTTP client's own errors
        raise UserError(f"MLflow could not be updated: {reason(error)}") from error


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
