"""The files of a study's networks/ that a job reads. Their digest is in its spec, so that DVC notices an edit."""

import hashlib
from pathlib import Path

from ensemblab.config.settings import Network


def network_hash(network: Network, folder: Path) -> str | None:
    """None for a network that reads no file. A user's module may import its neighbours, so all the Python counts."""
    files = python_files(folder) if ":" in network.arch else []
    if network.weights not in (None, "pretrained"):
        files.append(folder / str(network.weights))
    listed = "".join(f"{path.name}:{_digest(path)}" for path in files)
    return hashlib.sha256(listed.encode()).hexdigest() if files else None


def python_files(folder: Path) -> list[Path]:
    """Without editors' hidden locks and copies."""
    return sorted(path for path in folder.rglob("*.py") if "/." not in f"/{path.relative_to(folder).as_posix()}")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
