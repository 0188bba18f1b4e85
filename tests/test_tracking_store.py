"""The store when the study moves, the database is at fault, or others share it."""

import shutil
import socketserver
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import pytest

from ensemblab.cli import tracking as cli
from ensemblab.errors import UserError
from ensemblab.study import Study
from ensemblab.tracking.dashboard import admitted
from ensemblab.tracking.store import local_address, open_store
from ensemblab.tracking.sync import sync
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


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch):
    """MLflow remembers where a run's artifacts were for as long as a process lives."""

    class Forgetful(dict):
        def __setitem__(self, key, value):
            pass

    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._artifact_repos_cache", Forgetful())


@pytest.mark.parametrize(("move", "folder"), [(shutil.move, "new/photos"), (shutil.copytree, "what? 50%20 #1 é")])
def test_a_moved_or_copied_study_keeps_its_runs_and_artifacts_to_itself(
    synced, tmp_path, monkeypatch, capsys, move, folder
):
    study = Study.at(tmp_path / folder)
    move(synced.root, study.root)
    left = files(synced.root)
    assert "1 updates" in said_by_sync(study, monkeypatch, capsys)
    (study.reports / "tables" / "accuracy.tex").write_text("anew")
    store = open_store(study)
    sync(study, store)
    assert files(synced.root) == left
    shutil.rmtree(synced.root, ignore_errors=True)
    tables = [artifact(store, run, "tables/accuracy.tex") for name, run in by_name(store).items() if "report" in name]
    assert tables == ["anew", "4 heads"]
    assert store.client.get_experiment(store.experiment_id).name == study.root.name
    assert "already" in said_by_sync(study, monkeypatch, capsys)


def test_artifacts_that_were_left_in_the_old_folder_or_deleted_come_back(synced, tmp_path):
    study = Study.at(shutil.copytree(synced.root, tmp_path / "copy", ignore=shutil.ignore_patterns("mlartifacts")))
    store = open_store(study)
    assert artifact(store, by_name(store)["report"], "tables/accuracy.tex") == "4 heads"
    shutil.rmtree(study.root / "mlartifacts")
    assert sync(study, store) == 1
    assert artifact(store, by_name(store)["report"], "tables/accuracy.tex") == "4 heads"


def test_a_path_with_signs_of_an_address_gets_its_store(tmp_path):
    open_store(Study.at(tmp_path / "what? 50%20 #1"))
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("mlflow.db*")] == [
        "what? 50%20 #1/mlflow.db"
    ]
    assert len(list(tmp_path.iterdir())) == 1


def execute(file, statement):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute(statement)


FAULTS = {
    "text": (lambda file: file.write_text("version https://git-lfs\n" * 9), "is damaged"),
    "cut short": (lambda file: file.write_bytes(file.read_bytes()[:200_000]), "is damaged"),
    "no column": (lambda file: execute(file, "ALTER TABLE latest_metrics RENAME is_nan TO x"), "is damaged"),
    "later": (lambda file: execute(file, "UPDATE alembic_version SET version_num = 'ffff'"), "a later MLflow"),
    "older": (lambda file: execute(file, "UPDATE alembic_version SET version_num = '451aebb31d03'"), "db upgrade"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_database_gets_its_remedy_and_no_sql(tmp_path, monkeypatch, capsys, fault):
    study, (harm, remedy) = with_store(made_up(tmp_path, **SMALL)[0]), FAULTS[fault]
    harm(study.home / "mlflow.db")
    with pytest.raises(UserError, match=f"mlflow.db .*{remedy}.*move it aside") as raised:
        said_by_sync(study, monkeypatch, capsys)
    assert "SQL" not in str(raised.value)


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
    monkeypatch.setenv("MLFLOW_TRACKING_URI", local_address(with_store(Study.at(tmp_path))))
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
    stores[0].client.delete_experiment(stores[0].experiment_id)
    assert open_store(theirs).experiment_id == stores[1].experiment_id
    assert not by_name(stores[0])
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "photos (2)")
    assert open_store(mine).experiment_id == stores[1].experiment_id


def test_a_server_that_trickles_bytes_costs_the_report_stage_one_warning(tmp_path):
    class Trickle(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                self.request.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n")
                while True:
                    self.request.sendall(b" ")
                    time.sleep(0.2)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Trickle) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        program = (
            f"import os, pathlib; os.environ['MLFLOW_TRACKING_URI'] = 'http://127.0.0.1:{server.server_address[1]}'\n"
            "from ensemblab.study import Study; from ensemblab.tracking import store, sync\n"
            "store.ANSWER = 1; sync.sync_quietly(Study.at(pathlib.Path()))"
        )
        try:
            done = subprocess.run(
                [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=300
            )
        finally:
            server.shutdown()
    assert (done.returncode, done.stderr.count("warning:")) == (0, 1), done.stderr
    assert "no whole answer in 1 s" in done.stderr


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
