"""`stale_jobs` is held against what the real `dvc repro` then trains, on the real DAG with instant stages."""

import shutil
import sys

import pytest

from ensemblab.config.plan import write_grids
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.runner.staleness import stale_jobs
from ensemblab.study import Study
from studies import as_checkout, edit_params, make_study, run, tiny_params, write_npz
from test_runner_fallback import later_dvc

PREPARE = """
import hashlib, sys
from pathlib import Path
for part in ("arrays", "about"):
    folder = Path("data", sys.argv[1], part)
    folder.mkdir(parents=True)
    (folder / "digest").write_text(hashlib.md5(Path("toy.npz").read_bytes()).hexdigest())
"""
TRAIN = """
import sys, uuid
from pathlib import Path
weights = Path("runs", sys.argv[1], "weights")
weights.mkdir(parents=True)
(weights / "final").write_text(uuid.uuid4().hex)
if Path("plan/jobs", sys.argv[1] + ".json").read_text().strip() != "null":
    print("trained", sys.argv[1])
"""
TEACHER, STUDENT = "toy/cnn/sgd_teacher/seed1", "toy/cnn/ine-plain/seed1"


def foreseen(study):
    return stale_jobs(study, make_plan(load_params(study), study))


def trained(study):
    lines = run(study, "dvc", "repro", "ine").stdout.splitlines()
    return {line.removeprefix("trained ") for line in lines if line.startswith("trained ")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = make_study(tmp_path_factory.mktemp("stale") / "study", tiny_params("toy.npz", skip=["sgd", "swa", "fge"]))
    write_npz(study.root / "toy.npz")
    write_grids(make_plan(load_params(study), study), study)  # as init does when the data is there
    (study.root / "stages/prepare.py").write_text(PREPARE)
    (study.root / "stages/train.py").write_text(TRAIN)
    before = foreseen(study)
    return study, before, trained(study)


@pytest.fixture
def study(finished, tmp_path):
    return Study.at(shutil.copytree(finished[0].root, tmp_path / "study"))


def test_every_job_is_stale_in_a_study_that_never_ran_and_none_afterwards(finished):
    study, before, ran = finished
    assert before == ran == {TEACHER, STUDENT}
    assert foreseen(study) == set()


def test_a_new_seed_leaves_the_other_seeds_alone(study):
    edit_params(study, seeds=[1, 2])
    assert foreseen(study) == trained(study) == {"toy/cnn/sgd_teacher/seed2", "toy/cnn/ine-plain/seed2"}


def test_a_change_to_a_teachers_source_reaches_its_student(study):
    source = as_checkout(study) / "methods" / "sgd.py"
    assert trained(study) == set()
    source.write_text(source.read_text().replace('label = "SGD"', 'label = "SGD"\n    edited = True'))
    assert "Stale: 2 jobs" in run(study, "ensemblab", "check").stdout
    assert trained(study) == {TEACHER, STUDENT}


def test_new_images_reach_every_job(study):
    write_npz(study.root / "toy.npz", seed=1)
    assert foreseen(study) == trained(study) == {TEACHER, STUDENT}


def test_a_teacher_and_student_that_the_run_cache_holds_are_not_stale(study):
    edit_params(study, ine__alpha=0.8)
    assert foreseen(study) == trained(study) == {TEACHER, STUDENT}
    edit_params(study, ine__alpha=0.6)
    shutil.rmtree(study.root / "runs")
    assert foreseen(study) == trained(study) == set()


def test_a_colleague_who_has_only_the_cache_has_nothing_to_train(study):
    for name in ("plan", "links", "data", "runs", ".dvc/cache/runs"):
        shutil.rmtree(study.root / name)
    assert foreseen(study) == trained(study) == set()


def test_a_run_that_the_cache_lost_is_stale(study):
    shutil.rmtree(study.root / ".dvc/cache")
    assert foreseen(study) == trained(study) == {TEACHER, STUDENT}


def test_an_untested_dvc_gives_the_same_answers_by_its_commands(study, monkeypatch, capsys):
    later_dvc(monkeypatch)
    edit_params(study, ine__heads=4, seeds=[1, 2])
    assert foreseen(study) == {STUDENT, "toy/cnn/sgd_teacher/seed2", "toy/cnn/ine-plain/seed2"}
    assert "Jobs that its cache would restore are listed as stale too" in capsys.readouterr().err
    edit_params(study, ine__heads=2, seeds=[1])
    write_npz(study.root / "toy.npz", seed=1)
    assert foreseen(study) == {TEACHER, STUDENT}


def test_asking_changes_no_file_and_imports_no_torch(study):
    def files():
        paths = (path for name in ("plan", "runs", "data", ".dvc/cache") for path in (study.root / name).rglob("*"))
        return {path: path.read_bytes() for path in (*paths, study.root / "dvc.lock") if path.is_file()}

    edit_params(study, ine__heads=4)
    before, plan = files(), make_plan(load_params(study), study).model_dump_json()
    script = (
        "import sys; from ensemblab.config.specs import Plan; from ensemblab.study import Study;"
        "from ensemblab.runner.staleness import stale_jobs; study = Study.here();"
        "print(*stale_jobs(study, Plan.model_validate_json(sys.argv[1])), 'torch' in sys.modules)"
    )
    assert run(study, sys.executable, "-c", script, plan).stdout.split() == [STUDENT, "False"]
    assert files() == before
