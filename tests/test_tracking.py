import csv
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from ensemblab.errors import without_credentials
from ensemblab.report.build import build_report
from ensemblab.runs.folder import read_run
from ensemblab.runs.live import live_files, read_live
from ensemblab.study import Study
from ensemblab.tracking.dashboard import serving
from ensemblab.tracking.store import open_store
from ensemblab.tracking.sync import metric_name, sync
from jobs import job_of, prepared
from studies import edit_params, environment, run


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value


def start_stage(study, job, **variables):
    command = [sys.executable, "-m", "stages.train", job.name]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=study.root, env=environment(**variables), **options)


def curve(store, found, key):
    return sorted((point.step, point.value) for point in store.client.get_metric_history(found.info.run_id, key))


def assert_mirrored(store, folder):
    stored = read_run(folder)
    found, history = store.find(stored.record.uid), stored.history()
    assert (found.info.status, found.info.run_name) == ("FINISHED", stored.record.job.name)
    for key in {key for row in history for key in row} - {"epoch"}:
        assert curve(store, found, key) == [(row["epoch"], row[key]) for row in history if key in row], key
    return found


def long_job(study):
    edit_params(study, models__cnn__epochs=600)
    return job_of(prepared(study), "sgd")


def sole_run(store):
    return next(iter(store.client.search_runs([store.experiment_id], "metrics.train_loss >= 0")), None)


def test_sync_rebuilds_every_run_curve_and_number_and_a_second_adds_nothing(copied):
    study, plan = copied
    build_report(study, plan)
    assert "updates" in run(study, "ensemblab", "sync").stdout
    store = open_store(study)
    for job in plan.jobs:
        found = assert_mirrored(store, study.run(job.name))
        assert [found.data.tags[key] for key in ("method", "dataset", "model", "seed")] == [
            job.method,
            "toy",
            job.model,
            "1",
        ]
        assert found.data.params["recipe.lr"] == str(job.recipe.lr)
        assert len(found.data.tags["git_commit"]) == 40
        if job.teacher:
            assert store.client.get_run(found.data.tags["teacher_run_id"]).info.run_name == job.teacher.run
    with (study.reports / "runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert "ine_plus_plus" in [row["method"] for row in rows]
    for row in rows:
        numbers = [key for key in list(row)[list(row).index("accuracy") : list(row).index("precision")] if row[key]]
        logged = store.find(row["uid"]).data.metrics
        assert {key: logged[metric_name(key)] for key in numbers} == {key: float(row[key]) for key in numbers}
    (report,) = store.client.search_runs([store.experiment_id], "tags.method = 'report'")
    summary = json.loads((study.reports / "summary.json").read_text())
    assert report.data.metrics["toy/cnn/ine/accuracy"] == summary["toy"]["cnn"]["ine"]["accuracy"]
    assert "tables/accuracy.tex" in [file.path for file in store.client.list_artifacts(report.info.run_id, "tables")]

    def dump():
        with closing(sqlite3.connect(study.home / "mlflow.db")) as database:
            return list(database.iterdump())

    before = dump()
    assert sync(study, store) == 0
    assert dump() == before


def test_a_run_appears_live_is_marked_when_killed_and_continues_with_no_step_twice(copied):
    study, _ = copied
    job, store = long_job(study), open_store(study)
    with start_stage(study, job) as stage:
        wait_for(lambda: live_files(study) and read_live(live_files(study)[0]).history)
        stage.send_signal(signal.SIGSTOP)  # so that it cannot finish before the mirror is up
        assert wait_for(lambda: sole_run(store)).info.status == "RUNNING"
        stage.kill()
    wait_for(lambda: sole_run(store).info.status == "KILLED")
    killed = sole_run(store)
    assert "resuming" in run(study, "python", "-m", "stages.train", job.name).stdout
    wait_for(lambda: not live_files(study))
    assert assert_mirrored(store, study.run(job.name)).info.run_id == killed.info.run_id
    assert len(store.client.search_runs([store.experiment_id])) == 1


def test_a_diverged_run_is_marked_failed(copied):
    study, _ = copied
    edit_params(study, models__cnn__lr=1e6, models__cnn__weight_decay=1e6)
    store = open_store(study)
    done = run(study, "python", "-m", "stages.train", job_of(prepared(study), "sgd").name, check=False)
    assert (done.returncode, "recorded as diverged. Lower models.cnn.lr." in done.stdout) == (0, True)
    wait_for(lambda: not live_files(study))
    assert [found.info.status for found in store.client.search_runs([store.experiment_id])] == ["FAILED"]


@pytest.mark.parametrize("fault", ["stopped", "hung"])
def test_a_server_that_fails_mid_run_costs_one_warning_and_sync_fills_the_gap(copied, tmp_path, monkeypatch, fault):
    study, _ = copied
    job, backend = long_job(study), Study.at(tmp_path / "server")
    open_store(backend)

    def point_at(address):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address.replace("://", "://ada:hunter2@"))
        return open_store(study)

    with serving(backend, "127.0.0.1", 0) as (address, server):
        store = point_at(address)
        workers = psutil.Process(server.pid).children(recursive=True)
        with start_stage(study, job) as stage:
            wait_for(lambda: live_files(study) and read_live(live_files(study)[0]).history)
            stage.send_signal(signal.SIGSTOP)
            wait_for(lambda: sole_run(store))
            for worker in workers:
                worker.send_signal(signal.SIGKILL if fault == "stopped" else signal.SIGSTOP)
            stage.send_signal(signal.SIGCONT)
            output = stage.stdout.read()
        for worker in workers if fault == "hung" else []:
            worker.kill()
    assert (stage.returncode, output.count("warning:")) == (0, 1), output
    assert "ensemblab sync" in output
    assert "hunter2" not in output
    assert not [path for path in study.root.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{backend.home / 'mlflow.db'}")
    store = open_store(study)
    assert sole_run(store).info.status == "RUNNING"
    sync(study, store)
    assert_mirrored(store, study.run(job.name))


def test_sync_names_an_unreachable_server_without_its_password(copied):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://ada:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        done = run(copied[0], "ensemblab", "sync", check=False, MLFLOW_TRACKING_URI=address)
    assert done.returncode == 1
    assert done.stdout.startswith("error: MLflow could not be updated")
    assert "hunter2" not in done.stdout


@pytest.mark.parametrize(
    "address", ["postgresql://ada:hunter2@db/runs", "https://ada:p@ss/hunter2@host", "https://host/x?token=hunter2"]
)
def test_credentials_are_blanked_wherever_an_address_has_them(address):
    assert "hunter2" not in without_credentials(f"request to {address} failed")


def test_opening_the_store_turns_telemetry_off(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    open_store(Study.at(tmp_path))
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
