"""Cross-validation: every image is tested once, by networks that never saw it or its group."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ensemblab.analysis.findings import analyse
from ensemblab.analysis.verdicts import Paired, Sample, compare
from ensemblab.config.specs import DataSpec
from ensemblab.data import subsets
from ensemblab.data.store import read_about, read_data
from ensemblab.errors import UserError
from ensemblab.export.write import export_run
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.report import build
from ensemblab.report.answer import advise
from ensemblab.runs.folder import read_run
from ensemblab.sources.prepare import prepare
from ensemblab.study import Study
from jobs import train_all
from studies import make_study, tiny_params, write_npz
from synthetic import diverge


def patients(folder, labels, groups, count, greys=None, **spec):
    """Prepare images whose grey is their number."""
    for number in range(len(labels)):
        Image.new("L", (8, 8), number if greys is None else greys[number]).save(folder / f"{number}.png")
    paths = [f"{number}.png" for number in range(len(labels))]
    pd.DataFrame({"path": paths, "label": labels, "group": groups}).to_csv(folder / "all.csv", index=False)
    study = Study.at(folder / "study")
    prepare(DataSpec(name="scans", path=str(folder / "all.csv"), size=8, folds=count, **spec), study)
    return study.data("scans")


def numbers(split):
    return split.images[:, 0, 0, 0].astype(int).tolist()


def test_each_image_is_tested_once_and_no_group_is_on_both_sides(tmp_path):
    groups = np.arange(150) // 3
    labels = (groups % 5 == 0).astype(int)
    folder = patients(tmp_path, labels, groups, 4, validation=0.2)
    each = [subsets.read_fold(folder, fold) for fold in (1, 2, 3, 4)]
    tested, val = [number for data in each for number in numbers(data.test)], numbers(read_data(folder).val)
    assert sorted(tested + val) == list(range(150))
    for data in each:
        train, test = numbers(data.train), numbers(data.test)
        assert (sorted(train + test), numbers(data.val)) == (sorted(tested), val)
        assert not set(groups[test]) & set(groups[train + val])
        assert (data.train.labels.tolist(), data.test.labels.tolist()) == (
            labels[train].tolist(),
            labels[test].tolist(),
        )
        assert data.info.mean[0] == pytest.approx(np.mean(train) / 255, abs=1e-6)
    assert np.ptp([np.bincount(data.test.labels) for data in each], axis=0).max() <= 3  # one group
    about = read_about(folder)
    assert about.test_names == [f"{number}.png" for number in tested]
    assert subsets.tested_images(folder)[:, 0, 0, 0].tolist() == tested
    assert (
        len(set(zip(about.test_groups, groups[tested], strict=True))) == len(set(about.test_groups)) == len(tested) // 3
    )


def test_identical_images_share_a_fold_and_split_seed_deals_anew(tmp_path):
    greys, dealt = (np.arange(40) // 2).tolist(), []
    for seed in (0, 0, 1):
        folder = patients(tmp_path, np.arange(40) // 20, [""] * 40, 5, greys, validation=0, split_seed=seed)
        each = [subsets.read_fold(folder, fold) for fold in range(1, 6)]
        assert not any(set(numbers(data.train)) & set(numbers(data.test)) for data in each)
        dealt.append([set(numbers(data.test)) for data in each])
    assert dealt[0] == dealt[1] != dealt[2]
    assert (read_about(folder).leaks, len(set(read_about(folder).test_groups))) == ([], 20)


@pytest.mark.parametrize(
    ("labels", "groups", "message"),
    [
        ([0, 1] * 6, [0, 0, 1, 1, 2, 2] * 2, "folds is 4, but beside validation there are only 3 groups"),
        ([0, 1] * 3, range(6), "only 3 images of the commonest class"),
        (["a", "b"] * 6 + ["rare"] * 2, [*range(13), 12], "could not train on them: `rare`"),
    ],
)
def test_data_that_cannot_fill_the_folds_is_refused(tmp_path, labels, groups, message):
    with pytest.raises(UserError, match=message):
        patients(tmp_path, labels, list(groups), 4, validation=0)


def test_teachers_overrides_and_messages_follow_a_model_into_each_fold(tmp_path):
    raw = tiny_params(write_npz(tmp_path / "toy.npz"), folds=3, overrides=[{"model": "cnn", "momentum": 0.5}])
    raw["compare"] = {"datasets": ["toy"], "models": ["cnn"], "arms": {"plain": {}}}
    study = make_study(tmp_path / "study", raw)
    plan = make_plan(load_params(study), study)
    assert {(job.model, job.recipe.momentum) for job in plan.jobs} == {(f"cnn.fold{n}", 0.5) for n in (1, 2, 3)}
    assert all(job.teacher.run.startswith(f"toy/{job.model}/") for job in plan.jobs if job.teacher)
    assert plan.rate_keys["toy/cnn.fold2/sgd"] == plan.rate_keys["toy/cnn.fold3/plain"] == "models.cnn.lr"


def test_a_trained_study_reports_one_result_a_seed_over_all_folds(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "save", lambda *_: [])
    raw = tiny_params(write_npz(tmp_path / "toy.npz", train=40, test=21), folds=2, seeds=[1, 2], skip=["swa", "fge"])
    raw["models"]["cnn"]["epochs"] = 2
    study = make_study(tmp_path / "study", raw)
    plan = train_all(study)
    build.build_report(study, plan)
    findings = analyse(study, plan)
    assert [arm.name for arm in findings.arms] == ["toy/cnn/sgd", "toy/cnn/ine", "toy/cnn/deep_ensemble"]

    def right(arm, seed):
        runs = [read_run(study.run(f"toy/cnn.fold{fold}/{arm}/seed{seed}")) for fold in (1, 2)]
        return np.concatenate([run.array("test_logits").argmax(axis=1) == run.array("test_labels") for run in runs])

    assert len(right("sgd", 1)) == 51
    assert [r.accuracy for r in findings.arms[0].results] == pytest.approx(
        [100 * right("sgd", s).mean() for s in (1, 2)]
    )
    comparison = findings.comparisons[0]
    by_image = np.array([100.0 * right("ine-plain", seed) - 100.0 * right("sgd", seed) for seed in (1, 2)])
    [expected] = compare([Paired("", [(Sample.of("accuracy", np.zeros(51, int), folds=2), by_image)])], margin=1)
    assert comparison.difference.interval == expected.interval
    rows = pd.read_csv(study.reports / "runs.csv").set_index("run")
    assert rows.sources["toy/cnn.fold2/deep_ensemble"] == "toy/cnn.fold2/sgd/seed1 toy/cnn.fold2/sgd/seed2"
    assert "Cross-validated in 2 folds" in (study.reports / "tables/differences.md").read_text(encoding="utf-8")
    [advice] = advise(findings)
    export_run(study, advice.command.split()[2], tmp_path / "model")
    diverge(study, plan, "toy/cnn.fold2/sgd/seed1")
    findings = analyse(study, plan)
    assert ([arm.name for arm in findings.every_arm if arm.diverged], findings.comparisons) == (
        ["toy/cnn/sgd", "toy/cnn/deep_ensemble"],
        [],
    )
