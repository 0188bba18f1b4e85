"""The parallel runner against the real DVC and Dask, on stages that take no time."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from ensemblab.cli.app import app
from ensemblab.errors import UserError
from ensemblab.runner.dvc_internals import inside, open_repository
from ensemblab.runner.pipeline import Sharing
from ensemblab.runner.placement import Placement, Resources
from ensemblab.runner.run import raise_failures, run_stages
from ensemblab.runner.worker import Launcher, Order
from ensemblab.study import Study
from studies import REPOSITORY, as_yaml, environment, make_study, run

pytestmark = pytest.mark.filterwarnings("ignore:_NoneStep.value:DeprecationWarning")  # from within DVC

DRIVER = """
from ensemblab.errors import plain_errors
from ensemblab.runner.placement import Resources
from ensemblab.runner.run import run_stages
from ensemblab.study import Study
with plain_errors():
    run_stages(Study.here(), Resources(jobs=2))
"""
DIAMOND = {
    "a": {"cmd": "cat input > a", "deps": ["input"], "outs": ["a"]},
    "b": {"cmd": ["mkdir b", "cat a a > b/twice"], "deps": ["a"], "outs": ["b"]},
    "c": {"cmd": "wc -c < a > c", "deps": ["a"], "params": ["x"], "outs": ["c"]},
    "d": {"cmd": "cat b/twice c > d; echo ran >> d.count", "deps": ["b/twice", "c"], "outs": [{"d": {"cache": False}}]},
}


def stub_study(folder, stages, **files):
    study = make_study(folder / "a study", {"x": 1})
    for name, text in {"dvc.yaml": as_yaml({"stages": stages}), "input": "one\n", **files}.items():
        (study.root / name).write_text(text)
    return study


def stage(name, command, *deps):
    return {name: {"cmd": command, "deps": list(deps or ["input"]), "outs": [name]}}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def cache_of(study):
    cache = study.root / ".dvc/cache"
    return {path.relative_to(cache): path.read_bytes() for path in cache.rglob("*") if path.is_file()}


def test_it_leaves_the_lock_file_and_caches_that_dvc_repro_does(tmp_path):
    study = stub_study(tmp_path, DIAMOND)
    serial = Study.at(shutil.copytree(study.root, tmp_path / "serial"))
    run(serial, "dvc", "repro")
    assert run_stages(study, Resources(jobs=2)).states == dict.fromkeys("abcd", "ran")
    assert (study.root / "dvc.lock").read_text() == (serial.root / "dvc.lock").read_text()
    assert set((study.root / ".gitignore").read_text().split()) >= {"/a", "/b", "/c"}
    assert cache_of(study) == cache_of(serial)


def test_it_runs_only_what_is_stale_and_restores_what_ran_before(tmp_path):
    study = stub_study(tmp_path, DIAMOND)
    run_stages(study, Resources(jobs=2))
    study.params.write_text("x: 2\n")
    assert run_stages(study, Resources(jobs=2)).states == {"a": "fresh", "b": "fresh", "c": "ran", "d": "fresh"}
    study.params.write_text("x: 1\n")
    assert run_stages(study, Resources(jobs=2)).states["c"] == "restored"
    assert (study.root / "d.count").read_text() == "ran\n"


def test_data_tracked_with_dvc_add_is_recorded_again_when_it_changes(tmp_path):
    study = stub_study(tmp_path, stage("a", "cp input a"))
    with open_repository(study.root) as repo, inside(study.root):
        repo.add("input")
    (study.root / "input").write_text("two\n")
    raise_failures(run_stages(study, Resources(jobs=1)))
    assert hashlib.md5(b"two\n").hexdigest() in (study.root / "input.dvc").read_text()
    assert (study.root / "a").read_text() == "two\n"


def test_two_stages_run_at_once(tmp_path):
    def meeting(me, other):
        return stage(me, f"touch {me}; for i in $(seq 600); do test -e {other} && exit; sleep 0.1; done; exit 1")

    study = stub_study(tmp_path, meeting("a", "b") | meeting("b", "a"))
    assert run_stages(study, Resources(jobs=2)).states == {"a": "ran", "b": "ran"}


def test_a_failed_stage_stops_only_what_depends_on_it(tmp_path):
    stages = stage("bad", "echo half > bad; echo 'error: no [good]' >&2; exit 3") | stage(
        "after", "cp bad after", "bad"
    )
    stages |= stage("empty", "true") | stage("other", "cp input other")
    study = stub_study(tmp_path, stages)
    course = run_stages(study, Resources(jobs=1))
    assert course.states == {"bad": "failed", "after": "blocked", "empty": "failed", "other": "ran"}
    with pytest.raises(UserError, match=r"bad: no \[good\] \(log: .*\n.*empty.*does not exist"):
        raise_failures(course)
    assert set(json.loads(run(study, "dvc", "status", "--json").stdout)) == {"bad", "after", "empty"}


@pytest.mark.parametrize("edit", ["echo two > input", "echo two > input; cp input a; echo one > input"])
def test_a_result_is_not_kept_if_its_input_changed_while_it_ran(tmp_path, edit):
    study = stub_study(tmp_path, stage("a", f"cp input a; {edit}"))
    assert "input changed while" in run_stages(study, Resources(jobs=1)).errors["a"]
    assert not (study.root / "a").exists()
    assert not (study.root / "dvc.lock").exists()
    assert cache_of(study) == {}


def test_opening_the_source_in_an_editor_costs_no_result(tmp_path):
    files = " ".join(f"stages/{name}" for name in (".plan.py.swp", "plan.py~", ".#plan.py", "#plan.py#"))
    study = stub_study(tmp_path, stage("a", f"touch a {files}", "stages"))
    assert run_stages(study, Resources(jobs=1)).states == {"a": "ran"}


def test_a_stage_whose_files_cannot_be_read_stops_no_other(tmp_path):
    study = stub_study(tmp_path, stage("a", "touch a", "networks") | stage("b", "touch b"))
    (study.networks / "dangling").symlink_to("nowhere")
    course = run_stages(study, Resources(jobs=1))
    assert course.states == {"a": "failed", "b": "ran"}
    assert "dangling" in course.errors["a"]


def test_a_warm_worker_runs_the_studys_source_as_it_is_when_the_stage_starts(tmp_path, monkeypatch):
    probe = """
import json, os, sys
warm = "torch" in sys.modules
import ensemblab, ensemblab.marker, torch
found = {"warm": warm, "parent": os.getppid(), "marker": ensemblab.marker.VALUE, "package": ensemblab.__file__}
json.dump({**found, "threads": torch.get_num_threads(), **os.environ}, open(sys.argv[1], "w"))
"""
    marker = "pipeline/ensemblab/marker.py"
    stages = stage("first", "python -m stages.train first") | stage("second", "python -m stages.train second", "edit")
    stages |= stage("edit", f"echo 'VALUE = \"edited\"' > {marker}; touch edit", "first")
    study = stub_study(tmp_path, stages, **{"stages/train.py": probe})
    shutil.copytree(REPOSITORY / "pipeline", study.root / "pipeline")  # as in a checkout
    (study.root / marker).write_text("VALUE = 1")
    monkeypatch.setenv("MKL_NUM_THREADS", "1")  # as on a worker that Dask's nanny started
    raise_failures(run_stages(study, Resources(jobs=1, threads=2)))
    first, second = (json.loads((study.root / name).read_text()) for name in ("first", "second"))
    assert (first["marker"], second["marker"]) == (1, "edited")
    assert second["warm"]
    assert first["parent"] == second["parent"]
    assert Path(second["package"]).is_relative_to(study.root)
    assert (second["threads"], second["DVC_STAGE"], second["DVC_ROOT"]) == (2, "second", str(study.root))
    assert second["ENSEMBLAB_MIRROR"] == "off"
    assert second["PATH"].split(os.pathsep)[0] == str(Path(sys.executable).parent)


def test_a_warm_worker_holds_on_to_no_folder_of_the_drivers(tmp_path, monkeypatch):
    (tmp_path / "copy").mkdir()
    monkeypatch.chdir(tmp_path / "copy")
    probe = f"'{sys.executable}' -c \"import psutil; print(psutil.Process($PPID).cwd())\""
    with closing(Launcher()) as launcher:
        order = Order([probe], ["sh", "-c"], str(tmp_path), {}, str(tmp_path / "log"))
        assert launcher.run(order, Placement(1, None), abandoned=lambda: False) == 0
    assert (tmp_path / "log").read_text() == "/\n"


def test_copies_of_a_study_hash_the_users_data_once(tmp_path):
    data, sharing = tmp_path / "data", Sharing(str(tmp_path / "cache"), str(tmp_path / "hashes"))
    data.write_text("one")
    written, hashes = data.stat(), []
    for copy, shared in (("first", sharing), ("second", sharing), ("apart", None)):
        study = stub_study(tmp_path / copy, stage("a", "touch a", str(data)))
        with open_repository(study.root, shared) as repo, inside(study.root):
            hashes.append(repo.index.stages[0].deps[0].get_hash().value)
        data.write_text("two")  # with the old size and time, so only reading it again would tell
        os.utime(data, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert hashes == [hashlib.md5(content).hexdigest() for content in (b"one", b"one", b"two")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_the_jobs_and_keeps_what_finished(tmp_path, number):
    slow = "test -e go || { echo $$ > pid.part; mv pid.part pid; sleep 300; }; cp quick slow"
    study = stub_study(tmp_path, stage("quick", "cp input quick; echo ran >> count") | stage("slow", slow, "quick"))
    command = [sys.executable, "-c", DRIVER]
    with subprocess.Popen(command, cwd=study.root, env=environment(), stderr=subprocess.PIPE, text=True) as driver:
        try:
            wait_until((study.root / "pid").exists)
            job = psutil.Process(int((study.root / "pid").read_text()))
            if number == signal.SIGINT:
                with pytest.raises(UserError, match="at work in this study"):
                    run_stages(study, Resources(jobs=1))
        finally:
            driver.send_signal(number)
        message = driver.communicate(timeout=120)[1]
    wait_until(lambda: not job.is_running())
    if number != signal.SIGKILL:
        assert driver.returncode == 130
        assert "Run the same command again" in message
    (study.root / "go").touch()
    kept = "restored" if number == signal.SIGKILL else "fresh"
    assert run_stages(study, Resources(jobs=1)).states == {"quick": kept, "slow": "ran"}
    assert (study.root / "count").read_text() == "ran\n"


@pytest.mark.parametrize("arguments", [["run"], ["sweep", "a=1,2"]])
def test_an_interrupted_command_says_how_to_go_on(monkeypatch, arguments):
    monkeypatch.setattr(Study, "here", lambda: signal.default_int_handler(signal.SIGINT, None))
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 130
    assert "Run the same command again" in result.output


@pytest.mark.parametrize("name", ["TERM", "INT"])  # Python ends by the second if it is stopped again while stopping
def test_a_stage_that_is_stopped_from_outside_starts_again_without_its_partial_output(tmp_path, name):
    die = f"import os, signal as s; s.signal(s.SIGINT, s.SIG_DFL); os.kill(os.getpid(), s.SIG{name})"
    command = f"echo part >> a; test -e once || {{ touch once; exec python -c '{die}'; }}"
    study = stub_study(tmp_path, stage("a", command))
    assert run_stages(study, Resources(jobs=2)).states == {"a": "ran"}
    assert (study.root / "a").read_text() == "part\n"


def test_a_local_cluster_binds_and_connects_to_loopback_only(tmp_path):
    guard = """
import sys
def audit(event, args):
    if event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        print("address", event, args[1][0])
        if args[1][0] not in ("127.0.0.1", "::1"):
            raise RuntimeError("refused before it was tried")
sys.addaudithook(audit)
"""
    study = stub_study(tmp_path, stage("a", "cp input a"))
    lines = [line.split() for line in run(study, sys.executable, "-c", guard + DRIVER).stdout.splitlines()]
    seen = {tuple(line[1:]) for line in lines if line[:1] == ["address"]}
    # urllib3 binds ::1 for a moment when it is imported, to learn whether there is IPv6.
    assert seen - {("socket.bind", "::1")} == {("socket.bind", "127.0.0.1"), ("socket.connect", "127.0.0.1")}
