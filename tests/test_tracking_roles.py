"""Every run in MLflow says what it is and where it belongs, and what a user changes there stays."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest

from ensemblab.runs.folder import read_run
from ensemblab.runs.live import live_file, owner_lock, publish
from ensemblab.study import Study
from ensemblab.tracking.experiment import allowed_changes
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


def assert_nested(store):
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
    runs = assert_nested(store)
    assert runs["report (ine.heads=1)"].data.params == {"ine.heads": "1"}
    assert sync(original, store) == 0


def test_pages_link_to_teachers_sources_and_the_winner(original):
    runs = by_name(open_store(original))
    assert linked(runs, INE) == {"toy/cnn/sgd_teacher/seed1"}
    assert "had after epoch 8.\n" in runs[INE].data.tags[NOTE]
    assert "had after epoch 8. That run trained on" in runs["toy/cnn/ine_plus-plain/seed1"].data.tags[NOTE]
    assert linked(runs, f"{INE} (ine.heads=1)") == {"toy/cnn/sgd_teacher/seed1", "ine.heads=1", INE}
    assert linked(runs, "toy/cnn/deep_ensemble") == {"toy/cnn/sgd/seed1", "toy/cnn/sgd/seed2"}
    assert linked(runs, "ine.heads=4") == {"sweep ine.heads"}
    assert linked(runs, "sweep ine.heads") == {"ine.heads=1", "sweep ine.heads"}
    assert "ensemblab set ine.heads=1 && dvc repro" in runs["sweep ine.heads"].data.tags[NOTE]
    assert len({run.data.tags["mlflow.runColor"] for name, run in runs.items() if "/ine-plain" in name}) == 4


def test_a_second_sweep_adds_its_key_to_pivot_on_and_repeats_no_name(study, tmp_path):
    sweep(study, tmp_path, {1: 2, 2: 1}, "wide", key="models.cnn.width")
    runs = by_name(open_store(study))
    assert runs[f"{INE} (ine.heads=1)"].data.params["models.cnn.width"] == "1"
    assert [run.data.params["models.cnn.width"] for name, run in runs.items() if name.startswith(f"{INE} (m")] == ["2"]
    assert "models.cnn.width" not in runs["toy/cnn/sgd/seed1"].data.params
    assert with_role(runs, "current") == STUDY


def test_a_sweep_still_names_its_winner_when_that_run_is_deleted(study):
    store = open_store(study)
    store.client.delete_run(by_name(store)["ine.heads=1"].info.run_id)
    sync(study, store)
    runs = by_name(store)
    assert "validation data is ine.heads=1 (deleted from MLflow)" in runs["sweep ine.heads"].data.tags[NOTE]
    assert "ine.heads=1" not in runs


def test_adopting_a_point_and_retraining_hand_the_names_on_and_keep_every_edit(study):
    store = open_store(study)
    client, before = store.client, by_name(store)
    ids = {name: run.info.run_id for name, run in before.items()}
    second, plus = "toy/cnn/ine-plain/seed2", "toy/cnn/ine_plus-plain/seed1"
    edited = before[second].data.tags[NOTE].replace("current run.", "current run. Check its rate!")
    client.set_tag(ids[INE], NOTE, f"Above.\n\n{before[INE].data.tags[NOTE]}\n\nBelow.")
    client.set_tag(ids[second], NOTE, edited)
    client.update_run(ids[second], name=f"{second} (best)")
    client.set_tag(ids[plus], NOTE, "")
    client.set_tag(ids[plus], "role", "keep")
    client.set_tag(ids["toy/cnn/sgd/seed1"], "method", "mine")
    client.delete_tag(ids["toy/cnn/sgd/seed1"], "arm")
    client.delete_run(ids["toy/cnn/swa/seed2"])
    client.rename_experiment(store.experiment_id, "Renamed")
    client.set_experiment_tag(store.experiment_id, "mlflow.sharedViewState.accuracy", "{}")
    sync(study, open_store(study))  # for the descriptions that link to those runs
    assert sync(study, open_store(study)) == 0

    retrain(study, 1)
    sync(study, open_store(study))
    runs = by_name(store)
    assert with_role(runs, "current") == STUDY - {"toy/cnn/swa/seed2"}
    assert runs[INE].info.run_id == ids[f"{INE} (ine.heads=1)"]
    assert artifact(store, runs["report"], "tables/accuracy.tex") == "1 heads"
    note = runs[f"{INE} (ine.heads=4)"].data.tags[NOTE]
    assert re.fullmatch(r"(?s)Above\.\n\n<!-- ensemblab -->\n\n\*\*This is not .*-->\n\nBelow\.", note)
    assert "This is the study's" not in note
    renamed = runs[f"{second} (best)"].data.tags
    assert renamed[PARENT] == ids["ine.heads=4"]
    assert renamed[NOTE].startswith(f"{edited}\n\n<!-- ensemblab -->\n\n**This is not")
    assert [client.get_run(ids[plus]).data.tags[key] for key in (NOTE, "role")] == ["", "keep"]
    assert [runs["toy/cnn/sgd/seed1"].data.tags.get(key) for key in ("method", "arm")] == ["mine", None]
    assert client.get_experiment(store.experiment_id).tags["mlflow.sharedViewState.accuracy"] == "{}"

    for heads in (2, 3):
        retrain(study, heads)
        sync(study, store)
    runs = by_name(store)
    assert {runs[name].data.params.get("ine.heads") for name in with_role(runs, "superseded")} == {"2", None}
    assert runs[INE].data.params["ine.heads"] == "3"


def test_a_description_with_no_room_for_ours_is_left_whole():
    assert allowed_changes({NOTE: "x" * 7990}, {NOTE: "Ours."}).get(NOTE) is None


def test_a_job_in_training_takes_its_name_and_the_report_stops_being_current(study):
    store, name = open_store(study), "toy/cnn/sgd/seed1"
    record = read_run(study.run(name)).record
    record = record.model_copy(update={"uid": "f" * 32, "status": "running", "outcome": None, "started": 4e9})
    shutil.rmtree(study.run(name))
    publish(study, record, [])
    with owner_lock(live_file(study, record.uid)):
        sync(study, store)
    runs = by_name(store)
    assert runs[name].info.status == "RUNNING"
    assert with_role(runs, "current") == STUDY - {"report", "toy/cnn/deep_ensemble"}


def synced_fixture(name, folder):
    """Returns the store, after checking that the sync added no run and lost nothing."""
    zipfile.ZipFile(Path(__file__).parent / "fixtures" / name).extractall(folder)
    store = open_store(study := Study.at(folder))
    before = store.runs()
    assert sync(study, store) > 0
    assert sync(study, store) == 0
    after = store.runs()
    assert after.keys() == before.keys()
    assert len(store.client.search_experiments()) == 2  # MLflow's own, and the study's
    for uid, old in before.items():
        new = after[uid].data
        assert old.data.metrics.items() <= new.metrics.items()
        assert old.data.params.items() <= new.params.items()
        changed = {key for key, _ in old.data.tags.items() - new.tags.items() if not key.startswith("ensemblab.")}
        assert changed <= {PARENT, NOTE, "mlflow.runName"}
    return store


def test_a_moved_store_of_format_1_gets_its_roles_and_loses_nothing(tmp_path):
    """It was written in /gone/photos: for 2 heads, then 4, then a sweep of 1 and 4."""
    store = synced_fixture("store1.zip", tmp_path)
    runs = by_name(store)
    assert with_role(runs, "current") == STUDY
    assert runs[f"{INE} (ine.heads=1)"].data.tags[PARENT] == runs["ine.heads=1"].info.run_id
    assert {runs[name].data.params.get("ine.heads") for name in with_role(runs, "superseded")} == {"2", None}
    tables = {artifact(store, run, "tables/accuracy.tex") for name, run in runs.items() if "report" in name}
    assert tables == {"1 heads", "2 heads", "4 heads"}


def test_a_moved_store_of_format_2_keeps_its_users_edits(tmp_path):
    """The same history. Then a user renamed its experiment, deleted a run, and edited INE's name, tag and note."""
    runs = by_name(synced_fixture("store2.zip", tmp_path))
    assert with_role(runs, "current") == STUDY - {INE, "toy/cnn/swa/seed2"} | {f"{INE} (best)"}
    assert with_role(runs, "sweep") == LOSER | {"sweep ine.heads", "ine.heads=1", "ine.heads=4"}
    edited = runs.pop(f"{INE} (best)").data.tags
    assert edited["arm"] == "mine"
    assert re.match(r"Above\.\n\nInside\.\n\nIts teacher is .* Check them\.\n\n<!-- ensemblab", edited[NOTE])
    assert all(run.data.tags[NOTE].rfind("<!-- ensemblab -->") == 0 for run in runs.values())
