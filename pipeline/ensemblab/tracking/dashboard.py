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
from ensemblab.tracking.tags import REPORT
from ensemblab.tracking.views import CURRENT_RUNS, STUDENTS, run_link, view_link

# The job runner alone would take gigabytes, and the model catalogue is fetched from the internet.
LEAN = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
EVERYWHERE = ("0.0.0.0", "::")


def runs_link(base: str, store: Store) -> str:
    return f"{base.rstrip('/')}/{view_link(store, 'runs')}"


def other_links(base: str, store: Store) -> dict[str, str]:
    links = {"Accuracy by method": view_link(store, "accuracy")}
    if store.client.search_runs([store.experiment_id], STUDENTS, max_results=1):
        links["KL curves"] = view_link(store, "kl")
    for report in store.client.search_runs([store.experiment_id], f"{CURRENT_RUNS} AND tags.method = '{REPORT}'"):
        links["Report"] = run_link(store, report.info.run_id, "index.html")
    return {title: f"{base.rstrip('/')}/{link}" for title, link in links.items()}


def admitted(host: str, port: int) -> dict[str, str]:
    """MLflow answers 403 unless told the names that browsers call it by. Not `*`, which admits any web page."""
    from mlflow.server.security_utils import get_default_allowed_hosts

    names = {host}
    if host in EVERYWHERE:
        addresses = (address for found in psutil.net_if_addrs().values() for address in found)
        names |= {a.address.partition("%")[0] for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6)}
    if host != "127.0.0.1":
        machine = socket.gethostname().lower()
        names |= {machine, f"{machine}.local", socket.getfqdn().lower()}
    theirs = _listed("MLFLOW_SERVER_ALLOWED_HOSTS")
    plain = [*map(_in_address, sorted(names)), *(name for name in theirs if not {":", "*"} & set(name))]
    hosts = [f"{name.lower()}:{port}".removesuffix(":80") for name in plain]
    origins = [f"http://{name}" for name in hosts + theirs if name != "*"]
    return {
        "MLFLOW_SERVER_ALLOWED_HOSTS": ",".join([*get_default_allowed_hosts(), *hosts, *theirs]),
        "MLFLOW_SERVER_CORS_ALLOWED_ORIGINS": ",".join(origins + _listed("MLFLOW_SERVER_CORS_ALLOWED_ORIGINS")),
    }


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _in_address(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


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
            env={**environment, **LEAN, **PRIVATE, **admitted(host, port)},
            stdout=subprocess.DEVNULL if server_address() else output,  # it could print the database's password
            stderr=subprocess.STDOUT,
        )
    try:
        while not _listens(host, port):
            if server.poll() is not None:
                raise UserError(f"The MLflow server did not start. Its output is in {log}")
            time.sleep(0.2)
        yield f"http://{socket.gethostname() if host in EVERYWHERE else _in_address(host)}:{port}", server
    finally:
        _stop(server)


def _free_port(host: str, wanted: int) -> int:
    with socket.socket(_family(host)) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, wanted))
        except OSError:
            try:
                probe.bind((host, 0))
            except OSError as error:
                raise UserError(f"--host: {host} is no address of this machine. 0.0.0.0 stands for all.") from error
        return int(probe.getsockname()[1])


def _listens(host: str, port: int) -> bool:
    with socket.socket(_family(host)) as probe:
        return probe.connect_ex((host, port)) == 0


def _stop(server: subprocess.Popen[bytes]) -> None:
    """`mlflow server` only launches the real server, which must go too."""
    if server.poll() is None:
        family = [*psutil.Process(server.pid).children(recursive=True), psutil.Process(server.pid)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        psutil.wait_procs(family, timeout=10)
