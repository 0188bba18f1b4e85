"""The revisions of the code that a job's numbers depend on, and ensemblab.lock, which pins a study to them.

A part's revision is the digest of its parsed source, so an edit retrains the jobs that use it, whether or not its
author thinks of that. numerics.json lists the digests that are known to give a released revision's numbers, and the
recorded trajectories test that they do.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ensemblab import __version__
from ensemblab.config.catalog import ARCHITECTURES
from ensemblab.config.own_networks import python_files
from ensemblab.config.source import PACKAGE, SourceTree
from ensemblab.config.specs import OWN, Job
from ensemblab.errors import UserError
from ensemblab.study import Study

REGISTER = Path(__file__).with_name("numerics.json")
LOOP = (
    "config.specs.Job",
    "data.subsets.read_fold",
    "training.device.set_up",
    "training.features.with_features",
    "training.loop.Trainer",
    "training.context.JobContext",
    "data.subsets.without_test",
)


@cache
def register() -> Mapping[str, Any]:
    """`revisions` has each part's [digest, revision], and `defaults` each group of settings' released defaults."""
    return dict(json.loads(REGISTER.read_bytes()))


@cache
def source_digest() -> str:
    """Of the package, as it was when this process first asked."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in python_files(PACKAGE))).hexdigest()


class Numerics:
    """The source as it is on disk when first asked about. A part is `loop`, `network ARCH`, or a dotted name."""

    def __init__(self, study: Study) -> None:
        self._source = SourceTree(study.methods, study.networks)
        self.digest = cache(self._digest)
        self._own = cache(self._source.own_digest)

    @staticmethod
    def cached(study: Study) -> "Numerics":
        """The same one for as long as no source file changes."""
        files = [path for folder in (PACKAGE, study.methods, study.networks) for path in python_files(folder)]
        return _cached(study, tuple((path, path.stat().st_mtime_ns, path.stat().st_size) for path in files))

    def _digest(self, part: str) -> str:
        if part == "loop":
            return self._source.digest([f"ensemblab.{root}" for root in LOOP], {"build_network": None})
        if part.startswith("network"):
            return self._source.digest(["ensemblab.models.build.build_network"], {"BUILDERS": part.split()[-1]})
        return self._source.digest([f"ensemblab.{part}"])

    def revision(self, part: str) -> str:
        listed, revision = register()["revisions"].get(part, (None, None))
        return str(revision) if listed == self.digest(part) else self.digest(part)

    def released(self) -> dict[str, str]:
        """The revision of every listed part: what a study pins."""
        return {part: self.revision(part) for part in register()["revisions"]}

    def of(self, job: Job) -> dict[str, str]:
        arch = job.network.arch
        parts = {"loop": "loop", "network": f"network {arch}" if arch in ARCHITECTURES else "network"}
        module, _, name = job.code.partition(":")
        parts |= {"teachers": "methods.predictors.method_of"} if job.teachers else {}
        if not module.startswith(OWN):
            parts["method"] = f"methods.{module}.{name}"
            return {role: self.revision(part) for role, part in parts.items()}
        digest, used = self._own(module.removeprefix(OWN), name)
        parts |= {name: f"{home.removeprefix('ensemblab.')}.{name}" for home, name in sorted(used)}
        return {role: self.revision(part) for role, part in parts.items()} | {"method": digest}


@lru_cache(maxsize=1)
def _cached(study: Study, _stamps: object) -> Numerics:
    return Numerics(study)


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
