"""`ensemblab ui` and `ensemblab sync`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ensemblab.errors import UserError, without_credentials
from ensemblab.study import Study

if TYPE_CHECKING:
    from ensemblab.tracking.store import Store

PATIENCE = 75.0  # seconds for one answer: a rate limit may ask for a minute's wait


def ui(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Another is used if this one is taken.")] = 5000,
    host: Annotated[str, typer.Option(help="MLflow has no login: whoever reaches it can edit.")] = "127.0.0.1",
) -> None:
    """Serve this study's MLflow dashboard, and print the links to its runs."""
    from ensemblab.tracking.dashboard import serving
    from ensemblab.tracking.store import server_address

    study = Study.here()
    store, _ = _synced(study)
    if (address := server_address() or "").startswith("http"):
        print(_links(without_credentials(address).replace("***@", "").removesuffix("?***"), store))
        return
    with serving(study, host, port) as (base, server):
        print(f"{_links(base, store)}\nCtrl-C stops the server.", flush=True)
        server.wait()


def sync() -> None:
    """Bring MLflow up to date from the run folders, the report and the sweeps."""
    _, changed = _synced(Study.here())
    print(f"MLflow is up to date: {changed} updates." if changed else "MLflow was up to date already.")


def _links(base: str, store: "Store") -> str:
    from ensemblab.tracking.dashboard import other_links, runs_link

    others = (f"{title + ':':20}{link}" for title, link in other_links(base, store).items())
    return "\n".join([runs_link(base, store), *others])


def _synced(study: Study) -> tuple["Store", int]:
    from ensemblab.tracking.store import open_store, reason
    from ensemblab.tracking.sync import sync as sync_store

    try:
        store = open_store(study, answer=PATIENCE)
        return store, store.relocated + sync_store(study, store)
    except UserError:
        raise
    except Exception as error:  # MLflow passes on its database's and HTTP client's own errors
        raise UserError(f"MLflow could not be updated: {reason(error)}") from error
