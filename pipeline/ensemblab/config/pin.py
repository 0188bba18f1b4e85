"""ensemblab.lock: the version that a study was made for, and the revisions of its numerics."""

from pydantic import BaseModel

from ensemblab import __version__
from ensemblab.config.numerics import Numerics
from ensemblab.config.specs import Job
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
    """Stop before another version retrains a study that nobody meant to retrain."""
    if study.upgrade_journal.exists():
        raise UserError("An upgrade of this study was interrupted. Finish it: ensemblab upgrade")
    if (pin := read_pin(study)) and pin.version.split(".")[:2] != __version__.split(".")[:2]:
        raise _other_version(pin, "other stages and defaults")


def require_pinned_numerics(study: Study) -> None:
    """This parses the package, so it is left to the plan. Its jobs then carry their revisions."""
    require_pinned(study)
    if pin := read_pin(study):
        installed = Numerics.cached(study).released()
        if other := [part for part, revision in pin.revisions.items() if installed.get(part, revision) != revision]:
            raise _other_version(pin, f"other numerics for {', '.join(other[:3])}{' and more' * (len(other) > 3)}")


def require_planned_code(study: Study, numerics: Numerics, job: Job) -> None:
    if numerics.of(job) != job.revisions:
        require_pinned_numerics(study)
        raise UserError(f"{job.name}: its code has changed since the plan was made. Run `dvc repro`.")


def _other_version(pin: Pin, difference: str) -> UserError:
    return UserError(
        f"This study is pinned to ensemblab {pin.version}, and the installed {__version__} has {difference}. "
        "Install that version, or run `ensemblab upgrade`. With --dry-run, it only says which runs it would keep."
    )
