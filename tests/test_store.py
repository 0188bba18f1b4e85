"""What the phases train, given what is stored. They run in this process, on real workers; test_dag has DVC itself."""

import re
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from ensemblab.cli.app import app
from ensemblab.config.catalog import PHASES
from ensemblab.config.plan import read_plan
from ensemblab.errors import UserError
from ensemblab.runs.folder import read_run
from ensemblab.runs.store import Store
from ensemblab.schedule.phases import aggregate, train_phase
from ensemblab.schedule.placement import Resources
from ensemblab.schedule.status import stale_jobs
from ensemblab.study import Study
from jobs import prepared
from studies import edit_params, environment, make_study, tiny_params, write_npz

SGD, TEACHER, STUDENT = (f"toy/cnn/{arm}/seed1" for arm in ("sgd", "sgd_teacher", "ine-plain"))
TWO = Resources(jobs=2)


def trained_in(output):
    return sorted(re.findall(r"(?m)^(\S+): on ", output))


def uids(study):
    return {job.name: read_run(study.run(job.name)).record.uid for job in read_plan(study).jobs}


@pytest.fixture(autouse=True)
def no_mirror(monkeypatch):
    monkeypatch.setenv("ENSEMBLAB_MIRROR", "off")


def all_phases(study):
    shutil.rmtree(study.trained, ignore_errors=True)  # as DVC does
    for phase in PHASES:
        train_phase(study, phase, TWO)
    aggregate(study, TWO)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    study = make_study(folder / "a study", tiny_params(write_npz(folder / "toy.npz"), skip=["swa", "fge"]))
    prepared(study)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENSEMBLAB_MIRROR", "off")
        all_phases(study)
    return study


@pytest.fixture
def study(original, tmp_path):
    subprocess.run(["cp", "-a", original.root, tmp_path / "a study"], check=True)  # with its hard links
    return Study.at(tmp_path / "a study")


@pytest.fixture
def repro(study, capsys, monkeypatch):
    """Returns what it trained, which `check` must have foreseen."""
    monkeypatch.setattr("ensemblab.schedule.status.dvc", lambda *_: "{}")

    def run(**changes):
        edit_params(study, **changes)
        foreseen = sorted(job.name for job in stale_jobs(study, prepared(study)))
        capsys.readouterr()
        all_phases(study)
        assert trained_in(capsys.readouterr().out) == foreseen
        return foreseen

    return run


def test_each_phase_holds_its_own_runs_and_a_parallel_run_has_the_bits_of_a_serial_one(original, trained):
    held = {path.relative_to(original.trained).parent.as_posix() for path in original.trained.rglob("run.json")}
    assert held == {f"teacher/{SGD}", f"teacher/{TEACHER}", f"ine/{STUDENT}"}
    for name in (SGD, TEACHER, STUDENT):
        for file in ("logits.safetensors", "weights/final.safetensors"):
            assert (original.run(name) / file).read_bytes() == (trained[0].run(name) / file).read_bytes()
        assert (original.plan / "jobs" / f"{name}.json").exists()


def test_a_new_seed_or_arm_trains_alone_and_going_back_trains_nothing(study, repro):
    before = uids(study)
    assert repro(seeds=[1, 2]) == sorted(name.replace("seed1", "seed2") for name in before)
    assert repro(seeds=[1], skip=["swa"]) == ["toy/cnn/fge/seed1"]
    assert not study.run("toy/cnn/sgd/seed2").exists()
    assert repro(ine__alpha=0.8, skip=["swa", "fge"]) == [STUDENT, TEACHER]
    assert repro(ine__alpha=0.6, seeds=[1, 2]) == []
    assert uids(study).items() > before.items()


def test_new_images_reach_every_job(study, repro, tmp_path):
    assert repro(own_datasets__toy__path=str(write_npz(tmp_path / "other.npz", seed=1))) == [STUDENT, SGD, TEACHER]


@pytest.mark.parametrize("file", ["logits.safetensors", "history.csv", "run.json", "weights/final.safetensors"])
def test_an_edit_through_a_link_never_passes_for_the_stored_run(study, repro, file):
    path = study.run(SGD) / file
    content = path.read_bytes()
    assert path.stat().st_nlink == 3
    at = max(content.rfind(b"1"), content.rfind(b"2"))
    with path.open("r+b") as opened:
        opened.write(content[:at] + b"7")
    assert repro() == [SGD]


def test_the_workspaces_run_stands_where_the_store_has_another_of_its_key(study, repro):
    (ours := study.state / "store").rename(aside := study.root / "aside")
    shutil.rmtree(study.root / "runs")
    shutil.rmtree(study.trained)
    assert len(repro()) == 3
    theirs = uids(study)
    shutil.rmtree(ours)
    aside.rename(ours)
    assert (repro(), uids(study)) == ([], theirs)


def test_a_discarded_run_is_trained_again_and_its_student_stays_if_the_weights_do(study, repro, capsys):
    before = uids(study)
    with pytest.raises(UserError, match="holds no finished run"):
        Store(study).discard([SGD, "toy/cnn/sdg/seed1"])
    Store(study).discard([TEACHER])
    all_phases(study)
    assert trained_in(capsys.readouterr().out) == [TEACHER]
    assert {name for name, uid in uids(study).items() if uid != before[name]} == {TEACHER}


def test_a_diverged_teacher_and_its_student_are_results_that_are_kept(study, repro, capsys):
    edit_params(study, ine__rates={"sgd_teacher": 1e6})
    prepared(study)
    all_phases(study)
    assert read_run(study.run(STUDENT)).record.status == "diverged"
    before = uids(study)
    assert (repro(), uids(study)) == ([], before)


def test_a_failed_job_holds_back_only_its_students_and_fails_only_its_own_phase(study):
    (study.methods / "mine.py").write_text(
        "import os\nfrom ensemblab import Method\nclass A(Method):\n    def loss(self, x, y): os.kill(os.getpid(), 9)\n"
    )
    arms, students = {"a": {"method": "mine:A"}}, [{"name": "ine", "teacher": "a"}]
    edit_params(study, seeds=[2], compare={"datasets": ["toy"], "models": ["cnn"], "arms": arms, "students": students})
    plan = prepared(study)
    train_phase(study, "teacher", TWO, later=PHASES[1:])
    missing = {job.folder for job in plan.jobs if not study.run(job.name).exists()}
    assert missing == {"toy/cnn/a", "toy/cnn/a-teacher4", "toy/cnn/ine"}
    with pytest.raises(UserError, match=r"toy/cnn/a/seed2: killed"):
        train_phase(study, "compare", TWO)


def test_code_that_changed_since_the_plan_is_refused(study):
    (source := study.methods / "mine.py").write_text("from ensemblab import Method\nclass A(Method): factor = 1\n")
    edit_params(study, compare={"datasets": ["toy"], "models": ["cnn"], "arms": {"a": {"method": "mine:A"}}})
    prepared(study)
    source.write_text(source.read_text().replace("1", "2"))
    with pytest.raises(UserError, match="its code has changed since the plan was made"):
        train_phase(study, "compare", TWO)


def test_prune_asks_and_then_deletes_only_what_the_plan_does_not_use(study, repro, monkeypatch):
    repro(ine__heads=4)
    (study.state / "work" / "abandoned").mkdir(parents=True)
    monkeypatch.chdir(study.root)
    assert CliRunner().invoke(app, ["prune"], input="n\n").output.startswith("2 stored runs and checkpoints are not")
    assert len(list(study.state.glob("store/*"))) == 4
    CliRunner().invoke(app, ["prune", "--yes"])
    assert (len(list(study.state.glob("store/*"))), list(study.state.glob("work/*"))) == (3, [])
    shutil.rmtree(study.root / "runs")
    assert repro() == []


def test_a_copy_without_dvc_mlflow_or_the_images_trains_to_a_time_limit_and_its_runs_are_adopted(
    study, repro, tmp_path
):
    images = write_npz(tmp_path / "toy.npz")
    edit_params(study, own_datasets__toy__path=str(images), seeds=[2], models__lenet__epochs=100_000)
    edit_params(
        study, ste={"datasets": ["toy"], "models": ["lenet"]}, skip=["swa", "fge", "ste_dropout", "ste_dropconnect"]
    )
    prepared(study)
    rented = Study.at(shutil.copytree(study.root, tmp_path / "rented", ignore=shutil.ignore_patterns(".*", "runs")))
    images.rename(away := tmp_path / "away.npz")
    (tmp_path / "absent").mkdir()
    for name in ("dvc", "mlflow", "distributed", "dask"):
        (tmp_path / "absent" / f"{name}.py").write_text("raise ModuleNotFoundError(__name__)")

    def train(*arguments):
        command = [sys.executable, "-c", "from ensemblab.cli.app import main; main()", "train", *arguments]
        variables = environment(PYTHONPATH=str(tmp_path / "absent"))
        return subprocess.run(
            command, cwd=rented.root, env=variables, capture_output=True, text=True, check=True
        ).stdout

    assert "3 of 3 jobs are finished." in train("teacher", "ine")
    assert "0 of 2 jobs are finished. The same command goes on." in train("ste", "--minutes", "0.05")
    away.rename(images)
    shutil.copytree(rented.root / "runs", study.root / "runs", dirs_exist_ok=True)
    assert repro(ste={}) == []
    assert uids(study)["toy/cnn/sgd/seed2"] == read_run(rented.run("toy/cnn/sgd/seed2")).record.uid
