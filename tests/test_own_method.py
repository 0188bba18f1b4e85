"""What a new method gets without asking: rows and verdicts, resuming, MLflow runs and sweeps."""

import csv
import re
import shutil

import pytest

from ensemblab import methods
from ensemblab.cli.studies import check
from ensemblab.config import source
from ensemblab.errors import UserError
from ensemblab.report.build import build_report
from ensemblab.studies import estimate
from ensemblab.tracking.store import open_store
from jobs import prepared, train, train_all
from mirrored import by_name, with_store
from studies import edit_params, make_study, run, write_npz
from test_compare import ARMS, STUDENTS, params, write_methods
from test_resume import content, kill_after

BUILT_IN = """
from ensemblab.training.method import Method

class Halved(Method):
    id, label, baselines = "halved", "Half the loss", ("swa",)

    def loss(self, images, labels):
        loss, logits = super().loss(images, labels)
        return loss / 2, logits
"""


@pytest.fixture
def study(tmp_path):
    arms = {name: ARMS[name] for name in ("wrapped", "rebuilt")}
    study = make_study(tmp_path / "study", params(write_npz(tmp_path / "toy.npz"), arms, STUDENTS[-1:]))
    write_methods(study)
    return study


def test_check_passes_sound_methods_and_names_the_line_of_a_mistake(study, monkeypatch):
    monkeypatch.chdir(study.root)
    monkeypatch.setattr(estimate, "ENOUGH", 0.001)
    check()
    (study.methods / "slip.py").write_text(
        "from ensemblab import Method\nclass Slip(Method):\n"
        "    def loss(self, x, y):\n        return self.settings.gap\n"
    )
    edit_params(study, compare__arms__slip={"method": "slip:Slip"})
    with pytest.raises(UserError, match=r"toy/cnn/slip fails on random images, at line 4 of slip\.py: AttributeError"):
        check()


@pytest.mark.parametrize("arm", ["wrapped", "rebuilt", "distilled"])
def test_a_killed_job_of_a_users_method_resumes_to_the_same_bits(study, capsys, arm):
    plan = prepared(study)
    job = next(job for job in plan.jobs if job.arm == arm)
    for each in plan.jobs:
        if each is job or (job.teacher and each.name == job.teacher.run):
            train(study, plan, each)
    uninterrupted = content(study, job)
    kill_after(study, plan, job, 5)
    train(study, plan, job)
    assert "resuming after epoch" in capsys.readouterr().out
    assert content(study, job) == uninterrupted


def test_a_sweep_of_its_setting_trains_its_arm_alone_and_mlflow_has_each_run(tmp_path):
    data = write_npz(tmp_path / "toy.npz")
    study = with_store(make_study(tmp_path / "study", params(data, {"wrapped": ARMS["wrapped"]}, [])))
    write_methods(study)  # git does not track them
    key = "compare.arms.wrapped.factor"
    assert "factor: should be greater than 0" in run(study, "ensemblab", "sweep", f"{key}=0,1", check=False).stdout
    run(study, "ensemblab", "sweep", f"{key}=0.25,4.0", "--jobs", "1")
    with (study.reports / "sweeps" / key / "table.csv").open(encoding="utf-8-sig") as file:
        assert sorted((row[key], row["Status"]) for row in csv.DictReader(file)) == [
            ("0.25", "finished"),
            ("4.0", "finished"),
        ]
    store = open_store(study)
    trained = [each for each in by_name(store).values() if "ensemblab.epochs_logged" in each.data.tags]
    assert sorted((each.data.tags["arm"], each.data.params.get("settings.factor")) for each in trained) == [
        ("plain", None),
        ("wrapped", "0.25"),
        ("wrapped", "4.0"),
    ]
    assert {len(store.client.get_metric_history(each.info.run_id, "train_loss")) for each in trained} == {5}


def test_a_built_in_method_is_one_new_file(tmp_path, monkeypatch, request):
    package = shutil.copytree(source.PACKAGE, tmp_path / "ensemblab", ignore=shutil.ignore_patterns("*.npz", "*.pyc"))
    (package / "methods" / "halved.py").write_text(BUILT_IN)
    monkeypatch.setattr(source, "PACKAGE", package)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(package / "methods")])
    methods.built_in.cache_clear()
    request.addfinalizer(methods.built_in.cache_clear)
    study = make_study(tmp_path / "study", params(write_npz(tmp_path / "toy.npz"), {"halved": {}, "swa": {}}, []))
    build_report(study, train_all(study))
    table = (study.reports / "tables" / "differences.md").read_text(encoding="utf-8")
    assert re.findall(r"\| Half the loss +\| (.*?) +\|", table) == ["Plain training", "SWA"]
