"""What a job publishes while it runs, for whoever mirrors or displays it.

A job only writes a file, so no tracking server can hold it up. It holds a lock for as long as it
lives, so a reader can tell a running job from one that was killed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ensemblab.files import atomic
from ensemblab.runs.folder import Progress, Record, Row
from ensemblab.study import Study


def live_files(study: Study) -> list[Path]:
    return sorted((study.state / "live").glob("*.json"))


def live_file(study: Study, uid: str) -> Path:
    return study.state / "live" / f"{uid}.json"


def owner_lock(path: Path) -> FileLock:
    """Held by the process that writes `path`, for as long as it lives."""
    return FileLock(path.with_suffix(".lock"))


def publish(study: Study, record: Record, history: list[Row]) -> None:
    with atomic(live_file(study, record.uid)) as path:
        path.write_bytes(Progress(record=record, history=history).model_dump_json().encode())


def read_live(path: Path) -> Progress:
    return Progress.model_validate_json(path.read_bytes())


@contextmanager
def unowned(path: Path) -> Iterator[bool]:
    """Whether the owner of `path` has ended. If so, no other can take the file up inside this block."""
    lock = owner_lock(path)
    with ExitStack() as held:
        with suppress(Timeout):
            held.enter_context(lock.acquire(timeout=0))
        yield lock.is_locked
