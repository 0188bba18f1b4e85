"""What reaches MLflow from run folders and from running jobs, and what a failing server costs."""

import csv
import json
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from ensemblab.cli import results as cli
from ensemblab.errors import UserError, without_credentials
from ensemblab.runs.folder import Progress, read_run, write_run
from ensemblab.runs.live import live_file, live_files, owner_lock, publish
from ensemblab.tracking.mirror import TEXT, curve_name, metric_name
from ensemblab.tracking.store import open_store
from ensemblab.tracking.sync import sync, sync_live
from mirrored import INE, by_name, made_up, with_store
from studies import environment

SGD = "toy/cnn/sgd/seed1"


@pytest.fixture
def study(tmp_path):
    return with_store(made_up(tmp_path / "study", seeds=[1], skip=["fge", "swa"])[0])


def curve(store, run, key):
    return sorted((point.step, point.value) for point in store.client.get_metric_history(run.info.run_id, key))


def assert_mirrored(store, folder):
    stored = read_run(folder)
    run, history = store.runs().get(stored.record.uid), stored.history()
    assert (run.info.status, run.info.run_name) == ("FINISHED", stored.record.job.name)
    for key in {key for row in history for key in row} - {"epoch"}:
        assert curve(store, run, curve_name(key)) == [(row["epoch"], row[key]) for row in history if key in row], key
    return run


def unfinished(study, name, epochs):
    run = read_run(study.run(name))
    return run.record.model_copy(update={"status": "running", "outcome": None}), run.history()[:epochs]


def test_sync_logs_every_run_curve_and_number_and_a_second_writes_nothing(tmp_path):
    study, plan = made_up(tmp_path, seeds=[1])
    (study.reports / "comparisons.csv").write_text("dataset\n")
    sync(study, store := open_store(with_store(study)))
    for job in plan.jobs:
        data = assert_mirrored(store, study.run(job.name)).data
        assert [data.tags[key] for key in ("method", "dataset", "model", "seed")] == [job.method, "toy", "cnn", "1"]
        assert data.params["recipe.lr"] == str(job.recipe.lr)
        if job.teacher:
            assert store.client.get_run(data.tags["teacher_run_id"]).info.run_name == job.teacher.run
    with (study.reports / "runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert "ine_plus_plus" in [row["method"] for row in rows]
    for row in rows:
        data = store.runs()[row["uid"]].data
        numbers = {key: float(row[key]) for key in row.keys() - TEXT if row[key]}
        assert {key: data.metrics[metric_name(key)] for key in numbers} == numbers
        assert (data.metrics["test_accuracy"], data.metrics["total_epochs"]) == (numbers["accuracy"], numbers["epochs"])
        assert data.tags["arm"] == row["arm"]
    report = by_name(store)["report"]
    assert report.data.metrics == {"toy/accuracy": 80}
    files = {file.path for file in store.client.list_artifacts(report.info.run_id)}
    assert files == {"index.html", "runs.csv", "comparisons.csv", "summary.json", "tables"}
    before = (study.home / "mlflow.db").read_bytes()
    assert sync(study, store) == 0
    assert (study.home / "mlflow.db").read_bytes() == before


def test_names_and_values_that_mlflow_refuses_or_would_confuse_are_all_logged(study):
    names = ["acc@2", "acc+2", "acc=2", "acc_2", "acc_at_2", "f(a,b)", "a//b", "a/", "/a", "..", ".", "é 准"]
    names += ["x" * 300 + "a", "x" * 300 + "b", "test_accuracy", "test_accuracy_by_epoch", "total_epochs"]
    run = read_run(study.run(SGD))
    history = [row | {name: float(index) for index, name in enumerate(names)} for row in run.history()]
    settings = {"top@k": 2, "top+k": 3, "long": "y" * 7000, "nul": "a\0b"}
    outcome = run.outcome.model_copy(update={"metrics": run.outcome.metrics | {"val_acc@2": 7.0}})
    changes = {"job": run.record.job.model_copy(update={"settings": settings}), "outcome": outcome}
    write_run(run.folder, run.record.model_copy(update=changes), history, {}, {})
    sync(study, store := open_store(study))
    data = assert_mirrored(store, run.folder).data
    assert [data.metrics[curve_name(name)] for name in names] == list(range(len(names)))
    assert curve_name("acc@2").startswith("acc_at_2_")
    assert [curve_name(name) for name in ("acc_2", "é 准")] == ["acc_2", "é 准"]
    assert (data.metrics["test_accuracy"], data.metrics["total_epochs"]) == (run.outcome.metrics["test_accuracy"], 10)
    assert [value for key, value in data.metrics.items() if key.startswith("val_acc_at_2")] == [7]
    logged = sorted(value for key, value in data.params.items() if key.startswith("settings"))
    assert logged == ["2", "3", r"a\x00b", "y" * 6000]
    assert sync(study, store) == 0


def test_a_job_appears_live_is_marked_when_killed_and_continues_with_no_step_twice(study):
    store, stored = open_store(study), read_run(study.run(SGD))
    for epochs in (3, 5):
        with owner_lock(live_file(study, stored.record.uid)):
            publish(study, *unfinished(study, SGD, epochs))
            sync_live(study, store)
            run = by_name(store)[SGD]
            assert (run.info.status, len(curve(store, run, "train_loss"))) == ("RUNNING", epochs)
        sync_live(study, store)
        assert (by_name(store)[SGD].info.status, live_files(study)) == ("KILLED", [])
    publish(study, stored.record, stored.history())
    sync_live(study, store)
    assert assert_mirrored(store, stored.folder).info.run_id == run.info.run_id
    assert len(store.runs()) == 1


def test_a_diverged_job_is_marked_failed_and_curves_of_test_images_say_so(study):
    record = read_run(study.run(SGD)).record.model_copy(update={"status": "diverged", "heldout": "test"})
    publish(study, record, [])
    sync_live(study, store := open_store(study))
    run = by_name(store)[SGD]
    assert (run.info.status, run.data.tags["diverged"]) == ("FAILED", "true")
    assert "The curves are of test images" in run.data.tags["mlflow.note.content"]


STAGE = """
import json, os, sys
from ensemblab.runs.live import live_file, owner_lock, publish
from ensemblab.runs.folder import Progress
from ensemblab.study import Study
from ensemblab.tracking import follower
study = Study.here()
follower.AFTER_TRAINING, follower.FOR_SYNC = map(float, sys.argv[2:])
with follower.following(study):
    publish(study, **dict(Progress.model_validate_json(sys.argv[1])))
print(json.dumps(os.listdir(study.state / "mirror")))
follower.sync_quietly(study)
assert "mlflow" not in sys.modules
"""


def command(study, stages=1, patience=(300, 300), **variables):
    """Stands in for DVC: one process that runs stages, each of which leaves a killed job and then asks for a sync."""
    record, history = unfinished(study, INE, 1)
    stage = [
        sys.executable,
        "-c",
        STAGE,
        Progress(record=record, history=history).model_dump_json(),
        *map(str, patience),
    ]
    call = f"subprocess.run({stage!r}, env=os.environ | {{'DVC_STAGE': 'x'}}, check=True)"
    program = f"import os, subprocess\nfor _ in range({stages}): {call}"
    variables = environment(ENSEMBLAB_MIRROR="on", **variables)
    return subprocess.run(
        [sys.executable, "-c", program], cwd=study.root, env=variables, capture_output=True, text=True
    )


def wait_until_the_mirror_has_ended(study):
    deadline = time.monotonic() + 300
    while list((study.state / "mirror").iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_one_process_serves_all_the_stages_of_a_command_and_ends_with_it(study):
    done = command(study, stages=2)
    assert (done.returncode, done.stderr) == (0, "")
    first, second = map(json.loads, done.stdout.splitlines())
    assert (len(first), first) == (1, second)
    store = open_store(study)
    assert_mirrored(store, study.run(INE))
    assert by_name(store)["report"].data.tags["role"] == "current"
    wait_until_the_mirror_has_ended(study)


@contextmanager
def failing_server(fault):
    class Trickle(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                self.request.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n")
                while fault == "trickles" and not over.wait(0.2):
                    self.request.sendall(b" ")

    over = threading.Event()
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Trickle) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://ada:hunter2@127.0.0.1:{server.server_address[1]}"
        finally:
            over.set()
            server.shutdown()


@pytest.mark.parametrize(("fault", "patience"), [("hangs up", (300, 300)), ("trickles", (0.5, 0.5))])
def test_a_failing_server_costs_a_command_one_warning_and_sync_fills_the_gap(study, fault, patience):
    with failing_server(fault) as address:
        done = command(study, 2, patience, MLFLOW_TRACKING_URI=address, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
        assert (done.returncode, done.stderr.count("warning:")) == (0, 1), done.stderr
        assert "ensemblab sync" in done.stderr
        assert "hunter2" not in done.stderr
    wait_until_the_mirror_has_ended(study)
    assert not [path for path in study.root.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    sync(study, store := open_store(study))
    assert_mirrored(store, study.run(INE))


def test_sync_names_an_unreachable_server_without_its_password(study, monkeypatch):
    monkeypatch.chdir(study.root)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ada:hunter2@127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(UserError, match=r"MLflow could not be updated.*127\.0\.0\.1") as raised:
            cli.sync()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "address", ["postgresql://ada:hunter2@db/runs", "https://ada:p@ss/hunter2@host", "https://host/x?token=hunter2"]
)
def test_credentials_are_blanked_wherever_an_address_has_them(address):
    assert "hunter2" not in without_credentials(f"request to {address} failed")
