"""Mirror running jobs into MLflow from a process of its own, where no server can hold training up."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ensemblab.errors import warn
from ensemblab.results.record import Progress
from ensemblab.study import Study
from ensemblab.tracking.mirror import mirror_live
from ensemblab.tracking.store import open_store, outage

PATIENCE = 8.0  # seconds that a finished job waits for the mirror
POLL, RETRY = 2.0, 30.0


def mirroring_is_on() -> bool:
    return os.environ.get("ENSEMBLAB_MIRROR") != "off"


@contextmanager
def following(study: Study) -> Iterator[None]:
    """Mirror the study's live files for as long as the block runs. An outage is one warning, never an error."""
    if not mirroring_is_on():
        yield
        return
    source = [str(Path(__file__).resolve().parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    # In a session of its own it outlives a Ctrl-C or a kill just long enough to mark the run as killed.
    child = subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=study.home,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(source), "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="utf-8",
        start_new_session=True,
    )
    first = threading.Lock()

    def warn_once(reason: str) -> None:
        if first.acquire(blocking=False):
            warn(outage(reason))

    def relay() -> None:
        for line in child.stdout or ():
            warn_once(line)

    listener = threading.Thread(target=relay, daemon=True)
    listener.start()
    try:
        yield
    finally:
        if child.stdin:
            child.stdin.close()
        listener.join(PATIENCE)
        if listener.is_alive():
            warn_once(f"no answer in {PATIENCE:.0f} s")
        elif child.wait():
            warn_once(f"the mirror ended with status {child.returncode}")


def follow(study: Study) -> None:
    """Mirror until standard input closes, which it also does when the job is killed, and then once more."""
    closed = threading.Event()

    def watch() -> None:
        sys.stdin.read()
        time.sleep(0.05)  # a killed job's lock goes a moment after its pipes
        closed.set()

    threading.Thread(target=watch, daemon=True).start()
    store, seen = None, dict[str, Progress]()
    while True:
        last, pause = closed.is_set(), POLL
        try:
            store = store or open_store(study)
            mirror_live(study, store, seen)
        except Exception as error:
            with suppress(OSError):
                print(" ".join(str(error).split()) or type(error).__name__, flush=True)
            last, pause = closed.is_set(), RETRY
        if last:
            return
        closed.wait(pause)


if __name__ == "__main__":
    import gc

    gc.set_threshold(100_000)  # importing MLflow makes many objects and no garbage
    follow(Study.at(Path.cwd()))
    os._exit(0)  # the job is waiting, and unloading MLflow is slow
