"""DVC's side of running a stage: what `dvc repro` does before its command, and after.

These are the steps of `dvc.stage.Stage.run`, taken apart so that many commands can run between
them. dvc.lock is written once, on closing: rewriting it for each stage is most of DVC's overhead,
and until then the run cache remembers what has finished.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dvc.lock import LockError
from dvc.repo import lock_repo
from dvc.rwlock import rwlock
from dvc.stage.cache import RunCacheNotFoundError, _can_hash, _get_stage_hash
from dvc.stage.run import _enforce_cmd_list, _make_cmd, get_executable
from dvc_data.hashfile.utils import get_mtime_and_size

from ensemblab.errors import UserError
from ensemblab.results.handover import release
from ensemblab.runner.repository import Sharing, inside, open_repository, stages_in_order
from ensemblab.study import Study


@dataclass(frozen=True)
class Work:
    """A stage that has to run. Two with the same `key` would give the same outputs."""

    commands: list[str]
    shell: list[str]
    folder: str
    key: str | None
    stamps: dict[str, object]


class Pipeline:
    """The stages of one folder. `upstream` lists them in `dvc repro`'s order, each with those that it reads."""

    def __init__(self, study: Study, repo: Any) -> None:
        self.study = study
        self._repo = repo
        self._recorded: set[str] = set()
        with inside(study.root):
            order = stages_in_order(repo)
            self._stages = {stage.addressing: stage for stage in order}
            self.upstream = {stage.addressing: {other.addressing for other in order[stage]} for stage in order}

    def begin(self, name: str) -> Work | Literal["fresh", "restored"]:
        """Settle the stage from the cache where `dvc repro` would; else clear its outputs for a run."""
        stage = self._stages[name]
        with inside(self.study.root):
            if not stage.changed():
                return "fresh"
            if stage.frozen or not stage.cmd:
                stage.run()  # only hashes its files, or imports them
                self._recorded.add(name)
                return "restored"
            stamps = _stamps(stage)
            stage.remove_outs()
            try:
                self._repo.stage_cache.restore(stage)
            except RunCacheNotFoundError:
                stage.save_deps()
            else:
                self._record(stage)
                return "restored"
            # What the lock file says of the outputs no longer goes with these inputs.
            for out in stage.outs:
                out.clear()
            key = _get_stage_hash(stage) if _is_run_cached(stage) and _can_hash(stage) else None
            return Work(_enforce_cmd_list(stage.cmd), _make_cmd(get_executable(), "")[:-1], stage.wdir, key, stamps)

    def finish(self, name: str, work: Work) -> None:
        """Record a stage whose commands succeeded, under the hashes that its inputs had before they ran."""
        stage = self._stages[name]
        with inside(self.study.root):
            if changed := [path for path, stamp in _stamps(stage).items() if stamp != work.stamps[path]]:
                stage.remove_outs()
                release(self.study, name)
                raise UserError(f"{', '.join(changed)} changed while the stage ran, so its result was not kept.")
            self._record(stage)
            release(self.study, name)

    def check_out(self) -> None:
        """Fill a new copy of a study from the cache, as DVC does for a queued experiment."""
        with inside(self.study.root):
            for stage in self._repo.index.stages:
                if all(out.hash_info and not out.changed_cache() for out in stage.outs if out.use_cache):
                    stage.checkout(force=True)

    def kept_in_git(self) -> list[str]:
        """The outputs that DVC does not cache, relative to the study."""
        outs = (out for stage in self._stages.values() for out in stage.outs)
        return [
            str(Path(out.fs_path).relative_to(self.study.root)) for out in outs if out.is_in_repo and not out.use_cache
        ]

    def write_lock(self) -> None:
        by_file: dict[str, list[Any]] = {}
        for name, stage in self._stages.items():
            if name in self._recorded:
                by_file.setdefault(stage.path, []).append(stage)
        with inside(self.study.root), self._repo.scm_context(quiet=True):
            for stages in by_file.values():
                stages[0].dvcfile.dump_stages(stages, update_pipeline=False)
        self._recorded.clear()

    def _record(self, stage: Any) -> None:
        stage.save_outs()
        stage.commit()
        if _is_run_cached(stage):
            self._repo.stage_cache.save(stage)
        self._recorded.add(stage.addressing)


@contextmanager
def open_pipeline(study: Study, sharing: Sharing | None = None) -> Iterator[Pipeline]:
    """Holds DVC's lock throughout, and writes dvc.lock however the block ends."""
    with open_repository(study.root, sharing) as repo, ExitStack() as stack:
        try:
            stack.enter_context(lock_repo(repo))
            # `dvc repro` lets go of that lock while a command runs, and keeps only this one.
            hardlink = repo.config["core"].get("hardlink_lock", False)
            stack.enter_context(rwlock(repo.tmp_dir, repo.fs, " ".join(sys.argv), [], [repo.root_dir], hardlink))
        except LockError as error:
            raise UserError("Another `ensemblab run` or DVC command is at work in this study. Let it end.") from error
        pipeline = Pipeline(study, repo)
        stack.callback(pipeline.write_lock)
        yield pipeline


def _is_run_cached(stage: Any) -> bool:
    return all(out.use_cache or out.is_metric or out.is_plot for out in stage.outs)


def _stamps(stage: Any) -> dict[str, object]:
    """Files go by their times, not their hashes: an edit that was undone may still have been imported."""

    def stamp(dep: Any) -> object:
        if not dep.exists:
            return None
        if dep in stage.params or dep.protocol != "local":
            return dep.get_hash()
        return get_mtime_and_size(dep.fs_path, dep.fs, dep.dvcignore)

    return {dep.def_path: stamp(dep) for dep in stage.deps}
