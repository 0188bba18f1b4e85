"""Bring a study to the installed version, keeping every run whose numbers that version would give again."""

import json
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

from ensemblab import __version__
from ensemblab.config.choices import read_choices, with_choices
from ensemblab.config.keys import full_key, same_settings
from ensemblab.config.pin import read_pin
from ensemblab.config.plan import read_plan, write_if_changed, write_plan
from ensemblab.config.specs import Job, Plan
from ensemblab.data.store import read_info
from ensemblab.errors import UserError
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.runner.dvc_commands import dvc
from ensemblab.runner.git import Git
from ensemblab.runs.files import file_digest
from ensemblab.runs.folder import read_run, weights_file
from ensemblab.studies.earlier import FORMAT_1, adopt_earlier_work, cached_runs, is_sound
from ensemblab.studies.scaffold import install_files, managed_files, text_digest
from ensemblab.study import Study

ASIDE = "edits"


@dataclass(frozen=True)
class Upgrade:
    """What upgrading would do. `stale` has the reason for each trained job that it cannot keep.

    `in_place` are the jobs whose folder is kept as it stands, and `data` the stages whose prepared data is.
    """

    plan: Plan
    edits: list[str]
    in_place: list[Job]
    in_cache: list[Job]
    stale: dict[str, str]
    data: list[str]

    def describe(self) -> str:
        kept, untrained = len(self.in_place) + len(self.in_cache), len(self.plan.jobs) - len(self.stale)
        lines = [
            f"To ensemblab {__version__}: {kept} runs kept, {len(self.stale)} stale, {untrained - kept} untrained."
        ]
        for title, found in (("keeps", {job.name: "" for job in self.in_place + self.in_cache}), ("stale", self.stale)):
            arms = Counter((name.rpartition("/")[0], why) for name, why in found.items())
            lines += [f"  {title} {arm} ({n} seed{'s' * (n > 1)}){why and ': '}{why}" for (arm, why), n in arms.items()]
        for name in sorted({data.name for data in self.plan.datasets} - {name.partition("@")[2] for name in self.data}):
            lines.append(f"  {name} is prepared again, and its runs go stale only if it comes out differently")
        return "\n".join(lines + [f"  edited by you: {name}" for name in self.edits])


def preview(study: Study) -> Upgrade:
    """Changes nothing."""
    plan, edits, cached = make_plan(load_params(study), study), _edits(study), cached_runs(study)
    in_place, in_cache, stale, weights = [], [], {}, dict[str, dict[str, str]]()
    for job in with_choices(plan, read_choices(plan, study)).jobs:
        teacher = weights.get(job.teacher.run, {}).get(job.teacher.weights, "other") if job.teacher else None
        data = (
            read_info(folder).fingerprint
            if ((folder := study.data(job.dataset)) / "arrays/info.json").exists()
            else None
        )
        why = _why_stale(study, job, data, teacher) if (study.run(job.name) / "run.json").exists() else ""
        if why is None:
            in_place.append(job)
            weights[job.name] = read_run(study.run(job.name)).outcome.weights
        elif earlier := cached.get(full_key(job, data or "", teacher)):
            in_cache.append(job)
            weights[job.name] = earlier.record.outcome.weights if earlier.record.outcome else {}
        elif why:
            stale[job.name] = why
    _require_at_hand(study, [job for job in plan.jobs if job.name not in weights and job.name not in stale])
    if study.upgrade_journal.exists():
        return Upgrade(plan, edits, in_place, in_cache, stale, json.loads(study.upgrade_journal.read_bytes()))
    return Upgrade(plan, edits, in_place, in_cache, stale, [] if edits else _current_data(study, plan))


def apply(study: Study, upgrade: Upgrade, set_aside: bool) -> None:
    """Every step can be taken again, and until the last one the stages refuse to run."""
    if upgrade.edits and not set_aside:
        raise UserError(
            f"Nothing was changed, since the upgrade would replace files that you edited: {', '.join(upgrade.edits)}. "
            f"With --set-aside they are kept under {ASIDE}/. A method of your own then belongs in methods/."
        )
    write_if_changed(study.upgrade_journal, json.dumps(upgrade.data).encode())
    for name in upgrade.edits:
        kept = study.root / ASIDE / name
        while kept.exists() and kept.read_bytes() != (study.root / name).read_bytes():
            kept = kept.with_name(f"{kept.name}.newer")
        write_if_changed(kept, (study.root / name).read_bytes())
    if not _is_checkout(study):
        install_files(study)
        shutil.rmtree(retired := study.state / "retired", ignore_errors=True)
        if (copy := study.root / "pipeline" / "ensemblab").exists():
            shutil.move(copy, retired)  # at once, so that nothing finds half a package
            shutil.rmtree(retired)
        if copy.parent.is_dir() and not any(copy.parent.iterdir()):
            copy.parent.rmdir()
    adopt_earlier_work(study)
    write_plan(upgrade.plan, study)
    _drop_renamed_stages(study.root / "dvc.lock")
    dvc(study, "commit", "--force", "--", "plan", *upgrade.data, *_recordable(study, upgrade))
    if (study.root / ".git").exists() and not _is_checkout(study):  # an experiment sees only what git tracks
        Git(study.root, {})("add", "--", *managed_files(), study.pin.name, "stages/grids.json", "methods/README.md")
    study.upgrade_journal.unlink()


def _recordable(study: Study, upgrade: Upgrade) -> list[str]:
    """The stages whose inputs are in place too. DVC would file any other under the wrong ones, or fail.

    Those run again, and a job that is kept then finds its run at hand.
    """
    skipped = [job for job in upgrade.plan.skipped if (study.run(job.name) / "weights" / "SKIPPED").exists()]
    jobs = [job for job in (*upgrade.in_place, *skipped) if (study.data(job.dataset) / "arrays").exists()]
    names = {job.name for job in jobs}
    return [job.stage for job in jobs if not job.teacher or job.teacher.run in names]


def _is_checkout(study: Study) -> bool:
    """ensemblab's own repository, whose code git brings up to date."""
    return (study.root / "pipeline" / "ensemblab" / "stages").is_dir()


def _edits(study: Study) -> list[str]:
    """The files that the upgrade would replace or remove, and that no version wrote as they are."""
    if _is_checkout(study):
        return []
    written = [FORMAT_1["files"], {name: text_digest(text) for name, text in managed_files().items()}]
    written += [pin.files] if (pin := read_pin(study)) else []
    copy = [path for path in (study.root / "pipeline" / "ensemblab").rglob("*") if "__pycache__" not in path.parts]
    paths = {
        path.relative_to(study.root).as_posix(): path for path in (*copy, *map(study.root.joinpath, managed_files()))
    }
    present = {name: text_digest(path.read_bytes()) for name, path in paths.items() if path.is_file()}
    return sorted(name for name, digest in present.items() if all(files.get(name) != digest for files in written))


def _why_stale(study: Study, job: Job, data: str | None, teacher: str | None) -> str | None:
    try:
        run = read_run(study.run(job.name))
        run.array("test_logits")
    except UserError:
        return "its folder is damaged"
    record, files = run.record, {weights_file(run.folder, name): sha for name, sha in run.outcome.weights.items()}
    changed = sorted(role for role, revision in job.revisions.items() if record.job.revisions.get(role) != revision)
    reasons = {
        "its folder is damaged": any(not path.is_file() or file_digest(path) != sha for path, sha in files.items()),
        "it was trained by edited code": not is_sound(record),
        "params.yaml has changed since it trained": not same_settings(record.job, job),
        f"this version has other numerics for its {' and '.join(changed)}": bool(changed),
        "its data has changed": record.inputs.data != data,
        "its teacher is stale": record.inputs.teacher != teacher,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _require_at_hand(study: Study, untrained: list[Job]) -> None:
    """A clone's dvc.lock names runs that are only on a remote. After the upgrade, DVC would no longer ask for them."""
    lock = study.root / "dvc.lock"
    stages = YAML(typ="safe").load(lock)["stages"] if lock.exists() and untrained else {}
    recorded = {out["path"] for stage in stages.values() for out in stage.get("outs", ()) if out.get("nfiles", 0) > 1}
    absent = [job.name for job in untrained if f"runs/{job.name}" in recorded and not study.run(job.name).exists()]
    if absent and dvc(study, "remote", "list").strip():
        raise UserError(
            f"{len(absent)} runs of dvc.lock are not here, such as {absent[0]}. First: dvc pull --run-cache"
        )


def _current_data(study: Study, plan: Plan) -> list[str]:
    """The data stages that are up to date but for ensemblab's own code."""
    before = read_plan(study).datasets if (study.plan / "plan.json").exists() else []
    status = json.loads(dvc(study, "status", "--json"))

    def current(stage: str) -> bool:
        changes = [
            change.get("changed deps", "?") if isinstance(change, dict) else "?" for change in status.get(stage, ())
        ]
        return all(path.startswith(("pipeline/", "stages/")) for paths in changes for path in paths)

    groups = [data.stages for data in plan.datasets if data in before and study.data(data.name).exists()]
    return [stage for stages in groups if all(map(current, stages)) for stage in stages]


def _drop_renamed_stages(lock: Path) -> None:
    """`teacher` was a group of jobs, and is now only a target."""
    if lock.exists():
        yaml, scratch = YAML(), lock.with_name("dvc.lock.part")
        content = yaml.load(lock)
        for name in [
            name for name, stage in content["stages"].items() if name.startswith("teacher@") and "outs" in stage
        ]:
            del content["stages"][name]
        yaml.dump(content, scratch)
        scratch.replace(lock)
