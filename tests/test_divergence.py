"""A loss that stops being finite is a result, and a file that is cut short is never taken for one."""

import json

import pandas as pd
import pytest

from ensemblab.analysis.findings import analyse
from ensemblab.config.plan import read_plan, write_plan
from ensemblab.errors import Diverged, UserError
from ensemblab.export.write import export_run
from ensemblab.methods.sgd import Sgd
from ensemblab.report import build
from ensemblab.report.answer import headline
from ensemblab.report.notes import caveats
from ensemblab.runs.folder import read_run
from ensemblab.runs.planned import read_planned, warn_of_divergence
from jobs import job_of, train
from synthetic import diverge, finished_study, params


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


@pytest.fixture
def report(monkeypatch):
    """The real report, but for the time that saving figures takes."""
    monkeypatch.setattr(build, "save", lambda *_: [])

    def built(study, plan):
        build.build_report(study, plan)
        table = pd.read_csv(study.reports / "tables/accuracy.csv", encoding="utf-8-sig").set_index("Method")
        summary = json.loads((study.reports / "summary.json").read_bytes())["toy"]["cnn"]
        return table, summary, pd.read_csv(study.reports / "runs.csv").set_index("run")

    return built


def test_one_diverged_seed_costs_its_arm_the_mean_and_the_verdict_and_no_other_arm(tmp_path, report, capsys):
    ine = {"datasets": ["toy"], "models": ["cnn"], "lr": 0.01, "variants": {"hot": {"lr": 9}}}
    study, plan = finished_study(tmp_path, params(ine=ine), images=30, skill={"ine_plus": 3})
    before = {arm.key: arm.spread("accuracy").mean for arm in analyse(study, plan).arms}
    diverge(study, plan, "toy/cnn/ine_plus-hot/seed2")
    table, summary, rows = report(study, plan)
    lost = {"ine_plus-hot", "ine_plus_plus-hot"}
    assert {key: summary[key] for key in lost} == {key: {"diverged": 1} for key in lost}
    assert {key: summary[key]["accuracy"] for key in before.keys() - lost} == {
        key: mean for key, mean in before.items() if key not in lost
    }
    assert table.filter(like="status").dropna().index.tolist() == ["INE+, hot", "INE++, hot"]
    own = rows[rows.arm == "ine_plus-hot"].sort_values("seed")
    assert (own.status.tolist(), own.accuracy.isna().tolist()) == (
        ["finished", "diverged", "finished"],
        [False, True, False],
    )
    findings = analyse(study, plan)
    assert not lost & {arm.key for c in findings.comparisons for arm in (c.arm, c.baseline)}
    assert findings.choices[0].arm.key == "ine_plus"
    said = "toy/cnn/ine_plus-hot diverged in 1 of 3 seeds, first at step 7 (epoch 10). Lower ine.variants.hot.lr."
    assert said in (study.reports / "index.html").read_text(encoding="utf-8")
    warn_of_divergence(study, plan)
    assert capsys.readouterr().err == f"warning: {said}\n"


def test_without_plain_training_the_rest_is_compared_and_a_student_blames_its_teachers_rate(tmp_path, report):
    study, plan = finished_study(tmp_path, params(ine={"datasets": ["toy"], "models": ["cnn"], "lr": 0.01}), images=30)
    diverge(study, plan, "toy/cnn/sgd/seed3", "toy/cnn/sgd_teacher/seed1")
    _, summary, rows = report(study, plan)
    assert {key for key, values in summary.items() if "diverged" in values} == {"sgd", "ine", "fge", "deep_ensemble"}
    assert "toy/cnn/deep_ensemble" not in rows.index
    findings = analyse(study, plan)
    assert [(c.arm.key, c.baseline.key) for c in findings.comparisons] == [("ine_plus", "swa")]
    assert headline(findings) == "No method is shown to beat SWA."
    assert "%" not in (study.reports / "tables/time.md").read_text(encoding="utf-8")
    assert "so ine-plain, fge could not start. Lower models.cnn.lr." in " ".join(caveats(findings, findings.arms))
    write_plan(plan, study)
    for name in ("toy/cnn/ine-plain/seed1", "toy/cnn/deep_ensemble"):
        with pytest.raises(UserError, match=r"diverged, so it has no network\. Lower models\.cnn\.lr"):
            export_run(study, name, tmp_path / "model")


def test_a_study_in_which_everything_diverged_has_a_report(tmp_path, report):
    study, plan = finished_study(tmp_path, params(seeds=[1]), images=6, about={"test_groups": [0, 0, 1, 1, 2, 2]})
    diverge(study, plan, *(job.name for job in plan.jobs))
    table, _, rows = report(study, plan)
    assert table.filter(like="status").squeeze().tolist() == ["diverged"] * 6
    assert (set(rows.status), rows.accuracy.count()) == ({"diverged"}, 0)
    page = (study.reports / "index.html").read_text(encoding="utf-8")
    assert "Nothing can be compared, because training diverged." in page
    assert "ensemblab export" not in page


@pytest.mark.parametrize("name", ["history.csv", "logits.safetensors", "run.json"])
def test_a_file_of_a_run_that_is_cut_anywhere_is_named_with_the_remedy(tmp_path, name):
    study, _ = finished_study(tmp_path, params(seeds=[1]), images=6)
    path = study.run("toy/cnn/sgd/seed1") / name
    whole = path.read_bytes()
    for length in {*range(0, len(whole), 97), *range(len(whole) - 130, len(whole))}:  # more than a row of history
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
