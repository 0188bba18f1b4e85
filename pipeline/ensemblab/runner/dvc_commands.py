"""What `dvc_internals` does, by DVC's documented commands alone: each stage is a `dvc repro` of its own."""

import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, Literal

from ensemblab.config.specs import Job
from ensemblab.errors import UserError
from ensemblab.runner.pipeline import LINKS, Sharing, Work, require_dvc_folder
from ensemblab.study import Study


class CommandPipeline:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.upstream = _graph(study)
        self._due: set[str] | None = None

    def begin(self, name: str) -> Work | Literal["fresh"]:
        if self._due is None:  # once, since `dvc status` refuses to look while a stage runs
            self._due = _downstream(set(_status(self.study)), self.upstream)
        if name not in self._due:
            return "fresh"
        # The same stage of several copies takes turns, so that the run cache can spare all but the first.
        command = f"exec python -P -m dvc --wait-for-lock repro --single-item -- {shlex.quote(name)}"
        return Work([command], ["sh", "-c"], str(self.study.root), name, {}, exact=False)

    def finish(self, name: str, work: Work) -> None:
        """`dvc repro` has recorded it."""

    def write_lock(self) -> None:
        """`dvc repro` has written it."""

    def check_out(self) -> None:
        dvc(self.study, "checkout", "--force", "--allow-missing")

    def kept_in_git(self) -> list[str]:
        return [self.study.reports.name]


@contextmanager
def open_pipeline(study: Study, sharing: Sharing | None = None) -> Iterator[CommandPipeline]:
    if sharing:
        for setting in (("core.no_scm", "true"), ("cache.dir", sharing.cache), ("cache.type", LINKS)):
            dvc(study, "config", "--local", *setting)
    yield CommandPipeline(study)


def sharing_of(study: Study) -> tuple[Sharing, list[str]]:
    added = [change for name, changes in _status(study).items() if name.endswith(".dvc") for change in changes]
    outs = [out for change in added if isinstance(change, dict) for out in change.get("changed outs", {}).items()]
    return Sharing(dvc(study, "cache", "dir").strip(), ""), [path for path, state in outs if state == "modified"]


def spared_stages(study: Study, jobs: Sequence[Job], specs: dict[Path, bytes]) -> set[str]:
    """No command looks into the run cache, so only what is up to date counts."""
    reads = {name: sources - {"choose"} for name, sources in _graph(study).items()}  # its keys are in `specs` too
    edited = {path for path, text in specs.items() if not path.exists() or path.read_bytes() != text}
    changed = {job.stage for job in jobs if edited & {study.job_spec(job.name), study.data_spec(job.dataset)}}
    changed |= _status(study).keys() - {"plan"}  # what the plan will change is in `specs`
    return reads.keys() - _downstream(changed, reads)


def dvc(study: Study, *arguments: str) -> str:
    require_dvc_folder(study.root)
    command = [sys.executable, "-P", "-m", "dvc", *arguments]
    done = subprocess.run(command, cwd=study.root, capture_output=True, text=True, start_new_session=True, check=False)
    if done.returncode:
        raise UserError(f"dvc {arguments[0]} failed: {done.stderr.strip().removeprefix('ERROR: ')}")
    return done.stdout


def _status(study: Study) -> dict[str, list[Any]]:
    return dict(json.loads(dvc(study, "status", "--json")))


def _graph(study: Study) -> dict[str, set[str]]:
    reads: dict[str, set[str]] = {}
    for source, name in re.findall(r'(?m)^\s*(?:"(.+)" -> )?"(.+?)";?$', dvc(study, "dag", "--dot", "dvc.yaml")):
        reads.setdefault(name, set()).update(filter(None, [source]))
    if not reads:
        raise UserError("`dvc dag --dot` lists no stage that ensemblab can read. Use `dvc repro`.")
    return {name: reads.get(name, set()) for name in TopologicalSorter(reads).static_order()}


def _downstream(changed: set[str], reads: dict[str, set[str]]) -> set[str]:
    for name, sources in reads.items():
        if sources & changed:
            changed.add(name)
    return changed
