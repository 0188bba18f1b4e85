"""The store when the study moves, the database is at fault, or others share it."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from ensemblab.cli import results as cli
from ensemblab.errors import UserError
from ensemblab.study import Study
from ensemblab.tracking.server import admitted
from ensemblab.tracking.store import local_address, open_store
from ensemblab.tracking.sync import is_synced, sync
from mirrored import INE, artifact, by_name, made_up, with_store

SMALL = {"seeds": [1], "skip": ["fge", "swa"]}


@pytest.fixture
def synced(tmp_path):
    study = with_store(made_up(tmp_path / "photos", **SMALL)[0])
    sync(study, open_store(study))
    return study


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def said_by_sync(study, monkeypatch, capsys):
    monkeypatch.chdir(study.root)
    cli.sync()
    return capsys.readouterr().out


@pytest.mark.parametrize(("move", "folder"), [(shutil.move, "new/photos"), (shutil.copytree, "what? 50%20 #1 é")])
def test_a_moved_or_copied_study_keeps_its_runs_and_artifacts_to_itself(synced, tmp_path, move, folder):
    study = Study.at(tmp_path / folder)
    move(synced.root, study.root)
    left = files(synced.root)
    store = open_store(study)
    assert sync(study, store) == 0
    (study.reports / "tables" / "accuracy.tex").write_text("anew")
    sync(study, store)
    assert files(synced.root) == left
    tables = [artifact(store, run, "tables/accuracy.tex") for name, run in by_name(store).items() if "report" in name]
    assert tables == ["anew", "4 heads"]


def test_a_sync_with_nothing_new_loads_no_mlflow_and_any_change_is_noticed(synced, monkeypatch):
    program = "import sys; sys.modules['mlflow'] = None; from ensemblab.cli.results import sync; sync()"
    said = subprocess.run([sys.executable, "-c", program], cwd=synced.root, capture_output=True, text=True)
    assert said.stdout == "MLflow was up to date already.\n", said.stderr
    store = open_store(synced)
    for change in (
        lambda: (synced.run(INE) / "run.json").touch(),
        lambda: (synced.reports / "tables" / "accuracy.tex").write_text("anew"),
        lambda: shutil.rmtree(synced.root / "mlartifacts"),
        lambda: store.client.delete_run(by_name(store)[INE].info.run_id),
        lambda: monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "another"),
    ):
        sync(synced, store)
        assert is_synced(synced)
        change()
        assert not is_synced(synced)


def test_deleted_artifacts_come_back(synced):
    study, store = synced, open_store(synced)
    assert store.client.list_artifacts(by_name(store)["report"].info.run_id, "tables")[0].file_size == len("4 heads")
    shutil.rmtree(study.root / "mlartifacts")
    assert sync(study, store) == 1
    assert artifact(store, by_name(store)["report"], "tables/accuracy.tex") == "4 heads"


def test_a_path_with_signs_of_an_address_gets_its_store_and_telemetry_is_off(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    open_store(Study.at(tmp_path / "what? 50%20 #1"))
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("mlflow.db*")] == [
        "what? 50%20 #1/mlflow.db"
    ]
    assert len(list(tmp_path.iterdir())) == 1


def execute(file, statement):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute(statement)


FAULTS = {
    "text": (lambda file: file.write_text("version https://git-lfs\n" * 9), "not a database"),
    "cut short": (lambda file: file.write_bytes(file.read_bytes()[:200_000]), "malformed"),
    "no column": (lambda file: execute(file, "ALTER TABLE latest_metrics RENAME is_nan TO x"), "is_nan"),
    "older": (lambda file: execute(file, "UPDATE alembic_version SET version_num = '451aebb31d03'"), "db upgrade"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_database_gets_its_cause_a_remedy_and_no_sql(tmp_path, monkeypatch, capsys, fault):
    study, (harm, cause) = with_store(made_up(tmp_path, **SMALL)[0]), FAULTS[fault]
    harm(study.home / "mlflow.db")
    with pytest.raises(UserError, match=f"{cause}.*mlflow.db.*move it aside") as raised:
        said_by_sync(study, monkeypatch, capsys)
    assert "SELECT" not in str(raised.value)


def test_another_experiment_is_used_only_while_it_is_asked_for(synced, monkeypatch):
    own = open_store(synced).experiment_id
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "another")
    store = open_store(synced)
    assert store.client.get_experiment(store.experiment_id).name == "another"
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    assert open_store(synced).experiment_id == own


def test_a_deleted_experiment_stays_deleted_with_its_runs(synced):
    old = open_store(synced)
    old.client.delete_experiment(old.experiment_id)
    store = open_store(synced)
    sync(synced, store)
    assert store.client.get_experiment(old.experiment_id).lifecycle_stage == "deleted"
    assert not by_name(old)
    assert INE in by_name(store)
    assert open_store(synced).experiment_id == store.experiment_id


def test_in_a_shared_store_a_clone_joins_and_another_study_of_the_same_name_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", local_address(with_store(Study.at(tmp_path)).home))
    mine, _ = made_up(tmp_path / "ada" / "photos", **SMALL)
    theirs, _ = made_up(tmp_path / "bob" / "photos", seeds=[5], skip=SMALL["skip"])
    clone = Study.at(shutil.copytree(mine.root, tmp_path / "eve" / "photos"))
    stores = []
    for study in (mine, theirs, clone):
        stores.append(open_store(study))
        sync(study, stores[-1])
    assert [store.client.get_experiment(store.experiment_id).name for store in stores] == [
        "photos",
        "photos (2)",
        "photos",
    ]
    assert by_name(stores[0])[INE].data.tags["role"] == "current"
    assert by_name(stores[0])["report"].info.artifact_uri.startswith(mine.root.as_uri())
    stores[0].client.rename_experiment(stores[1].experiment_id, "Bob's")
    stores[0].client.delete_experiment(stores[0].experiment_id)
    assert open_store(theirs).experiment_id == stores[1].experiment_id
    assert not by_name(stores[0])
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "Bob's")
    assert open_store(mine).experiment_id == stores[1].experiment_id


def test_serving_on_every_address_admits_this_machines_names_and_no_others(monkeypatch):
    from mlflow.server.security_utils import is_allowed_host_header, should_block_cors_request

    monkeypatch.setattr("socket.gethostname", lambda: "Lab")
    monkeypatch.setattr("socket.getfqdn", lambda: "lab.example")
    monkeypatch.setenv("MLFLOW_SERVER_ALLOWED_HOSTS", "alias.example")
    hosts, origins = (value.split(",") for value in admitted("0.0.0.0", 5000).values())
    for name in ("lab", "lab.example", "alias.example", "localhost", "other.example"):
        answered = is_allowed_host_header(hosts, f"{name}:5000")
        assert answered == (name != "other.example")
        assert should_block_cors_request(f"http://{name}:5000", "POST", origins) != answered
