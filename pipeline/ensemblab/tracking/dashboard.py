"""Serve the MLflow UI for a study."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ensemblab.errors import UserError
from ensemblab.study import Study
from ensemblab.tracking.store import PRIVATE, Store, local_address, server_address

# The job runner alone would take gigabytes, and the model catalogue is fetched from the internet.
LEAN = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}


def runs_link(base: str, store: Store) -> str:
    """MLflow's front page is about language models, so the link goes straight to the study's runs."""
    return f"{base.rstrip('/')}/#/experiments/{store.experiment_id}/runs?workflowType=machine_learning"


@contextmanager
def serving(study: Study, host: str, port: int) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Serve the study's store, and yield the address once it listens. A taken port gives way to a free one."""
    port = _free_port(host, port)
    log = study.state / "ui.log"
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    options = ["--backend-store-uri", server_address() or local_address(study), "--host", host, "--port", str(port)]
    with log.open("wb") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", *options, "--workers", "1"],
            cwd=study.home,
            env={**environment, **LEAN, **PRIVATE},
            stdout=subprocess.DEVNULL if server_address() else output,  # it could print the database's password
            stderr=subprocess.STDOUT,
        )
    try:
        while not _listens(host, port):
            if server.poll() is not None:
                raise UserError(f"The MLflow server did not start. Its output is in {log}")
            time.sleep(0.2)
        yield f"http://{host}:{port}", server
    finally:
        _stop(server)


def _free_port(host: str, wanted: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, wanted))
        except OSError:
            probe.bind((host, 0))
        return int(probe.getsockname()[1])


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def _stop(server: subprocess.Popen[bytes]) -> None:
    """`mlflow server` only launches the real server, which must go too."""
    if server.poll() is None:
        family = [*psutil.Process(server.pid).children(recursive=True), psutil.Process(server.pid)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        psutil.wait_procs(family, timeout=10)
