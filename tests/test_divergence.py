"""A loss that stops being finite is a result, and a file that is cut short is never taken for one."""

import pytest

from ensemblab.config.plan import read_plan
from ensemblab.errors import Diverged, UserError
from ensemblab.methods.sgd import Sgd
from ensemblab.results.folder import read_run
from ensemblab.results.planned import read_planned
from jobs import job_of, train
from synthetic import finished_study, params


def test_a_diverged_teacher_and_its_student_leave_runs_that_say_so(copied, monkeypatch):
    study, plan = copied
    teacher, student = job_of(plan, "sgd_teacher"), job_of(plan, "ine")
    monkeypatch.setattr(Sgd, "rate", lambda _, step: 0.05 if step < 3 else float("nan"))  # 3 steps an epoch
    with pytest.raises(Diverged, match=r"sgd_teacher/seed1: the loss is no longer finite at step 5 \(epoch 2\)"):
        train(study, plan, teacher)
    with pytest.raises(Diverged, match="ine-plain/seed1 cannot start from toy/cnn/sgd_teacher/seed1"):
        train(study, plan, student)
    runs = read_planned(study, plan.model_copy(update={"jobs": [teacher, student]}))
    for run, epochs in zip(runs.values(), ([1], []), strict=True):
        assert run.record.status == "diverged"
        assert run.record.divergence.model_dump() == {"run": teacher.name, "step": 5, "epoch": 2}
        assert [row["epoch"] for row in run.history()] == epochs
        assert (run.array("test_logits"), run.outcome.metrics) == (None, {})
        assert [path.name for path in (run.folder / "weights").iterdir()] == ["DIVERGED"]
    assert not list((study.state / "work").iterdir())


def test_final_logits_that_are_not_finite_are_a_divergence(copied, monkeypatch):
    study, plan = copied
    real = Sgd.finish

    def finish(self):
        next(self.model.parameters()).data.fill_(float("nan"))
        return real(self)

    monkeypatch.setattr(Sgd, "finish", finish)
    with pytest.raises(Diverged, match=r"step 15 \(epoch 5\)"):
        train(study, plan, job_of(plan, "sgd"))
    assert len(read_run(study.run("toy/cnn/sgd/seed1")).history()) == 4


@pytest.mark.parametrize("name", ["history.csv", "logits.safetensors", "run.json"])
def test_a_file_of_a_run_that_is_cut_anywhere_is_named_with_the_remedy(tmp_path, name):
    study, _ = finished_study(tmp_path, params(seeds=[1]), images=6)
    path = study.run("toy/cnn/sgd/seed1") / name
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"{name} is missing, cut short or damaged. Run `dvc repro`"):
            _ = read_run(path.parent).history(), read_run(path.parent).array("test_logits")
    path.unlink()
    with pytest.raises(UserError, match="Run `dvc repro`"):
        _ = read_run(path.parent).history(), read_run(path.parent).array("test_logits")


def test_a_cut_plan_is_named_with_the_remedy(copied):
    study, _ = copied
    path = study.plan / "plan.json"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"plan\.json is damaged.*Run `dvc repro`"):
        read_plan(study)
