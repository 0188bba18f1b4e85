"""Give every run its role, name, parent and description, from its tags and from what the study's folder holds now."""

import re
from contextlib import suppress

from ensemblab.config.plan import read_plan
from ensemblab.errors import UserError
from ensemblab.study import Study
from ensemblab.tracking.experiment import NAME, NOTE, PARENT, SHARED, SOURCES, SWEEP, TEACHER, TITLE, Run, Store
from ensemblab.tracking.mirror import report_rows, report_uid, stored_records
from ensemblab.tracking.views import link, links, save_study_views

COLOUR, OF_TUNING = "mlflow.runColor", re.compile(r".*/(trial\d+|tuning)")
CURVES = {
    "test": "The curves are of test images, so choose nothing by them.",
    "train": "There are no validation images, so the curves are of training images.",
}


def assign_roles(study: Study, store: Store) -> None:
    runs, current = list(store.known.values()), _current(study, store)
    by_id, titles, groups = {run.id: run for run in runs}, set[str](), set[str]()
    sweeps = [run for run in runs if run.tags.get("method") in ("sweep", "sweep_point")]
    parents = {tag: run for run in sweeps for tag in _sweep_tags(run)}
    # Where two runs would have one title, the current one gets it, or else the newer.
    for number, run in sorted(enumerate(runs), key=lambda each: (current.get(each[1].name) is not each[1], -each[0])):
        had, former = run.tags, by_id.get(run.tags.get(PARENT, ""))
        users = [parents.get((key, "sweep" if value == SHARED else value)) for key, value in _sweep_tags(run)]
        parent = former if former and former in users else next(filter(None, users), None)
        if run in sweeps:
            run.update({"role": "sweep"})
            continue
        if OF_TUNING.fullmatch(run.name):
            role, title, parent = "tuning", run.name, former
        elif current.get(run.name) is run:
            role, title, parent = "current", run.name, None
        elif parent:
            role, title = "sweep", f"{run.name} ({parent.name})"
        else:
            role = "experiment" if "dvc_experiment" in had else "superseded"
            title = f"{run.name} ({had.get('dvc_experiment', role)}, {run.uid[:8]})"
        titles.add(title := f"{title} ({run.uid[:8]})" if title in titles else title)
        if teacher := store.known.get(had.get(TEACHER, "")):
            run.update({"teacher_run_id": teacher.id})
        note = _description(run, role, parent, current.get(run.name), by_id)
        tags = {"role": role, PARENT: parent.id if parent else None, NOTE: "\n\n".join(filter(None, note))}
        if _has_our_title(run, former):
            tags |= {NAME: run.name, TITLE: title[:250]}
        if "dataset" in had:  # MLflow's own colours often repeat among an arm's seeds
            group = run.name.removesuffix(f"/seed{had.get('seed')}")
            tags |= {"group": group, COLOUR: had.get(COLOUR) or f"#{number * 0x4F9B61 & 0xDFBFDF:06x}"}
            groups |= {group} if role == "current" else set()
        run.update(tags)
    save_study_views(store, sorted(groups))


def _current(study: Study, store: Store) -> dict[str, Run]:
    """By name. Where a run has no folder, as in a clone or while it trains, the latest counts."""
    latest = {
        run.name: run
        for run in store.known.values()
        if run.tags.get("role") == "current"
        or ("dvc_experiment" not in run.tags and ("role" not in run.tags or run.status == "RUNNING"))
    }
    current = dict(latest)
    for record in (record for record in stored_records(study).values() if record.uid in store.known):
        attempt = latest.get(record.job.name)
        if not (attempt and attempt.status == "RUNNING" and attempt.info.start_time > 1000 * record.started):
            current[record.job.name] = store.known[record.uid]
    with suppress(UserError):  # there may be no plan
        planned = {job.name for job in read_plan(study).jobs}
        current = {name: run for name, run in current.items() if name in planned or OF_TUNING.fullmatch(name)}
    rows, trained = report_rows(study.reports), {run.uid for run in current.values()}
    for run in (store.known[row["uid"]] for row in rows if row["sources"] and row["uid"] in store.known):
        current |= {run.name: run} if trained.issuperset(run.tags.get(SOURCES, "").split()) else {}
    report = store.known.get(uid) if (uid := report_uid(study.reports)) else latest.get("report")
    if report and rows and all(row["uid"] in trained for row in rows if not row["sources"]):
        current["report"] = report
    return current


def _has_our_title(run: Run, parent: Run | None) -> bool:
    """Earlier releases kept no checksum of a title, so it must also be one that they could have given."""
    name = re.escape(run.name) if NAME in run.tags else r"report|\S+/(seed\d+|deep_ensemble)"
    endings = [origin + run.uid[:8] for origin in ("", "superseded, ", f"{run.tags.get('dvc_experiment')}, ")]
    ending = "|".join(map(re.escape, [*endings, parent.name] if parent else endings))
    return bool(re.fullmatch(rf"({name})( \(({ending})\))*", run.tags[TITLE]))


def _description(run: Run, role: str, parent: Run | None, current: Run | None, by_id: dict[str, Run]) -> list[str]:
    had, kind = run.tags, "report" if run.tags.get("method") == "report" else "run"
    if "chosen" in had:
        return [f"Tuning chose `{had['chosen']}` on validation images. The trials are nested under this run."]
    if role == "tuning":
        return ["**This is a trial of tuning, and no result.** It never saw the test images."]
    whose = f"the study's current {kind}"
    lines = [f"This is {whose}." if role == "current" else f"**This is not {whose}.**"]
    lines[0] += f" It belongs to {link(parent)}." if parent else ""
    lines[0] += f" The current one is {link(current)}." if current and current is not run else ""
    if teacher := by_id.get(had.get("teacher_run_id", "")):
        epoch = run.params.get("teacher.epochs")
        lines.append(f"It started from the weights that {link(teacher)} had after epoch {epoch}.")
        if run.params.get("teacher.weights") != "final":
            lines[-1] += f" That run trained on, so its final scores are later ones. Read its curves at step {epoch}."
    sources = [run.store.known[uid] for uid in had.get(SOURCES, "").split() if uid in run.store.known]
    return [
        *lines,
        f"Read it: {link(run, 'index.html')}." if kind == "report" else "",
        f"It was not trained. It averages the predictions of {links(sources)}." if sources else "",
        "Its loss stopped being finite, so it has no result." if "diverged" in had else "",
        CURVES.get(had.get("heldout", ""), ""),
    ]


def _sweep_tags(run: Run) -> list[tuple[str, str]]:
    return sorted(tag for tag in run.tags.items() if tag[0].startswith(SWEEP))
