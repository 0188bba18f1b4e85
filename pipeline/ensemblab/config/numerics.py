"""The revisions of the code that a job's numbers depend on.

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

from ensemblab.config.catalog import ARCHITECTURES
from ensemblab.config.own_networks import python_files
from ensemblab.config.source import PACKAGE, SourceTree
from ensemblab.config.specs import OWN, Job
from ensemblab.study import Study

REGISTER = Path(__file__).with_name("numerics.json")
LOOP = (
    "config.specs.Job",
    "data.folds.read_fold",
    "training.device.set_up",
    "training.features.with_features",
    "training.loop.Trainer",
    "training.context.JobContext",
    "tuning.data.without_test",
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
