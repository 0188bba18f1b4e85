"""What the runner needs of DVC, and whether it comes from DVC's insides or from its commands."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from typing import Literal, Protocol, cast

from ensemblab.config.specs import Job
from ensemblab.errors import UserError, warn
from ensemblab.study import Study

TESTED_DVC = ("3.67.0", "3.67.1")
SLOWER = "Each stage starts more slowly, and one that DVC skips or restores may count as run."
LINKS = "reflink,hardlink,copy"


@dataclass(frozen=True)
class Work:
    """A stage that has to run. Two with the same `key` take turns; if it is `exact`, they give the same outputs."""

    commands: list[str]
    shell: list[str]
    folder: str
    key: str | None
    stamps: dict[str, object]
    exact: bool = True


@dataclass(frozen=True)
class Sharing:
    """What the copies of a study have in common: its `cache`, so that they take no room for what they share,
    and DVC's memory of `hashes`, so that a user's images are not read again for each.
    """

    cache: str
    hashes: str


class Stages(Protocol):
    """The stages of one folder. `upstream` lists them in an order that they can run in, with those that each reads."""

    study: Study
    upstream: dict[str, set[str]]

    def begin(self, name: str) -> Work | Literal["fresh", "restored"]: ...

    def finish(self, name: str, work: Work) -> None: ...

    def write_lock(self) -> None: ...

    def check_out(self) -> None:
        """Fill a new copy of a study from the cache, as DVC does for a queued experiment."""

    def kept_in_git(self) -> list[str]:
        """The outputs that DVC does not cache, relative to the study."""


class Dvc(Protocol):
    """The modules `dvc_internals` and `dvc_commands`."""

    def open_pipeline(self, study: Study, sharing: Sharing | None = None) -> AbstractContextManager[Stages]: ...

    def sharing_of(self, study: Study) -> tuple[Sharing, list[str]]: ...

    def spared_stages(self, study: Study, jobs: Sequence[Job], specs: dict[Path, bytes]) -> set[str]: ...


def installed_dvc(loss: str | None = None) -> Dvc:
    """`loss` is what the user is told of making do with the commands."""
    version = metadata.version("dvc")
    if version not in TESTED_DVC and loss:
        warn(
            f"ensemblab was not tested with DVC {version}, so it uses only DVC's public commands. {loss} "
            f"To avoid that: pip install dvc=={TESTED_DVC[-1]}"
        )
    return cast(Dvc, import_module(f"ensemblab.runner.dvc_{'internals' if version in TESTED_DVC else 'commands'}"))


def require_dvc_folder(root: Path) -> None:
    if not (root / ".dvc").is_dir():
        raise UserError(f"{root} has no .dvc folder, so it is not a study. Make one: ensemblab init DIR")
