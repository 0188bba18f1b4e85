"""Writes that are whole or absent, and the digests that tell whether a file is the one recorded."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is written and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.part")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def link_file(source: str | Path, target: str | Path) -> None:
    """A hard link, or a copy where that fails."""
    if not Path(source).is_symlink():  # into DVC's cache, which an edit of the target must never reach
        with suppress(OSError):
            return os.link(source, target)
    shutil.copyfile(source, target)
    return None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_if_changed(path: Path, content: bytes) -> None:
    """A new file, since DVC may have linked the old one into its cache."""
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f"{path.name}.part")
        scratch.write_bytes(content)
        scratch.replace(path)
