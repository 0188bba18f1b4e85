"""Every run in MLflow says what it is and where it belongs."""

import csv
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from ensemblab.runs.folder import read_run
from ensemblab.runs.live import live_file, owner_lock, publish
from ensemblab.runs.record import Progress
from ensemblab.study import Study
from ensemblab.tracking.mirror import mirror
from ensemblab.tracking.store import open_store
from ensemblab.tracking.sync import sync
from mirrored import INE, artifact, by_name, made_up, sweep, with_store

PARENT, NOTE = "mlflow.parentRunId", "mlflow.note.content"
ARMS = ("sgd", "sgd_teacher", "swa", "ine-plain", "ine_plus-plain", "ine_plus_plus-plain")
STUDY = {"report", "toy/cnn/deep_ensemble", *(f"toy/cnn/{arm}/seed{seed}" for arm in ARMS for seed in (1, 2))}
LOSER = {f"{name} (ine.heads=1)" for name in STUDY if "/ine" in name or name == "report"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A study of 4 heads, after a sweep that 1 head has won."""
    folder = tmp_path_factory.mktemp("places")
    study = with_store(made_up(folder / "study")[0])
    sync(study, open_store(study))
    sweep(study, folder, {1: 1, 4: 2})
    return study


@pytest.fixture
def study(original, tmp_path):
    return Study.at(shutil.copytree(original.root, tmp_path / "study"))


def with_role(runs, role):
    return {name for name, run in runs.items() if run.data.tags["role"] == role}


def linked(runs, name):
    ids = re.findall(r"/runs/(\w{32})", runs[name].data.tags[NOTE])
    return {other for other, run in runs.items() if run.info.run_id in ids}


def retrain(study, heads):
    shutil.rmtree(study.root / "data")
    made_up(study.root, heads)


def assert_in_place(store):
    runs = by_name(store)
    assert with_role(runs, "current") == STUDY
    assert not [name for name in STUDY if PARENT in runs[name].data.tags]
    assert runs[INE].data.params["ine.heads"] == "4"
    assert runs["toy/cnn/sgd/seed1"].data.tags["sweep.ine.heads"] == "shared"
    point = runs["ine.heads=1"]
    assert point.data.tags[PARENT] == runs["sweep ine.heads"].info.run_id
    assert {name for name, run in runs.items() if run.data.tags.get(PARENT) == point.info.run_id} == LOSER
    assert {runs[name].data.tags["sweep.ine.heads"] for name in LOSER} == {"heads-1-abcd"}
    assert {runs[name].data.params["ine.heads"] for name in LOSER if "seed" in name} == {"1"}
    assert artifact(store, runs["report"], "tables/accuracy.tex") == "4 heads"
    assert artifact(store, runs["report (ine.heads=1)"], "tables/accuracy.tex") == "1 heads"
    return runs


def test_a_sweep_leaves_the_studys_runs_in_place_and_nests_its_own(original):
    store = open_store(original)
    runs = assert_in_place(store)
    assert runs["toy/cnn/ine_plus_plus-plain/seed1 (ine.heads=1)"].data.params["method"] == "ine_plus_plus"
    assert "seed" not in runs["toy/cnn/deep_ensemble"].data.params
    assert runs["report (ine.heads=1)"].data.params == {"ine.heads": "1"}
    assert sync(original, store) == 0


def test_pages_link_to_teachers_sources_and_the_winner(original):
    runs = by_name(open_store(original))
    assert linked(runs, INE) == {"toy/cnn/sgd_teacher/seed1"}
    assert (runs[INE].data.params["teacher.recipe.epochs"], runs[INE].data.params["recipe.epochs"]) == ("8", "2")
    assert runs["toy/cnn/ine_plus-plain/seed1"].data.params["teacher.swa.start"] == "6"
    assert linked(runs, f"{INE} (ine.heads=1)") == {"toy/cnn/sgd_teacher/seed1", "ine.heads=1", INE}
    assert linked(runs, "toy/cnn/deep_ensemble") == {"toy/cnn/sgd/seed1", "toy/cnn/sgd/seed2"}
    assert linked(runs, "ine.heads=4") >= {"sweep ine.heads", "report", INE}
    assert linked(runs, "sweep ine.heads") == {"ine.heads=1", "sweep ine.heads"}
    assert "dvc exp apply heads-1-abcd" in runs["sweep ine.heads"].data.tags[NOTE]
    assert len({run.data.tags["mlflow.runColor"] for name, run in runs.items() if "/ine-plain" in name}) == 4


def test_a_second_sweep_adds_its_key_to_pivot_on_and_repeats_no_name(study, tmp_path):
    for name in ("wide", "again"):
        sweep(study, tmp_path, {1: 2, 2: 1}, name, key="models.cnn.width")
    runs = by_name(open_store(study))
    assert runs[f"{INE} (ine.heads=1)"].data.params["models.cnn.width"] == "1"
    assert [run.data.params["models.cnn.width"] for name, run in runs.items() if name.startswith(f"{INE} (m")] == ["2"]
    assert "models.cnn.width" not in runs["toy/cnn/sgd/seed1"].data.params
    assert with_role(runs, "current") == STUDY


def test_adopting_a_point_and_retraining_hand_the_names_on_and_keep_what_a_person_wrote(study):
    store = open_store(study)
    before = by_name(store)
    store.client.set_tag(before[INE].info.run_id, NOTE, f"Mine.\n\n{before[INE].data.tags[NOTE]}")
    store.client.update_run(before["toy/cnn/ine-plain/seed2"].info.run_id, name="my best")
    store.client.delete_run(before["toy/cnn/swa/seed2"].info.run_id)
    retrain(study, 1)
    sync(study, store)
    runs = by_name(store)
    assert with_role(runs, "current") == STUDY - {"toy/cnn/swa/seed2"}
    assert runs[INE].info.run_id == before[f"{INE} (ine.heads=1)"].info.run_id
    assert artifact(store, runs["report"], "tables/accuracy.tex") == "1 heads"
    assert runs[f"{INE} (ine.heads=4)"].data.tags[NOTE].startswith("Mine.\n")
    assert runs["my best"].data.tags[PARENT] == runs["ine.heads=4"].info.run_id
    for heads in (2, 3):
        retrain(study, heads)
        sync(study, store)
    runs = by_name(store)
    assert {runs[name].data.params.get("ine.heads") for name in with_role(runs, "superseded")} == {"2", None}
    assert runs[INE].data.params["ine.heads"] == "3"


def test_a_job_in_training_takes_its_name_and_the_report_stops_being_current(study):
    store, name = open_store(study), "toy/cnn/sgd/seed1"
    record = read_run(study.run(name)).record
    record = record.model_copy(update={"uid": "f" * 32, "status": "running", "outcome": None, "started": 4e9})
    shutil.rmtree(study.run(name))
    publish(study, Progress(record=record))
    with owner_lock(live_file(study, record.uid)):
        sync(study, store)
    runs = by_name(store)
    assert runs[name].info.status == "RUNNING"
    assert with_role(runs, "current") == STUDY - {"report", "toy/cnn/deep_ensemble"}


def test_a_diverged_job_is_failed_and_new_columns_are_not_taken_for_test_metrics(tmp_path):
    study = with_store(made_up(tmp_path, seeds=[1], skip=["fge", "swa"])[0])
    store, stored = open_store(study), read_run(study.run("toy/cnn/sgd/seed1"))
    record = stored.record.model_copy(update={"uid": "d" * 32, "status": "diverged", "outcome": None})
    mirror(store, Progress.model_construct(record=record, history=stored.history()))
    failed = store.find(record.uid)
    assert (failed.info.status, failed.data.tags["diverged"]) == ("FAILED", "true")
    with (study.reports / "runs.csv").open(newline="") as file:
        rows = [row | {"arm": "7", "lr": "0.25"} for row in csv.DictReader(file)]
    with (study.reports / "runs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    sync(study, store)
    data = by_name(store)[INE].data
    assert (data.tags["arm"], data.metrics["lr_used"], data.metrics["lr"]) == ("7", 0.25, 0.05)
    assert not {"test_arm", "test_lr"} & set(data.metrics)


def test_sync_puts_right_a_moved_store_of_the_first_release_and_loses_nothing(tmp_path):
    """It was written in /gone/photos: for 2 heads, then 4, then a sweep of 1 and 4."""
    zipfile.ZipFile(Path(__file__).parent / "fixtures" / "store1.zip").extractall(tmp_path / "moved")
    study = Study.at(tmp_path / "moved")
    store = open_store(study)
    before = store.client.search_runs([store.experiment_id])
    assert [run.info.run_name for run in before].count("report") == 3
    assert sync(study, store) > 0
    runs = assert_in_place(store)
    assert len(runs) == len(before)
    assert {runs[name].data.params.get("ine.heads") for name in with_role(runs, "superseded")} == {"2", None}
    for old in before:
        new = store.client.get_run(old.info.run_id).data
        assert old.data.metrics.items() <= new.metrics.items()
        assert old.data.params.items() <= new.params.items()
        assert {key for key, _ in old.data.tags.items() - new.tags.items()} <= {PARENT, "mlflow.runName"}
    assert all("<script>" in artifact(store, run, "index.html") for name, run in runs.items() if "report" in name)
    assert sync(study, store) == 0
