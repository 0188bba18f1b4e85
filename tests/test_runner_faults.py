"""A disk that fills, and workers that reach their wall time."""

import errno
import re
import shlex
import socket
import subprocess
import sys

import pytest

from ensemblab.errors import DISK_FULL
from ensemblab.runner.placement import Resources
from ensemblab.runner.run import run_stages
from studies import REPOSITORY, as_yaml, environment, make_study, run, tiny_params, write_npz
from test_runner import DRIVER, stage, stub_study

pytestmark = pytest.mark.filterwarnings("ignore:_NoneStep.value:DeprecationWarning")  # from within DVC

PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]
FILL = "cat /dev/zero > $DISK/ballast 2> /dev/null"
# Each allocation is a process group. The first ends as at its wall time, once the job is under way.
SBATCH = """
for wrap; do :; done
setsid sh -c "exec $wrap" & first=$!
for i in $(seq 1200); do test -e begun && break; sleep 0.1; done
kill -TERM -$first; wait $first
setsid sh -c "exec $wrap" & echo $! > allocation; wait
"""


@pytest.mark.parametrize(
    ("before", "command", "arguments"),
    [
        (FILL, "touch a", "run"),
        ("true", f"echo result > a; {FILL}; true", "run"),  # DVC cannot record it
        ("true", f"{FILL}; cp input a", "sweep ine.heads=1,2"),  # it cannot even log why it failed
    ],
)
def test_a_full_disk_ends_the_command_with_a_plain_message(tmp_path, before, command, arguments):
    if subprocess.run(["sh", "-c", shlex.join([*PRIVATE_MOUNTS, "true"])], check=False).returncode:
        pytest.skip("a small disk needs Linux's mount namespaces")
    study, disk = make_study(tmp_path / "study", tiny_params(write_npz(tmp_path / "toy.npz"))), tmp_path / "disk"
    disk.mkdir()
    (study.root / "dvc.yaml").write_text(as_yaml({"stages": stage("a", command) | stage("b", "cp input b")}))
    (study.root / "input").write_text("one")
    run(study, "git", "add", "input")
    script = f"mount -t tmpfs -o size=32m none $DISK && cp -a . $DISK/study && cd $DISK/study || exit 2; {before}"
    script += f"; exec ensemblab {arguments} --jobs 1"
    variables = {"DISK": str(disk), "DVC_SITE_CACHE_DIR": str(disk / "hashes")}
    done = run(study, *PRIVATE_MOUNTS, "sh", "-c", script, check=False, ENSEMBLAB_MIRROR="off", **variables)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, f"error: {DISK_FULL}")
    assert "Traceback" not in done.stdout
    assert done.stdout.count("started") <= 1


def test_a_disk_that_fills_while_dvc_lock_is_written_leaves_the_old_one(tmp_path, monkeypatch):
    def half(_, file):
        file.write("schema: '2")
        raise OSError(errno.ENOSPC, "No space left on device")

    study = stub_study(tmp_path, stage("a", "cp input a"))
    run_stages(study, Resources(jobs=1))
    lock = (study.root / "dvc.lock").read_text()
    (study.root / "input").write_text("two\n")
    with monkeypatch.context() as patch:
        dump = sys.modules["dvc.utils.serialize._yaml"]._dump
        patch.setattr(
            "dvc.utils.serialize._yaml._dump", lambda d, f: (half if f.name.endswith(".lock") else dump)(d, f)
        )
        with pytest.raises(OSError, match="No space"):
            run_stages(study, Resources(jobs=1))
    assert (study.root / "dvc.lock").read_text() == lock
    assert run_stages(study, Resources(jobs=1)).states == {"a": "restored"}


def test_the_manuals_slurm_script_outlives_an_allocation(tmp_path):
    study = stub_study(tmp_path, stage("a", "test -e begun || { touch begun; sleep 300; }; touch a"))
    driver = DRIVER.replace("jobs=2", "scheduler=__import__('sys').argv[-1]")
    mocks = {
        "hostname": "echo 127.0.0.1",
        "sbatch": SBATCH,
        "scancel": "kill -KILL -$(cat allocation)",  # as Slurm does in the end
        "ensemblab": f'exec python -c {shlex.quote(driver)} "$@"',
    }
    for name, text in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    [script] = re.findall(r"(?s)```bash\n(.*?)```", (REPOSITORY / "docs/parallel.md").read_text())
    script = script.replace("8786", str(port)).replace("--nworkers 2", "--no-nanny")
    output = run(study, "bash", "-c", script, PATH=f"{tmp_path}:{environment()['PATH']}").stdout
    assert "lost      a" in output
    assert (study.root / "a").exists()
