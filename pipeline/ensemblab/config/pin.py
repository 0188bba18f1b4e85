"""ensemblab.lock: the version that a study was made for, and the revisions of its numerics."""

from pydantic import BaseModel

from ensemblab import __version__
from ensemblab.config.numerics import Numerics
from ensemblab.errors import UserError
from ensemblab.study import Study


class Pin(BaseModel, frozen=True):
    """`files` has the digests of the stages and dvc.yaml as they were written, by which an upgrade finds edits."""

    version: str
    revisions: dict[str, str]
    files: dict[str, str]


def read_pin(study: Study) -> Pin | None:
    """None for a study that runs its own copy of the code."""
    try:
        return Pin.model_validate_json(study.pin.read_bytes()) if study.pin.exists() else None
    except ValueError as error:
        raise UserError(f"{study.pin.name} is damaged. Restore it: git checkout -- {study.pin.name}") from error


def require_pinned(study: Study) -> None:
    """Stop before another version's numerics retrain a study that nobody meant to retrain."""
    if study.upgrade_journal.exists():
        raise UserError("An upgrade of this study was interrupted. Finish it: ensemblab upgrade")
    if pin := read_pin(study):
        installed = Numerics.cached(study).released()
        if other := [part for part, revision in pin.revisions.items() if installed.get(part, revision) != revision]:
            raise UserError(
                f"This study is pinned to ensemblab {pin.version}, and the installed {__version__} has other numerics "
                f"for {', '.join(other[:3])}{' and more' * (len(other) > 3)}. Install that version, or see what "
                "`ensemblab upgrade --dry-run` would keep."
            )
