"""`ensemblab ui` and `ensemblab sync`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ensemblab.errors import UserError, without_credentials
from ensemblab.study import Study

if TYPE_CHECKING:
    from ensemblab.tracking.store import Store


def ui(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Another is used if this one is taken.")] = 5000,
    host: Annotated[str, typer.Option(help="MLflow has no login: whoever reaches it can edit.")] = "127.0.0.1",
) -> None:
    """Serve this study's MLflow dashboard, and print the link to its runs."""
    from ensemblab.tracking.dashboard import runs_link, serving
    from ensemblab.tracking.store import server_address

    study = Study.here()
    store, _ = _synced(study)
    if (address := server_address() or "").startswith("http"):
        print(runs_link(without_credentials(address).replace("***@", "").removesuffix("?***"), store))
        return
    with serving(study, host, port) as (base, server):
        print(f"{runs_link(base, store)}\nCtrl-C stops the server.", flush=True)
        server.wait()


def sync() -> None:
    """Bring MLflow up to date from the run folders and the report."""
    _, changed = _synced(Study.here())
    print(f"MLflow is up to date: {changed} updates." if changed else "MLflow was up to date already.")


def _synced(study: Study) -> tuple["Store", int]:
    from ensemblab.tracking.store import open_store
    from ensemblab.tracking.sync import sync as sync_store

    try:
        store = open_store(study)
        return store, sync_store(study, store)
    except UserError:
        raise
    except Exception as error:  # MLflow passes on its database's and HTTP client's own errors
        raise UserError(f"MLflow could not be updated: {without_credentials(str(error))[:400]}") from error
