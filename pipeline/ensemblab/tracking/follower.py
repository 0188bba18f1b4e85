"""A process of its own writes to MLflow, so that no server can hold training up.

Loading MLflow takes seconds, so one such process serves all the stages of a command, and ends with it. A stage leaves
a request in the process's folder. The process removes the request when it is done, or writes the file `error`.
"""

import gc
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ensemblab.errors import warn
from ensemblab.files import atomic
from ensemblab.runs.live import live_files, owner_lock, unowned
from ensemblab.study import Study
from ensemblab.tracking.store import open_store, reason, server_address
from ensemblab.tracking.sync import is_synced, sync, sync_live

AFTER_TRAINING, FOR_SYNC = 8.0, 120.0  # seconds that a stage waits for MLflow
POLL, REST, RETRY = 0.1, 10.0, 30.0


def mirroring_is_on() -> bool:
    return os.environ.get("ENSEMBLAB_MIRROR") != "off"


@contextmanager
def following(study: Study) -> Iterator[None]:
    """Mirror the jobs that train during the block. An outage is one warning, and never an error."""
    folder = _started(study) if mirroring_is_on() else None
    yield
    if folder and live_files(study):
        # Under `dvc repro`, the study's own store catches up during the stages that follow.
        waits = server_address() or "DVC_EXP_NAME" in os.environ or "DVC_STAGE" not in os.environ
        _request(folder, None, AFTER_TRAINING if waits else 0)


def sync_quietly(study: Study, experiment: str | None = None) -> None:
    """Mirror the run folders, the report and the sweeps. `experiment` is the DVC experiment that gave the results."""
    experiment = experiment or os.environ.get("DVC_EXP_NAME")
    if mirroring_is_on() and (experiment or not is_synced(study)):
        _request(_started(study), [str(study.root), experiment], FOR_SYNC)


def _request(folder: Path, content: object, patience: float) -> None:
    request, error, deadline = folder / f"{os.getpid()}.json", folder / "error", time.monotonic() + patience
    with atomic(request) as path:
        path.write_text(json.dumps(content), encoding="utf-8")
    while request.exists() and not error.exists() and time.monotonic() < deadline:
        time.sleep(POLL)
    if request.exists() and (error.exists() or content or server_address()):  # a busy SQLite catches up by itself
        with suppress(FileExistsError, FileNotFoundError):
            (folder / "warned").touch(exist_ok=False)
            why = error.read_text(encoding="utf-8") if error.exists() else f"no answer in {patience:.0f} s"
            warn(f"MLflow was not updated ({why}). No result is lost: `ensemblab sync` fills the gap.")
    if content:  # its folder may not last
        request.unlink(missing_ok=True)


def _started(study: Study) -> Path:
    """The folder of the process that serves this command, which is DVC if this is one of its stages."""
    command = psutil.Process()
    with suppress(psutil.Error):
        command = next((each for each in (command, *command.parents()) if "DVC_STAGE" not in each.environ()), command)
    folder = study.state / "mirror" / str(command.pid)
    source = [str(Path(__file__).resolve().parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with unowned(folder / "process") as absent:
        if absent:
            subprocess.Popen(
                [sys.executable, "-m", __name__, str(folder)],
                cwd=study.home,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(source), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that it outlives a Ctrl-C, and can mark the killed runs
            )
    return folder


def _serve(study: Study, folder: Path, over: threading.Event) -> None:
    store, due, last = None, 0.0, False
    while not last:
        last, requests = over.wait(POLL), list(folder.glob("*.json"))
        if requests or last or time.monotonic() >= due:
            try:
                store = store or open_store(study)
                gc.enable()
                began = time.process_time()
                for root, experiment in filter(None, (json.loads(request.read_bytes()) for request in requests)):
                    sync(Study(Path(root), study.home), store, experiment, fetch=False)
                sync_live(study, store)
                for path in (*requests, folder / "error"):
                    path.unlink(missing_ok=True)
                due = time.monotonic() + min(300, max(REST, 100 * (time.process_time() - began)))  # 1% of a core
            except Exception as error:
                due = time.monotonic() + RETRY
                with suppress(OSError), atomic(folder / "error") as path:
                    path.write_text(reason(error), encoding="utf-8")


def _main(folder: Path) -> None:
    gc.disable()  # importing MLflow makes many objects and no garbage
    over = threading.Event()
    worker = threading.Thread(target=_serve, args=(Study.at(Path.cwd()), folder, over), daemon=True)
    with owner_lock(folder / "process"):
        worker.start()
        with suppress(psutil.NoSuchProcess):
            while folder.exists() and psutil.Process(int(folder.name)).status() != psutil.STATUS_ZOMBIE:
                time.sleep(2 * POLL)
        over.set()
        worker.join(FOR_SYNC if server_address() else None)  # a server can keep one answer going for ever
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # unloading MLflow would take a second


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
