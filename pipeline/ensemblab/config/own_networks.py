"""The files of a study's networks/ that a job reads. Their digest is in its spec, so that DVC notices an edit."""

import hashlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from ensemblab.config.settings import Network
from ensemblab.errors import UserError
from ensemblab.files import file_digest

PINS = "pretrained.json"


class Published(BaseModel, frozen=True):
    """A backbone's weights, as they were when the study first planned them.

    `source` is OWNER/NAME@COMMIT on the Hugging Face Hub, or an address. An `hf-hub:` model's `config` builds it.
    """

    source: str
    file: str
    sha256: str
    licence: str
    config: dict[str, Any] = {}


BY_ARCH = TypeAdapter(dict[str, Published])


def read_pins(folder: Path) -> dict[str, Published]:
    try:
        return BY_ARCH.validate_json((folder / PINS).read_bytes()) if (folder / PINS).exists() else {}
    except ValueError as error:
        raise UserError(f"{folder / PINS} is damaged. Restore it with git, or delete it to pin anew.") from error


def network_hash(network: Network, folder: Path) -> str | None:
    """None for a network that reads no file. A user's module may import its neighbours, so all the Python counts."""
    if network.weights == "pretrained":
        return pin.sha256 if network.digest_in_key and (pin := read_pins(folder).get(network.arch)) else None
    files = python_files(folder) if network.is_own else []
    files += [folder / network.weights] if network.weights else []
    listed = "".join(f"{path.name}:{file_digest(path)}" for path in files)
    return hashlib.sha256(listed.encode()).hexdigest() if files else None


def python_files(folder: Path) -> list[Path]:
    """Without editors' hidden locks and copies."""
    return sorted(path for path in folder.rglob("*.py") if "/." not in f"/{path.relative_to(folder).as_posix()}")
