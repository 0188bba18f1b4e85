"""Which jobs `dvc repro` would train, worked out without running or changing anything.

`dvc status` looks one step ahead, and not into the run cache. This walks the whole DAG with the
hashes that each stage will find when its turn comes.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dvc.stage.cache import _get_cache_hash
from dvc.stage.loader import StageLoader
from dvc.stage.serialize import to_single_stage_lockfile
from dvc_data.hashfile.hash_info import HashInfo
from dvc_data.hashfile.meta import Meta

from ensemblab.config.plan import write_plan
from ensemblab.config.specs import Plan
from ensemblab.runner.repository import inside, open_repository, stages_in_order
from ensemblab.study import Study

Hashed = tuple[Meta, HashInfo]


def stale_jobs(study: Study, plan: Plan) -> set[str]:
    """The names of the jobs that are neither up to date nor in DVC's cache.

    `plan` may be newer than plan/. Whatever reads a stale stage's output counts as stale, though
    DVC will spare it if that output comes out the same.
    """
    with open_repository(study.root) as repo, inside(study.root):
        stages = stages_in_order(repo)
        known: dict[Path, Hashed | None] = dict(_spec_hashes(study, plan))
        outputs: dict[Path, Any] = {}  # None for those of a stale stage

        def foresee(dep: Any) -> Hashed | None:
            path = Path(dep.fs_path)
            if path not in known:
                source = next((folder for folder in (path, *path.parents) if folder in outputs), None)
                known[path] = _hash_within(outputs[source], path) if source else _hash_on_disk(dep)
            return known[path]

        needed = _with_upstream({job.stage for job in plan.jobs}, stages)
        settled = set()
        for stage in stages:
            if stage not in needed or not stage.cmd or any(Path(out.fs_path) == study.plan for out in stage.outs):
                continue
            if not any(out.use_cache for out in stage.outs):  # such as `link`: it will write what it wrote before
                outputs |= {Path(out.fs_path): out for out in stage.outs if not out.exists and out.hash_info}
                continue
            if spared := stage.frozen or _spared(stage, foresee):
                settled.add(stage.addressing)
            outputs |= {Path(out.fs_path): out if spared else None for out in stage.outs}
    return {job.name for job in plan.jobs if job.stage not in settled}


def _with_upstream(names: set[str], stages: dict[Any, list[Any]]) -> set[Any]:
    needed = {stage for stage in stages if stage.addressing in names}
    for stage in reversed(stages):
        if stage in needed:
            needed.update(stages[stage])
    return needed


def _spec_hashes(study: Study, plan: Plan) -> dict[Path, Hashed]:
    with TemporaryDirectory() as folder:
        scratch = Study.at(Path(folder))
        write_plan(plan, scratch)
        specs = {
            study.root / path.relative_to(scratch.root): path.read_bytes() for path in scratch.plan.rglob("*.json")
        }
    return {
        path: (Meta(size=len(text)), HashInfo("md5", hashlib.md5(text, usedforsecurity=False).hexdigest()))
        for path, text in specs.items()
    }


def _hash_on_disk(dep: Any) -> Hashed | None:
    return dep._get_hash_meta() if dep.exists else None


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
