"""Made-up studies with an MLflow store, and a sweep over them, for tests that need no training."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

from mlflow import MlflowClient
from PIL import Image
from safetensors.numpy import load_file

from ensemblab.config.plan import write_plan
from ensemblab.runs.folder import read_run, write_run
from ensemblab.runs.points import RankedPoint, write_points
from ensemblab.study import Study
from ensemblab.tracking.store import local_address, open_store
from ensemblab.tracking.sync import sync
from synthetic import finished_study, params, results_frame

INE = "toy/cnn/ine-plain/seed1"


@functools.cache
def empty_database():
    with tempfile.TemporaryDirectory() as folder:
        MlflowClient(local_address(Path(folder)))
        return Path(folder, "mlflow.db").read_bytes()


def with_store(study):
    (study.home / "mlflow.db").write_bytes(empty_database())
    return study


def made_up(folder, heads=4, experiment=None, seeds=(1, 2), skip=("fge",)):
    """Only the students depend on `heads`, so any two such studies share their other runs, as a sweep's points do."""
    raw = params(seeds=list(seeds), skip=list(skip))
    raw["ine"]["heads"] = heads
    study, plan = finished_study(folder, raw, images=60)
    write_plan(plan, study)
    study.params.write_text(json.dumps(raw))
    for job in (job for job in plan.jobs if job.teacher):
        run = read_run(study.run(job.name))
        environment = run.record.environment.model_copy(update={"dvc_experiment": experiment})
        changes = {"uid": f"{heads}{run.record.uid[1:-1]}{heads}", "environment": environment}
        changes["teacher_uid"] = read_run(study.run(job.teacher.run)).record.uid
        arrays = load_file(run.folder / "logits.safetensors")
        write_run(run.folder, run.record.model_copy(update=changes), run.history(), arrays, {})
    sketch_report(study, plan, f"{heads} heads")
    return study, plan


def sketch_report(study, plan, words):
    """The real runs.csv. The page and tables are a few words, because drawing takes seconds."""
    for folder in ("tables", "figures"):
        (study.reports / folder).mkdir(parents=True, exist_ok=True)
    results_frame(study, plan).to_csv(study.reports / "runs.csv", index=False)
    (study.reports / "summary.json").write_text('{"toy": {"accuracy": 80}}')
    (study.reports / "tables" / "accuracy.tex").write_text(words)
    (study.reports / "index.html").write_text(f'<a href="tables/accuracy.tex">{words}</a>')


def sweep(study, scratch, ranks, name="ine.heads", key="ine.heads", **options):
    """`ranks` maps numbers of heads to their ranks."""
    store, members = open_store(study), []
    for heads, rank in ranks.items():
        experiment = f"heads-{heads}-abcd"
        point, plan = made_up(scratch / experiment, heads, experiment, **options)
        sync(Study(point.root, study.home), store, experiment, fetch=False)
        uids = [read_run(point.run(job.name)).record.uid for job in plan.jobs]
        members.append(
            RankedPoint(experiment, f"{key}={heads}", {key: str(heads)}, {"val_accuracy": 90 - rank}, rank, uids, False)
        )
        shutil.rmtree(point.root)
    table = study.reports / "sweeps" / name / "table.md"
    table.parent.mkdir(parents=True, exist_ok=True)
    table.write_text(str(ranks))
    Image.new("RGB", (40, 30)).save(table.with_name("plot.png"))
    write_points(table.parent, members)
    sync(study, store, fetch=False)


def by_name(store):
    runs = store.client.search_runs([store.experiment_id])
    named = {run.info.run_name: run for run in runs}
    assert len(named) == len(runs), "two runs share a name"
    return named


def artifact(store, run, path):
    return (store.artifacts / run.info.run_id / "artifacts" / path).read_text(encoding="utf-8")
