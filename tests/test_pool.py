"""The pool of workers, on tasks that take no time."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import joblib
import psutil
import pytest
from typer.testing import CliRunner

from ensemblab.cli.app import app
from ensemblab.errors import DISK_FULL, UserError
from ensemblab.schedule import display
from ensemblab.schedule.placement import Resources
from ensemblab.study import Study
from studies import REPOSITORY, environment
from tasks import run_tasks, until, wait_until

DRIVER = """
import sys
from ensemblab.errors import plain_errors
from tasks import run_tasks
import signal
for number in (signal.SIGINT, signal.SIGTERM):  # a shell's background job ignores the first
    signal.signal(number, signal.default_int_handler)
with plain_errors():
    run_tasks(".", {"a": sys.argv[1]})
"""
TESTS = {"PYTHONPATH": str(REPOSITORY / "tests")}


def described(folder, names, asked, planned=None):
    assert run_tasks(folder, {name: name for name in names}, asked, planned, "tasks:describe") == {}
    return [json.loads((folder / name).read_text()) for name in names]


def test_two_tasks_run_at_once(tmp_path):
    assert run_tasks(tmp_path, {me: f"touch {me}; {until(f'test -e {other}')}" for me, other in ("ab", "ba")}) == {}


def test_the_longest_task_starts_first(tmp_path):
    run_tasks(tmp_path, {n: f"echo {n} >> order" for n in "abc"}, Resources(jobs=1), epochs={"a": 1, "b": 9, "c": 5})
    assert (tmp_path / "order").read_text().split() == ["b", "c", "a"]


def test_tasks_come_from_one_warm_server_with_their_own_threads_and_random_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("MKL_NUM_THREADS", "1")  # as on a worker that Dask's nanny started
    first, second = described(tmp_path, "ab", Resources(jobs=1, threads=2))
    assert first["server"] == second["server"] != os.getpid()
    assert (second["threads"], second["cuda"]) == (2, False)
    assert first["draw"] != second["draw"]


@pytest.mark.parametrize(("planned", "threads"), [(1, 8), (3, 2), (40, 1)])
def test_the_cores_are_shared_among_the_planned_jobs_however_few_are_left(tmp_path, monkeypatch, planned, threads):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(joblib, "cpu_count", lambda **_: 8)
    assert described(tmp_path, "a", Resources(), planned)[0]["threads"] == threads


def test_a_task_that_fails_or_is_killed_stops_no_other_and_says_why(tmp_path):
    commands = {"bad": "echo 'error: no [good]' >&2; exit 3", "mute": "exit 4", "shot": "kill -9 $PPID", "ok": "true"}
    failures = run_tasks(tmp_path, commands, Resources(jobs=1))
    assert {name: text.partition(" (log: ")[0].partition(",")[0] for name, text in failures.items()} == {
        "bad": "no [good]",
        "mute": "exit status 4",
        "shot": "killed",
    }


def test_a_task_that_is_stopped_from_outside_starts_again_five_times_at_most(tmp_path):
    stop = "kill -TERM $PPID; exec sleep 5"
    commands = {"once": f"test -e once || {{ touch once; {stop}; }}", "always": f"echo x >> count; {stop}"}
    assert list(run_tasks(tmp_path, commands)) == ["always"]
    assert (tmp_path / "count").read_text() == "x\n" * 5


def test_lines_are_shown_while_a_task_runs_with_each_warning_once_and_the_time_left(tmp_path, monkeypatch):
    """Each task ends only once the display has said how long it will take."""
    shown = []

    def say(_, text):
        shown.append(text)
        if text.count(" at 2/4") == 2:
            (tmp_path / "seen").touch()

    monkeypatch.setattr(display.Display, "say", say)
    monkeypatch.setattr(display, "SECONDS_BETWEEN_LINES", 0)
    command = "printf 'x: on'; sleep 0.3; echo ' a CPU'; echo 'warning: slow' >&2; echo 'x: epoch 8/10'; "
    assert run_tasks(tmp_path, dict.fromkeys("ab", command + until("test -e seen")), epochs={"a": 4, "b": 4}) == {}
    assert sorted(text for text in shown if " done" not in text) == ["warning: slow", "x: on a CPU", "x: on a CPU"]
    assert any(text.startswith("0 of 2 done, about 0:00:") for text in shown)


def test_the_time_left_is_the_epochs_left_at_the_speed_so_far_over_the_workers(tmp_path, monkeypatch, capsys):
    from ensemblab.schedule.worker import Task

    now = time.monotonic()
    shown, task = display.Display([("cnn", 10)] * 4), Task("a", "", (), tmp_path, tmp_path / "log", 4, "cnn", 10)
    shown.started(task)
    task.log.write_text("a: epoch 1/10\na: epoch 2/10\n")
    monkeypatch.setattr(time, "monotonic", lambda: now + 120.01)
    shown.refresh(workers=2)
    assert capsys.readouterr().out == "0 of 4 done, about 0:19:00 left; a at 2/10\n"  # 38 epochs of a minute


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_driver_stops_its_tasks_and_nothing_listens_on_a_port(tmp_path, number):
    command = [sys.executable, "-c", DRIVER, "echo $PPID > pid.part; mv pid.part pid; exec sleep 300"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(**TESTS), stderr=subprocess.PIPE, text=True) as driver:
        try:
            wait_until((tmp_path / "pid").exists)
            family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
            assert [link for process in family for link in process.net_connections("inet")] == []
        finally:
            driver.send_signal(number)
        message = driver.communicate(timeout=120)[1]
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
    if number != signal.SIGKILL:
        assert (driver.returncode, message.strip()[:8]) == (130, "Stopped.")


@pytest.mark.parametrize("arguments", [["train"], ["sweep", "a=1,2"]])
def test_an_interrupted_command_says_how_to_go_on(monkeypatch, arguments):
    monkeypatch.setattr(Study, "here", lambda: signal.default_int_handler(signal.SIGINT, None))
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 130
    assert "Run the same command again" in result.output


def test_a_task_that_finds_the_disk_full_stops_the_others(tmp_path):
    commands = {"a": f"echo 'error: {DISK_FULL}'; exit 1", "b": "exec sleep 300", "c": "touch c"}
    with pytest.raises(UserError, match="The disk is full"):
        run_tasks(tmp_path, commands, epochs={"a": 2, "b": 1})
    assert not (tmp_path / "c").exists()


def test_a_disk_too_full_for_a_log_ends_the_command_with_a_plain_message(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run(["sh", "-c", shlex.join([*private, "true"])], check=False).returncode:
        pytest.skip("a small disk needs Linux's mount namespaces")
    driver = shlex.join([sys.executable, "-c", DRIVER, "cat /dev/zero > ballast 2> /dev/null"])
    script = f"mount -t tmpfs -o size=1m none {tmp_path} && cd {tmp_path} && exec {driver}"
    done = subprocess.run([*private, "sh", "-c", script], env=environment(**TESTS), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, f"error: {DISK_FULL}\n")
