"""Bring a study to the installed version, keeping every run whose numbers that version would give again."""

import json
import shutil
from collections import Counter
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from io import StringIO

import numpy as np
from ruamel.yaml import YAML

from ensemblab import __version__
from ensemblab.commands import Git, dvc
from ensemblab.config import format1
from ensemblab.config.keys import same_settings
from ensemblab.config.numerics import read_pin
from ensemblab.config.plan import write_plan
from ensemblab.config.specs import DataSpec, Job, Plan
from ensemblab.data.store import read_info
from ensemblab.errors import UserError
from ensemblab.files import write_if_changed
from ensemblab.migrate.defaults import migrated_params, predates_0_3
from ensemblab.migrate.splits import KeptSplits, kept_splits
from ensemblab.plan.load import parse_params
from ensemblab.plan.planner import make_plan
from ensemblab.runs.folder import Record, read_run
from ensemblab.runs.store import Store, known_code, run_key
from ensemblab.schedule.policy import Policy
from ensemblab.schedule.status import current_data
from ensemblab.sources.listing import some
from ensemblab.sources.own import list_own
from ensemblab.studies.scaffold import install_files, managed_files, text_digest
from ensemblab.study import Study

ASIDE = "edits"


@dataclass(frozen=True)
class Upgrade:
    """What upgrading would do. `stale` has the reason for each trained job that it cannot keep.

    `params` is the new params.yaml, with the keys `added`. `data` are the data sets that are kept as prepared.
    """

    plan: Plan
    params: str
    added: list[str]
    edits: list[str]
    kept: list[str]
    trials: int
    stale: dict[str, str]
    data: list[str]
    splits: list[KeptSplits]

    def describe(self) -> str:
        untrained = len(self.plan.jobs) - len(self.stale) - len(self.kept)
        counts = f"{len(self.kept)} runs kept, {len(self.stale)} stale, {untrained} untrained"
        lines = [f"To ensemblab {__version__}: {counts}."]
        for title, found in (("keeps", dict.fromkeys(self.kept, "")), ("stale", self.stale)):
            arms = Counter((name.rpartition("/")[0], why) for name, why in found.items())
            lines += [f"  {title} {arm} ({n} seed{'s' * (n > 1)}){why and ': '}{why}" for (arm, why), n in arms.items()]
        lines += [f"  keeps {self.trials} jobs of tuning"] * bool(self.trials)
        lines += [f"  {kept.describe()}" for kept in self.splits]
        lines += [f"  adds to params.yaml {line}" for line in self.added]
        for name in (data.name for data in self.plan.datasets if data.name not in self.data):
            lines.append(f"  {name} is prepared again, and its runs go stale only if it comes out differently")
        return "\n".join(lines + [f"  edited by you: {name}" for name in self.edits])


def preview(study: Study) -> Upgrade:
    """Changes nothing."""
    (params, added), edits = migrated_params(study), _edits(study)
    plan = make_plan(parse_params(YAML(typ="safe", pure=True).load(params), study), study)
    absent = [data.name for data in plan.datasets if not (study.data(data.name) / "arrays/info.json").exists()]
    suspect = [data for data in plan.datasets if data.path and (predates_0_3(study) or study.upgrade_journal.exists())]
    misread = {data.name: why for data in suspect if (why := misreading(study, data))}
    policy = Policy(study, plan, read_only=True, stale_data=[*absent, *misread])
    policy.look_up(plan.jobs)
    left = [job for job in plan.jobs if job.name not in policy.runs]
    trained = [job for job in left if (study.run(job.name) / "run.json").exists()]
    stale = {job.name: misread.get(job.dataset) or _why_stale(policy, job) for job in trained}
    _require_at_hand(study, [job for job in left if job.name not in stale])
    if study.upgrade_journal.exists():
        data = json.loads(study.upgrade_journal.read_bytes())
    else:
        data = [] if edits else [spec.name for spec in current_data(study, plan) if spec.name not in misread]
    kept = [job.name for job in plan.jobs if job.name in policy.runs]
    splits = kept_splits(study, plan.datasets) if predates_0_3(study) else []
    return Upgrade(plan, params, added, edits, kept, len(policy.runs) - len(kept), stale, data, splits)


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
    for splits in upgrade.splits:  # before the pin, which says that these steps have been taken
        splits.write(study)
    if upgrade.added:
        write_if_changed(study.params, upgrade.params.encode())
    if not study.is_checkout:
        _replace_files(study)
    _store_earlier_work(study)
    write_plan(upgrade.plan, study)
    if stages := [stage for data in upgrade.plan.datasets if data.name in upgrade.data for stage in data.stages]:
        dvc(study.root, "commit", "--force", "--", *stages)
    if (study.root / ".git").exists() and not study.is_checkout:  # an experiment sees only what git tracks
        Git(study.root, {})("add", "--", *managed_files(), study.pin.name, "methods/README.md")
    study.upgrade_journal.unlink()


def _written_earlier(study: Study) -> list[dict[str, str]]:
    """The digests of the files that earlier versions wrote into the study."""
    return [format1.FILES, pin.files] if (pin := read_pin(study)) else [format1.FILES]


def _edits(study: Study) -> list[str]:
    """The files that the upgrade would replace or remove, and that no version wrote as they are."""
    if study.is_checkout:  # git brings its code up to date
        return []
    written = [*_written_earlier(study), {name: text_digest(text) for name, text in managed_files().items()}]
    copy = (path for path in (study.root / "pipeline" / "ensemblab").rglob("*") if "__pycache__" not in path.parts)
    names = {*(path.relative_to(study.root).as_posix() for path in copy), *managed_files(), *_stage_files(study)}
    present = {name: text_digest(path.read_bytes()) for name in names if (path := study.root / name).is_file()}
    return sorted(name for name, digest in present.items() if all(files.get(name) != digest for files in written))


def _stage_files(study: Study) -> set[str]:
    return {name for files in _written_earlier(study) for name in files if name.startswith("stages/")}


def _replace_files(study: Study) -> None:
    for name in (*_stage_files(study) - managed_files().keys(), "stages/grids.json"):
        (study.root / name).unlink(missing_ok=True)
    install_files(study)
    for output in (b"/trained", b"/reports/labels.html", b"/reports/predictions.csv"):
        if output not in (ignored := (study.root / ".gitignore").read_bytes()).split():
            write_if_changed(study.root / ".gitignore", ignored.rstrip() + b"\n" + output + b"\n")
    shutil.rmtree(retired := study.state / "retired", ignore_errors=True)
    if (copy := study.root / "pipeline" / "ensemblab").exists():
        shutil.move(copy, retired)  # at once, so that nothing finds half a package
        shutil.rmtree(retired)
    with suppress(OSError):  # the user has files in it
        copy.parent.rmdir()


def _store_earlier_work(study: Study) -> None:
    """Before 0.3 each job was a stage. Its run goes to the store, and its entry leaves dvc.lock."""
    store, lock = Store(study), study.root / "dvc.lock"
    for name in _job_stages(study).values():
        if not (study.run(name) / "run.json").exists():
            for folder in store.cached.folders(name):
                store.keep(folder)
    for pattern in ("runs/*/*/*/*", "tuning/*/*/*/*", ".ensemblab/finished/*/run", ".ensemblab/kept/*"):
        for folder in study.root.glob(pattern):
            store.keep(folder)
    skipped = [path.parents[1] for path in study.root.glob("runs/*/*/*/*/weights/SKIPPED")]
    for folder in (*skipped, study.root / "tuning" / ".keys", study.state / "finished", study.state / "kept"):
        shutil.rmtree(folder, ignore_errors=True)
    (study.root / "runs" / ".expanded").unlink(missing_ok=True)
    for folder in list(study.state.glob("work/*")):  # format 1 named its checkpoints by other keys
        with suppress(FileNotFoundError, ValueError):
            record = Record.model_validate_json((folder / "attempt.json").read_bytes())
            if known_code(record) and not folder.with_name(run_key(record)).exists():
                folder.rename(folder.with_name(run_key(record)))
    if lock.exists():
        content, gone = YAML().load(lock), ("expand", "choose", *_job_stages(study))
        for name in [name for name in content["stages"] if name in gone or name.startswith("teacher@")]:
            del content["stages"][name]
        YAML().dump(content, scratch := lock.with_name("dvc.lock.part"))
        scratch.replace(lock)


def _job_stages(study: Study, least_files: int = 0) -> dict[str, str]:
    """The name of each job that dvc.lock has a stage for, by that stage. A skipped job's folder had one file."""
    stages = YAML(typ="safe").load(lock)["stages"] if (lock := study.root / "dvc.lock").exists() else {}
    outs = [(name, out) for name, stage in stages.items() for out in stage.get("outs", ())]
    paths = {name: out["path"].split("/") for name, out in outs if out.get("nfiles", 0) >= least_files}
    return {name: "/".join(job) for name, (top, *job) in paths.items() if top in ("runs", "tuning") and len(job) == 4}


def misreading(study: Study, spec: DataSpec) -> str | None:
    """What a version before 0.3 read wrongly in this prepared data, if anything. Only such data is prepared again.

    Only the source tells, so data whose source is not at hand is kept.
    """
    with suppress(UserError, OSError), redirect_stderr(StringIO()):
        info, path = read_info(study.data(spec.name)), study.root / str(spec.path)
        listing = list_own(path, spec.size, spec.fit, spec.intensity, spec.evaluation_only)
        if gone := [repr(name) for name in info.classes if name not in listing.classes]:
            return f"its labels were misread: {some(gone, 3)} should not have been a class"
        if not info.intensity and listing.calibrate(np.flatnonzero(spec.evaluation_only | (listing.splits == "train"))):
            return "its images of over 8 bits were stored with nearly no contrast"
    return None


def _why_stale(policy: Policy, job: Job) -> str:
    folder, data = policy.study.run(job.name), policy.study.data(job.dataset)
    with suppress(UserError):
        if not known_code(read_run(folder).record):
            return "it was trained by edited code"
    if not (run := policy.store.read(folder)):
        return "its folder is damaged"
    record, job = run.record, policy.due.get(job.name, (job,))[0]
    search = policy.plan.search_for(job)
    changed = sorted(role for role, revision in job.revisions.items() if record.job.revisions.get(role) != revision)
    prepared = (data / "arrays/info.json").exists()
    reasons = {
        f"this version has other numerics for its {' and '.join(changed)}": bool(changed),
        "its method overwrote trained weights, or thawed frozen ones": job.keeps != record.job.keeps,
        "its data is not prepared": not prepared,
        "its data has changed": prepared and record.inputs.data != read_info(data).fingerprint,
        "its tuning has trials to run": bool(search and search.arm not in policy.choices),
        "params.yaml has changed since it trained": not same_settings(record.job, job),
    }
    return next((reason for reason, holds in reasons.items() if holds), "its teacher is stale")


def _require_at_hand(study: Study, untrained: list[Job]) -> None:
    """A clone's dvc.lock names runs that are only on a remote. After the upgrade, DVC would no longer ask for them."""
    recorded = set(_job_stages(study, least_files=2).values())
    absent = [job.name for job in untrained if job.name in recorded and not study.run(job.name).exists()]
    if absent and dvc(study.root, "remote", "list").strip():
        raise UserError(f"{len(absent)} runs of dvc.lock are absent, such as {absent[0]}. First: dvc pull --run-cache")
