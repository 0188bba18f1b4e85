"""Mirror running jobs into MLflow from a process of its own, where no server can hold training up.

Loading MLflow takes seconds, so one such process serves all the jobs of a command, and ends with it.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ensemblab.errors import warn
from ensemblab.runs.files import atomic
from ensemblab.runs.live import live_files, owner_lock, unowned
from ensemblab.study import Study
from ensemblab.tracking.mirror import mirror_live
from ensemblab.tracking.places import arrange
from ensemblab.tracking.store import open_store, outage, with_remedies

PATIENCE = 8.0  # seconds that a finished job may wait for the mirror
POLL, RETRY = 0.5, 30.0


def mirroring_is_on() -> bool:
    return os.environ.get("ENSEMBLAB_MIRROR") != "off"


@contextmanager
def following(study: Study, command: int | None = None) -> Iterator[None]:
    """Have the study's live files mirrored for as long as the process `command` lives, by default this one.

    An outage during the block is one warning, never an error.
    """
    if not mirroring_is_on():
        yield
        return
    command = command or os.getpid()
    trouble = _trouble_file(study, command)
    with unowned(trouble) as first:
        if first:
            trouble.unlink(missing_ok=True)
    if first:
        _start(study, command)
    over = threading.Event()

    def watch() -> None:
        while not over.wait(POLL):
            if _report(trouble):
                return
        # A mirror that was running already keeps up. A new one may still be loading.
        deadline = time.monotonic() + PATIENCE
        while not _report(trouble) and first and _backlog(study):
            if time.monotonic() > deadline:
                warn(outage(f"no answer in {PATIENCE:.0f} s"))
                return
            time.sleep(0.05)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def follow(study: Study, command: int) -> None:
    """The mirror process. Its last pass, after the command has ended, marks the runs that were killed with it."""
    trouble, process = _trouble_file(study, command), psutil.Process(command)
    store, seen, due = None, dict[str, tuple[int, bool]](), 0.0
    arranged, rested = set[tuple[str, bool]](), 0.0
    with owner_lock(trouble):
        while True:
            last = not _lives(process)
            if last or time.monotonic() >= due:
                try:
                    with with_remedies(study):
                        store = store or open_store(study)
                        mirror_live(study, store, seen)
                        jobs = {(name, ended) for name, (_, ended) in seen.items()}
                        # Arranging reads every run, so it waits for a start or an end, and for ten times its own cost.
                        if jobs != arranged and (last or time.monotonic() >= rested):
                            began = time.monotonic()
                            arrange(study, store)
                            arranged, rested = jobs, time.monotonic() + 10 * (time.monotonic() - began)
                    trouble.unlink(missing_ok=True)
                except Exception as error:
                    due = time.monotonic() + RETRY
                    with suppress(OSError), atomic(trouble) as path:
                        path.write_text(outage(error), encoding="utf-8")
            if last:
                break
            time.sleep(POLL)
    for path in (trouble, trouble.with_suffix(".lock")):
        path.unlink(missing_ok=True)


def _start(study: Study, command: int) -> None:
    source = [str(Path(__file__).resolve().parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    subprocess.Popen(
        [sys.executable, "-m", __name__, str(command)],
        cwd=study.home,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(source), "OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that a Ctrl-C or a kill of the command spares it
    )


def _trouble_file(study: Study, command: int) -> Path:
    """Holds the mirror's message while the store is failing. The mirror owns its lock."""
    return study.state / "mirror" / f"{command}.txt"


def _report(trouble: Path) -> bool:
    with suppress(FileNotFoundError):
        warn(trouble.read_text(encoding="utf-8"))
        return True
    return False


def _backlog(study: Study) -> bool:
    """Whether a job has ended that the mirror has not dealt with."""
    for path in live_files(study):
        with unowned(path) as ended:
            if ended and path.exists():
                return True
    return False


def _lives(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    follow(Study.at(Path.cwd()), int(sys.argv[1]))
