"""A real study, trained in parallel, on a cluster that loses a worker, and handed to a colleague."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest
from distributed import Client

from ensemblab.errors import UserError
from ensemblab.runner import worker
from ensemblab.runner.cluster import open_pool
from ensemblab.runner.placement import Resources
from ensemblab.runner.run import raise_failures, run_stages
from ensemblab.runs.folder import read_run
from ensemblab.study import Study
from ensemblab.tracking.store import UID, open_store
from studies import REPOSITORY, environment, make_study, run, tiny_params, write_npz
from test_runner import stage, stub_study

TEACHER, STUDENT = "toy/cnn/sgd_teacher/seed1", "toy/cnn/ine-plain/seed1"
# Holds the teacher once it has saved its second epoch, and says which Dask worker it is under.
HOLD = """
import os, time
import psutil

if os.environ["DVC_STAGE"].startswith("sgd_teacher@") and not Path("held").exists():
    from ensemblab.training.checkpoint import Checkpoints

    def save_and_hold(self):
        self.save()
        if len(self.trainer.history) == 2:
            Path("held.part").write_text(str(psutil.Process().parent().ppid()))
            Path("held.part").rename("held")
            for _ in range(3000):
                time.sleep(0.1)
        return True

    Checkpoints.save_if_due = save_and_hold
"""


def results(study):
    files = ("logits.safetensors", "weights/final.safetensors")
    return {(name, file): (study.run(name) / file).read_bytes() for name in (TEACHER, STUDENT) for file in files}


def curves(study):
    """The epochs that MLflow has for each of the study's runs."""
    store = open_store(study)
    found = {name: store.find(read_run(study.run(name)).record.uid) for name in (TEACHER, STUDENT)}
    assert {run.info.status for run in found.values()} == {"FINISHED"}
    history = store.client.get_metric_history
    return {name: [point.step for point in history(run.info.run_id, "seconds")] for name, run in found.items()}


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    template = make_study(folder / "template", tiny_params(write_npz(folder / "toy.npz"), skip=["sgd", "swa", "fge"]))
    return lambda name: Study.at(shutil.copytree(template.root, folder / name))


@pytest.fixture(scope="module")
def serial(fresh):
    study = fresh("serial")
    run(study, "dvc", "repro", "ine", ENSEMBLAB_MIRROR="off")
    return study


@pytest.fixture(scope="module")
def parallel(fresh):
    study = fresh("parallel")
    run(study, "ensemblab", "run", "--jobs", "2")
    return study


@contextmanager
def cluster(folder, workers):
    """A scheduler and worker processes on loopback, as `dask scheduler` and `dask worker` start them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [["distributed.cli.dask_scheduler", "--port", str(port), *local]]
    commands += [["distributed.cli.dask_worker", address, "--no-nanny", "--nthreads", "1", *local]] * workers
    with ExitStack() as stack:
        processes = {}
        for command in commands:
            process = subprocess.Popen([sys.executable, "-m", *command], cwd=folder, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes[process.pid] = process
        with Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=120)
        yield address, processes


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster"), workers=2) as started:
        yield started


@pytest.fixture
def own_cluster(tmp_path):
    with cluster(tmp_path, workers=2) as started:
        yield started


def test_afterwards_dvc_has_nothing_to_do(parallel):
    assert run(parallel, "dvc", "status", "--json").stdout.strip() == "{}"
    output = run(parallel, "dvc", "repro").stdout
    assert "Running stage" not in output
    assert "up to date" in output


def test_the_logits_and_weights_equal_a_serial_runs(parallel, serial):
    assert results(parallel) == results(serial)


def test_the_driver_mirrors_every_curve_and_the_report(parallel):
    assert curves(parallel) == {TEACHER: [1, 2, 3], STUDENT: [4, 5]}
    store = open_store(parallel)
    runs = store.client.search_runs([store.experiment_id])
    assert sorted(run.data.tags["method"] for run in runs) == ["ine", "report", "sgd_teacher"]
    assert len({run.data.tags[UID] for run in runs}) == 3


def test_a_colleague_gets_the_report_and_mlflow_without_training(parallel, tmp_path):
    """By the manual's commands, with git set to convert line endings."""
    share, fetch = re.findall(r"(?s)```sh\n(.*?)```", (REPOSITORY / "docs/parallel.md").read_text())[-2:]
    settings = tmp_path / "gitconfig"
    settings.write_text("[core]\nautocrlf = true\n[user]\nname = A\nemail = a@localhost\n")
    run(parallel, "git", "clone", "--bare", ".", tmp_path / "origin")
    run(parallel, "git", "remote", "add", "origin", tmp_path / "origin")
    run(parallel, "git", "push", "--set-upstream", "origin", "HEAD")
    run(parallel, "sh", "-ec", share.replace("/mnt/team", str(tmp_path)), GIT_CONFIG_GLOBAL=str(settings))
    output = run(
        Study.at(tmp_path), "sh", "-ec", fetch.replace("URL", "origin"), GIT_CONFIG_GLOBAL=str(settings)
    ).stdout
    assert "stages.train" not in output
    clone = Study.at(tmp_path / "study")
    (clone.root / "dvc.lock").unlink()  # so only the run cache knows these jobs
    assert "Stale: 0 jobs" in run(clone, "ensemblab", "check").stdout
    assert (clone.reports / "runs.csv").read_bytes() == (parallel.reports / "runs.csv").read_bytes()
    assert curves(clone) == {TEACHER: [1, 2, 3], STUDENT: [4, 5]}


def test_a_worker_with_other_versions_is_refused_at_the_start(two_workers, tmp_path, monkeypatch):
    theirs = worker.versions()
    monkeypatch.setattr(worker, "versions", lambda: {**theirs, "torch": "2.11.0"})
    with pytest.raises(UserError, match=r"127.0.0.1:\d+ has torch .*, not 2.11.0"), ExitStack() as stack:
        stack.enter_context(open_pool(Study.at(tmp_path), Resources(scheduler=two_workers[0]), print))


def test_unfit_workers_refuse_a_cluster_that_was_empty_at_the_start(two_workers, tmp_path, monkeypatch):
    theirs = worker.versions()
    monkeypatch.setattr(worker, "versions", lambda: {**theirs, "torch": "2.11.0"})
    with ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(Client, "nthreads", lambda *_, **__: {})  # as while they wait in Slurm's queue
            pool = stack.enter_context(open_pool(Study.at(tmp_path), Resources(scheduler=two_workers[0]), print))
        with pytest.raises(UserError, match="cannot run the study"):
            pool.census()


def test_a_worker_that_cannot_see_the_study_is_refused_at_the_start(two_workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    elsewhere = tmp_path.relative_to(tmp_path.parent)  # the workers' folder has nothing of this name
    with pytest.raises(UserError, match="cannot read and write"), ExitStack() as stack:
        stack.enter_context(open_pool(Study(elsewhere, elsewhere), Resources(scheduler=two_workers[0]), print))


def test_every_setting_of_the_drivers_reaches_a_remote_worker(two_workers, tmp_path, monkeypatch):
    study = stub_study(tmp_path, stage("a", "env | grep ^ENSEMBLAB_ > a"))
    settings = {"ENSEMBLAB_COMPILE": "0", "ENSEMBLAB_AUTOTUNE": "1", "ENSEMBLAB_LATER": "a b", "ENSEMBLAB_CACHE": "x"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    raise_failures(run_stages(study, Resources(scheduler=two_workers[0])))
    seen = dict(line.split("=", 1) for line in (study.root / "a").read_text().splitlines())
    assert seen.items() >= {**settings, "ENSEMBLAB_CACHE": str(study.root / "x")}.items()


def test_a_worker_without_the_numbered_gpu_is_refused_at_the_start(two_workers, tmp_path, monkeypatch):
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "cuda:99")
    with pytest.raises(UserError, match="cannot take a job: ENSEMBLAB_DEVICE is `cuda:99`, but"), ExitStack() as stack:
        stack.enter_context(open_pool(Study.at(tmp_path), Resources(scheduler=two_workers[0]), print))


def test_a_scheduler_that_hangs_ends_the_run(two_workers, tmp_path, monkeypatch):
    scheduler = next(iter(two_workers[1].values()))
    with open_pool(Study.at(tmp_path), Resources(scheduler=two_workers[0]), print) as pool:
        with monkeypatch.context() as patch, ExitStack() as stack:
            patch.setattr("ensemblab.runner.cluster.SILENCE_SECONDS", 0.5)
            stack.callback(scheduler.send_signal, signal.SIGCONT)
            scheduler.send_signal(signal.SIGSTOP)
            os.waitpid(scheduler.pid, os.WUNTRACED)
            with pytest.raises(UserError, match="gone or silent"):
                pool.census()
        assert len(pool.slots) == 2


def test_the_job_of_a_killed_worker_resumes_on_another_with_the_same_result(own_cluster, fresh, serial):
    (address, processes), study = own_cluster, fresh("cluster")
    with (study.root / "stages/__init__.py").open("a") as file:
        file.write(HOLD)
    command = ["ensemblab", "run", "--scheduler", address]
    with subprocess.Popen(command, cwd=study.root, env=environment(), stdout=subprocess.PIPE, text=True) as driver:
        try:
            while not (study.root / "held").exists():
                assert driver.poll() is None, driver.communicate()
                time.sleep(0.05)
            processes[int((study.root / "held").read_text())].kill()
            output = driver.communicate(timeout=300)[0]
        finally:
            driver.kill()
    assert driver.returncode == 0, output
    assert "lost      sgd_teacher@" in output
    assert "resuming after epoch 2" in (study.state / "logs/sgd_teacher@toy-cnn-1.log").read_text()
    assert results(study) == results(serial)
    assert curves(study) == {TEACHER: [1, 2, 3], STUDENT: [4, 5]}
    assert run(study, "dvc", "status", "--json").stdout.strip() == "{}"
