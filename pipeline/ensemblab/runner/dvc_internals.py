"""All that knows DVC's insides. `pipeline.py` imports it only under a version of DVC that it was tested with.

`Pipeline` has the steps of `dvc.stage.Stage.run`, taken apart so that many commands can run between
them. dvc.lock is written once, on closing: rewriting it for each stage is most of DVC's overhead,
and until then the run cache remembers what has finished.
"""

import hashlib
import logging
import shutil
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from dvc.exceptions import DvcException
from dvc.lock import LockError
from dvc.repo import Repo, lock_repo
from dvc.repo.reproduce import get_active_graph, plan_repro
from dvc.rwlock import rwlock
from dvc.stage.cache import RunCacheNotFoundError, _can_hash, _get_cache_hash, _get_stage_hash
from dvc.stage.loader import StageLoader
from dvc.stage.run import _enforce_cmd_list, _make_cmd, get_executable
from dvc.stage.serialize import to_single_stage_lockfile
from dvc_data.hashfile.hash_info import HashInfo
from dvc_data.hashfile.meta import Meta
from dvc_data.hashfile.utils import get_mtime_and_size

from ensemblab.config.specs import Job
from ensemblab.errors import DISK_FULL, UserError
from ensemblab.runner.pipeline import LINKS, Sharing, Work, require_dvc_folder
from ensemblab.runs.handover import release
from ensemblab.study import Study

WITHOUT_GIT = {"core": {"no_scm": True}}
Hashed = tuple[Meta, HashInfo]


@contextmanager
def inside(root: Path) -> Iterator[None]:
    """Every call into DVC goes in this block: DVC names stages and paths from the working folder."""
    try:
        with chdir(root):
            yield
    except sqlite3.OperationalError as error:  # DVC remembers hashes in SQLite
        full = error.sqlite_errorname in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
        raise UserError(DISK_FULL if full else f"DVC cannot write its database of hashes: {error}") from error
    except DvcException as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise UserError(f"DVC: {error}{cause}") from error


def open_repository(root: Path, sharing: Sharing | None = None) -> Any:
    """`sharing` is for a copy. A folder that git does not know, such as a ZIP download, opens too."""
    require_dvc_folder(root)
    for name in ("dvc", "dvc_data", "dvc_objects"):
        logging.getLogger(name).setLevel(logging.ERROR)  # this turns its progress bars off too
    with inside(root):
        if sharing:
            copy = type("Copy", (Repo,), {"site_cache_dir": sharing.hashes})  # DVC has no setting for it
            return copy(str(root), config={**WITHOUT_GIT, "cache": {"dir": sharing.cache, "type": LINKS}})
        in_git = any((folder / ".git").exists() for folder in (root, *root.parents))
        return Repo(str(root), config=None if in_git else WITHOUT_GIT)


def stages_in_order(repo: Any) -> dict[Any, list[Any]]:
    """The stages that `dvc repro` visits, in its order, each with the stages whose outputs it reads."""
    graph = get_active_graph(repo.index.graph)
    wanted = [stage for stage in graph if stage.relpath == "dvc.yaml"]
    return {stage: list(graph.successors(stage)) for stage in plan_repro(graph, wanted)}


class Pipeline:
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
        with inside(self.study.root):
            for stage in self._repo.index.stages:
                if all(out.hash_info and not out.changed_cache() for out in stage.outs if out.use_cache):
                    stage.checkout(force=True)

    def kept_in_git(self) -> list[str]:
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
            for path, stages in by_file.items():
                with _restored_on_failure(Path(path.removesuffix(".yaml") + ".lock" * path.endswith(".yaml"))):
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


def sharing_of(study: Study) -> tuple[Sharing, list[str]]:
    """With the data that has changed since `dvc add`."""
    with open_repository(study.root) as repo, inside(study.root):
        added = [out for stage in repo.index.stages if stage.is_data_source for out in stage.outs]
        sharing = Sharing(repo.cache.local_cache_dir, str(Path(repo.site_cache_dir) / "sweeps"))
        return sharing, [str(out) for out in added if out.exists and out.changed()]


def spared_stages(study: Study, jobs: Sequence[Job], specs: dict[Path, bytes]) -> set[str]:
    """The stages, of `jobs` and upstream, that would not run once plan/ held `specs`.

    `dvc status` looks one step ahead, and not into the run cache. This walks the whole DAG with the
    hashes that each stage will find when its turn comes.
    """
    with open_repository(study.root) as repo, inside(study.root):
        stages = stages_in_order(repo)
        known: dict[Path, Hashed | None] = {path: _hash_of(text) for path, text in specs.items()}
        outputs: dict[Path, Any] = {}  # None for those of a stale stage

        def foresee(dep: Any) -> Hashed | None:
            path = Path(dep.fs_path)
            if path not in known:
                source = next((folder for folder in (path, *path.parents) if folder in outputs), None)
                if source:
                    known[path] = _hash_within(outputs[source], path)
                else:
                    known[path] = dep._get_hash_meta() if dep.exists else None
            return known[path]

        names = {job.stage for job in jobs}
        needed = {stage for stage in stages if stage.addressing in names}
        for stage in reversed(stages):
            needed.update(stages[stage] if stage in needed else ())
        settled = set()
        for stage in stages:
            if stage not in needed or not stage.cmd or stage.addressing in ("plan", "choose"):
                continue
            if not any(out.use_cache for out in stage.outs):  # such as `link`: it will write what it wrote before
                outputs |= {Path(out.fs_path): out for out in stage.outs if not out.exists and out.hash_info}
                continue
            if spared := stage.frozen or _spared(stage, foresee):
                settled.add(stage.addressing)
            outputs |= {Path(out.fs_path): out if spared else None for out in stage.outs}
    return settled


@contextmanager
def _restored_on_failure(path: Path) -> Iterator[None]:
    """DVC rewrites its files in place, so a full disk would leave half of one."""
    with TemporaryDirectory(dir=path.parent) as folder:
        spare = Path(folder) / path.name
        if path.exists():
            shutil.copy2(path, spare)
        try:
            yield
        except BaseException:
            spare.replace(path) if spare.exists() else path.unlink(missing_ok=True)
            raise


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


def _hash_of(text: bytes) -> Hashed:
    return Meta(size=len(text)), HashInfo("md5", hashlib.md5(text, usedforsecurity=False).hexdigest())


def _hash_within(out: Any, path: Path) -> Hashed | None:
    """The hash of `path` once the output that holds it is checked out."""
    if out is None:
        return None
    if path == Path(out.fs_path):
        return out.meta, out.hash_info
    part = out.get_obj(filter_info=str(path))
    return None if part is None else (Meta(), part.hash_info)


def _spared(stage: Any, foresee: Callable[[Any], Hashed | None]) -> bool:
    """Follows `StageCache.restore`. Leaves the stage's outputs with the hashes that they will have."""
    if stage.always_changed:
        return False
    locked = not stage.cmd_changed and all(out.hash_info for out in stage.outs)
    for dep in stage.deps:
        found = (dep.meta, dep.get_hash()) if dep in stage.params else foresee(dep)
        if found is None:
            return False
        locked = locked and dep.hash_info.value == found[1].value
        dep.meta, dep.hash_info = found
        if dep not in stage.params:
            dep.hash_name = "md5"
    if not locked:
        entry = _run_cache_entry(stage)
        if entry is None:
            return False
        StageLoader.fill_from_lock(stage, entry)
    return bool(stage.outs_cached())


def _run_cache_entry(stage: Any) -> Any:
    run_cache = stage.repo.stage_cache
    key = _get_cache_hash(to_single_stage_lockfile(stage), key=True)
    entries = list(Path(run_cache._get_cache_dir(key)).glob("*"))
    return run_cache._load_cache(key, max(entries, key=lambda path: path.stat().st_mtime).name) if entries else None
