"""Real Dask clusters on loopback, and the manual's Slurm script."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from distributed import Client, Security

from ensemblab.errors import UserError
from ensemblab.schedule import cluster
from ensemblab.schedule.placement import Resources
from studies import REPOSITORY, environment
from tasks import run_tasks, until, wait_until
from test_pool import TESTS

# Each allocation is a process group. The first ends as at its wall time, once the test has seen the job under way.
SBATCH = f"""
for wrap; do :; done
setsid sh -c "exec $wrap" & first=$!
{until("test -e probed")}
kill -TERM -$first; wait $first
setsid sh -c "exec $wrap" & echo $! > allocation; wait
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """A scheduler and two workers, as `dask scheduler` and `dask worker` start them. The last test kills one."""
    address, folder = f"tcp://127.0.0.1:{free_port()}", tmp_path_factory.mktemp("cluster")
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [["distributed.cli.dask_scheduler", "--port", address.rpartition(":")[2], *local]]
    commands += [["distributed.cli.dask_worker", address, "--no-nanny", "--nthreads", "1", *local]] * 2
    with ExitStack() as stack:
        processes = []
        for command in commands:
            options = {"cwd": folder, "env": environment(**TESTS), "stderr": subprocess.DEVNULL}
            processes.append(process := subprocess.Popen([sys.executable, "-m", *command], **options))
            stack.callback(process.wait)
            stack.callback(process.kill)
        with Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield Resources(scheduler=address), processes


@pytest.mark.parametrize("late", [False, True], ids=["there at the start", "waiting in the queue at the start"])
def test_workers_with_other_versions_are_refused(running, tmp_path, monkeypatch, late):
    theirs, answers, real = cluster.versions(), [{}] * late, Client.nthreads

    async def nthreads(client):
        return answers.pop() if answers else await real(client)

    monkeypatch.setattr(Client, "nthreads", nthreads)
    monkeypatch.setattr(cluster, "CENSUS_SECONDS", 0)
    monkeypatch.setattr(cluster, "versions", lambda: {**theirs, "torch": "1.0.0"})
    with pytest.raises(UserError, match=r"(?s)cannot run the study.*127.0.0.1:\d+ has torch .*, not 1.0.0"):
        run_tasks(tmp_path, {"a": "touch a"}, running[0])
    assert not (tmp_path / "a").exists()


def test_a_worker_that_cannot_see_the_study_is_refused(running, tmp_path, monkeypatch):
    real = cluster.connected
    monkeypatch.setattr(cluster, "connected", lambda pool, driver: real(pool, driver.with_name("elsewhere")))
    with pytest.raises(UserError, match="cannot read and write"):
        run_tasks(tmp_path, {"a": "true"}, running[0])


def test_a_worker_without_the_numbered_gpu_is_refused(running, tmp_path, monkeypatch):
    monkeypatch.setenv("ENSEMBLAB_DEVICE", "cuda:99")
    with pytest.raises(UserError, match="cannot take a job: ENSEMBLAB_DEVICE is `cuda:99`, but"):
        run_tasks(tmp_path, {"a": "true"}, running[0])


def test_a_scheduler_that_hangs_ends_the_run_and_its_tasks(running, tmp_path, monkeypatch):
    asked, (scheduler, *_) = running
    monkeypatch.setattr(cluster, "CENSUS_SECONDS", 0.1)
    real = cluster.Cluster.census

    async def census(self):
        if (tmp_path / "pid").exists():
            monkeypatch.setattr(cluster, "SILENCE_SECONDS", 0.5)
            scheduler.send_signal(signal.SIGSTOP)
        await real(self)

    monkeypatch.setattr(cluster.Cluster, "census", census)
    try:
        with pytest.raises(UserError, match="gone or silent"):
            run_tasks(tmp_path, {"a": "echo $PPID > part; mv part pid; exec sleep 300"}, asked)
    finally:
        scheduler.send_signal(signal.SIGCONT)
    wait_until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))


def test_a_killed_workers_task_starts_again_on_another_with_the_drivers_settings(
    running, tmp_path, monkeypatch, capsys
):
    settings = {"ENSEMBLAB_COMPILE": "0", "ENSEMBLAB_LATER": "a b", "ENSEMBLAB_CACHE": "x"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    worker = shlex.join(
        [sys.executable, "-c", "import psutil, sys; psutil.Process(int(sys.argv[1])).parents()[1].kill()"]
    )
    command = f"test -e once || {{ touch once; {worker} $PPID; exec sleep 300; }}; env | grep ^ENSEMBLAB_ > a"
    assert run_tasks(tmp_path, {"a": command}, running[0]) == {}
    assert "a: its worker went away" in capsys.readouterr().out
    seen = dict(line.split("=", 1) for line in (tmp_path / "a").read_text().splitlines())
    assert seen.items() >= {**settings, "ENSEMBLAB_CACHE": str(tmp_path / "x")}.items()


def test_the_manuals_slurm_script_admits_only_its_own_certificate_and_outlives_an_allocation(tmp_path):
    task = "test -e begun || { touch begun; exec sleep 300; }; touch a"
    driver = f"import sys, tasks; tasks.run_tasks('.', {{'a': {task!r}}}, tasks.Resources(scheduler=sys.argv[-1]))"
    mocks = {
        "hostname": "echo 127.0.0.1",
        "sbatch": SBATCH,
        "scancel": "kill -KILL -$(cat allocation)",  # as Slurm does in the end
        "ensemblab": f'exec python -c {shlex.quote(driver)} "$@"',
    }
    for name, text in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    [script] = re.findall(r"(?s)```bash\n(.*?)```", (REPOSITORY / "docs/parallel.md").read_text())
    script = script.replace("8786", str(port := free_port())).replace("--nworkers 2", "--nworkers 1")
    variables = environment(**TESTS, PATH=f"{tmp_path}{os.pathsep}{environment()['PATH']}")
    stranger = str(tmp_path / "stranger.pem")
    certify = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ensemblab -keyout {stranger} -out {stranger}"
    subprocess.run(certify.split(), check=True, capture_output=True)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=variables, **options) as shell:
        try:
            wait_until((tmp_path / "begun").exists)
            [keys] = (tmp_path / ".ensemblab").glob("tls.*")
            assert keys.stat().st_mode & 0o077 == 0
            family = psutil.Process(shell.pid).children(recursive=True)
            ports = [port for each in family for port in listening(each)]
            answers = list(map(answer_in_the_clear, ports))
            assert len(answers) >= 3  # the scheduler's, the nanny's and the worker's, besides Dask's HTTP ports
            assert {answer[:12] for answer in answers} <= {b"", b"HTTP/1.1 404"}, answers
            trusting = Security(tls_ca_file=str(keys / "cert.pem"), tls_client_cert=stranger)
            with pytest.raises(OSError, match=str(port)):
                Client(f"tls://127.0.0.1:{port}", security=trusting, timeout=1, set_as_default=False)
        finally:
            (tmp_path / "probed").touch()
        assert "a: its worker went away" in shell.communicate(timeout=240)[0]
    assert (tmp_path / "a").exists()
    assert not Path(keys).exists()


def listening(process):
    with suppress(psutil.NoSuchProcess):  # the mocks' `sleep`s come and go
        return [link.laddr.port for link in process.net_connections() if link.status == "LISTEN"]
    return []


def answer_in_the_clear(port):
    """Dask's own protocol would greet us with its handshake, and its HTTP routes with a page."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        try:
            return link.recv(64)
        except ConnectionResetError:
            return b""
