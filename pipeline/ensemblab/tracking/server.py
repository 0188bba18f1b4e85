"""Serve MLflow's dashboard for a study."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ensemblab.errors import UserError
from ensemblab.study import Study
from ensemblab.tracking.store import ARTIFACTS, PRIVATE, local_address, server_address

# The job runner alone would take gigabytes, and the model catalogue is fetched from the internet.
LEAN = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
EVERYWHERE = ("0.0.0.0", "::")


def create_app() -> object:
    """For `mlflow server --app-name ensemblab`: MLflow's app, with page.js, and with a moved study's artifacts."""
    from flask import request, send_from_directory
    from mlflow.server import app, fastapi_app

    @app.before_request
    def answer() -> Any:
        run, path = request.args.get("run_uuid") or request.args.get("run_id", ""), request.args.get("path", "")
        if request.path == "/":
            script = Path(__file__).with_name("page.js").read_text("utf-8")
            return Path(app.static_folder or "", "index.html").read_text("utf-8") + f"<script>{script}</script>"
        if run.isalnum() and (folder := Path(ARTIFACTS, run, "artifacts").resolve()).is_dir():
            if request.path == "/get-artifact":
                return send_from_directory(folder, path, as_attachment=True)
            if request.path.endswith("/artifacts/list"):
                files = sorted(file for file in folder.rglob("*") if file.parent == folder / path)
                return {"files": [_listed(file, folder) for file in files]}
        return None

    return fastapi_app.app


def _listed(file: Path, folder: Path) -> dict[str, object]:
    return {"path": file.relative_to(folder).as_posix(), "is_dir": file.is_dir(), "file_size": file.stat().st_size}


@contextmanager
def serving(study: Study, host: str, port: int) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Yields the address once the server listens. If the port is taken, a free one is used."""
    port, log = _free_port(host, port), study.state / "ui.log"
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    command = [sys.executable, "-m", "mlflow", "server", "--app-name", "ensemblab", "--workers", "1"]
    command += ["--backend-store-uri", server_address() or local_address(study.home), "--host", host, f"--port={port}"]
    with log.open("wb") as output:
        server = subprocess.Popen(
            command,
            cwd=study.home,
            env={**environment, **LEAN, **PRIVATE, **admitted(host, port)},
            stdout=subprocess.DEVNULL if server_address() else output,  # it could print the database's password
            stderr=subprocess.STDOUT,
        )
    try:
        while server.poll() is None:
            with _socket(host) as probe:
                if probe.connect_ex((host, port)) == 0:
                    break
            time.sleep(0.2)
        else:
            raise UserError(f"The MLflow server did not start. Its output is in {log}")
        yield f"http://{socket.gethostname() if host in EVERYWHERE else _bracketed(host)}:{port}", server
    finally:
        server.terminate()
        server.wait()


def admitted(host: str, port: int) -> dict[str, str]:
    """MLflow answers 403 unless told the names that browsers call it by. `*` would admit any web page."""
    names = {host, "localhost", "127.0.0.1", "::1"}
    if host in EVERYWHERE:
        addresses = (address for found in psutil.net_if_addrs().values() for address in found)
        names |= {a.address.partition("%")[0] for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6)}
    if host != "127.0.0.1":
        names |= {socket.gethostname(), f"{socket.gethostname()}.local", socket.getfqdn()}
    theirs, origins = (
        os.environ.get(f"MLFLOW_SERVER_{name}", "").replace(",", " ").split()
        for name in ("ALLOWED_HOSTS", "CORS_ALLOWED_ORIGINS")
    )
    plain = [*map(_bracketed, sorted(names)), *(name for name in theirs if not {":", "*"} & set(name))]
    hosts = [f"{name.lower()}:{port}".removesuffix(":80") for name in plain] + theirs
    return {
        "MLFLOW_SERVER_ALLOWED_HOSTS": ",".join([*hosts, "localhost:*", "127.0.0.1:*"]),  # a tunnel changes the port
        "MLFLOW_SERVER_CORS_ALLOWED_ORIGINS": ",".join([f"http://{name}" for name in hosts if name != "*"] + origins),
    }


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _socket(host: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)


def _free_port(host: str, wanted: int) -> int:
    for port in (wanted, 0):
        with _socket(host) as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
            return int(probe.getsockname()[1])
    raise UserError(f"--host: {host} is no address of this machine. 0.0.0.0 stands for all.")
