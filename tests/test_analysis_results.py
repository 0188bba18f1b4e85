"""From run folders to results, comparisons, the run to export and published figures."""

import shutil

import numpy as np
import pytest
from scipy import special

from ensemblab.analysis.findings import analyse
from ensemblab.errors import UserError
from ensemblab.plan.load import read_yaml
from ensemblab.plan.params import Params
from ensemblab.plan.planner import make_plan
from ensemblab.report.tables.published import published, published_tables
from ensemblab.runs.folder import read_run
from ensemblab.studies.scaffold import presets
from synthetic import PARAMETERS, finished_study, params, results_frame, rewrite

GRID = {"datasets": ["toy"], "models": ["cnn"]}
WITH_VARIANT = params(ine={**GRID, "variants": {"m1": {"heads": 1, "label": "M = 1"}}})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return finished_study(tmp_path_factory.mktemp("study"), WITH_VARIANT)


@pytest.fixture(scope="module")
def rows(finished):
    return results_frame(*finished).set_index("run")


def test_each_compared_arm_has_a_row_for_each_seed_and_teachers_have_none(rows):
    arms = rows.groupby(["method", "variant"], sort=False).size()
    assert list(arms.items()) == [
        (("sgd", ""), 3),
        (("ine", ""), 3),
        (("ine", "m1"), 3),
        (("swa", ""), 3),
        (("ine_plus", ""), 3),
        (("ine_plus", "m1"), 3),
        (("fge", ""), 3),
        (("ine_plus_plus", ""), 3),
        (("ine_plus_plus", "m1"), 3),
        (("deep_ensemble", ""), 1),
    ]
    assert rows.uid.is_unique
    assert rows.uid.str.fullmatch("[0-9a-f]{32}").all()


@pytest.mark.parametrize(
    ("row", "members", "sources"),
    [
        (
            "ine_plus_plus-m1/seed2",
            [("ine_plus-m1/seed2", "logits"), ("ine_plus-m1/seed2", "teacher")],
            ["ine_plus-m1/seed2", "swa/seed2"],
        ),
        ("deep_ensemble", [(f"sgd/seed{s}", "logits") for s in (1, 2, 3)], ["sgd/seed1", "sgd/seed2", "sgd/seed3"]),
    ],
)
@pytest.mark.parametrize(("split", "prefix"), [("test", ""), ("val", "val_")])
def test_derived_rows_average_probabilities(finished, rows, row, members, sources, split, prefix):
    runs = [(read_run(finished[0].run(f"toy/cnn/{name}")), kind) for name, kind in members]
    mean = np.mean([special.softmax(run.array(f"{split}_{kind}"), axis=1) for run, kind in runs], axis=0)
    labels, found = runs[0][0].array(f"{split}_labels"), rows.loc[f"toy/cnn/{row}"]
    assert found[f"{prefix}accuracy"] == pytest.approx(100 * (mean.argmax(axis=1) == labels).mean())
    assert found[f"{prefix}nll"] == pytest.approx(-np.log(mean[np.arange(len(labels)), labels]).mean(), rel=1e-5)
    assert found.sources.split() == [f"toy/cnn/{name}" for name in sources]
    assert found.parameters_inference == len(members) * PARAMETERS


def test_a_teacher_is_charged_up_to_the_switch_and_no_further(rows):
    # Ten epochs of one second; after the switch at epoch 8, INE's take two. SWA itself runs on to epoch 10.
    costs = rows.groupby("method")[["epochs", "seconds"]].max().apply(tuple, axis=1).to_dict()
    assert costs == {
        **dict.fromkeys(["sgd", "swa", "fge"], (10, 10)),
        **dict.fromkeys(["ine", "ine_plus", "ine_plus_plus"], (10, 12)),
        "deep_ensemble": (30, 30),
    }


def test_skipped_baselines_and_a_single_seed_leave_out_what_needs_them(tmp_path):
    findings = analyse(*finished_study(tmp_path, params(seeds=[4], skip=["swa"])))
    assert [arm.key for arm in findings.arms] == ["sgd", "ine", "fge"]
    assert [(c.arm.key, c.difference.verdict) for c in findings.comparisons] == [
        ("ine", "undecided"),
        ("fge", "undecided"),
    ]


def test_a_missing_run_is_refused_by_name(tmp_path):
    study, plan = finished_study(tmp_path, params())
    shutil.rmtree(study.run("toy/cnn/swa/seed2"))
    with pytest.raises(UserError, match="toy/cnn/swa/seed2: not trained"):
        results_frame(study, plan)


def test_a_run_from_other_settings_is_refused_by_name(finished):
    study, _ = finished
    with pytest.raises(UserError, match="toy/cnn/ine-plain/seed1: trained with other settings"):
        results_frame(study, make_plan(Params.model_validate(params(ine={**GRID, "heads": 4})), study))


def test_logits_that_are_not_finite_are_refused_by_name(tmp_path):
    study, plan = finished_study(tmp_path, params(seeds=[1]))
    rewrite(study, "toy/cnn/sgd/seed1", {"test_logits": np.full((200, 3), np.nan, np.float32)})
    with pytest.raises(UserError, match="toy/cnn/sgd/seed1: test_logits is not finite"):
        results_frame(study, plan)


def test_the_run_to_export_is_the_best_single_network_on_validation_data_however_it_does_on_test_data(tmp_path):
    study, plan = finished_study(tmp_path, params(fge={"cycle": 2}, ine={**GRID, "alpha": 0.6}), skill={"sgd": 0.5})
    perfect = np.eye(3, dtype=np.float32)[np.arange(100) % 3]
    for seed, mistakes in ((1, 2), (2, 1), (3, 3)):
        flawed = np.concatenate([-perfect[:mistakes], perfect[mistakes:]])
        rewrite(study, f"toy/cnn/swa/seed{seed}", {"val_logits": flawed, "test_logits": np.zeros((200, 3), "f4")})
        rewrite(study, f"toy/cnn/fge/seed{seed}", {"val_logits": perfect})  # better still, but two networks
    [choice] = analyse(study, plan).choices
    assert (choice.chosen, choice.result.run) == (True, "toy/cnn/swa/seed2")


def test_a_row_that_starts_its_heads_from_the_teacher_says_so(tmp_path):
    variants = {"warm": {"head_init": "teacher", "label": "warm"}}
    findings = analyse(*finished_study(tmp_path, params(seeds=[1], ine={**GRID, "variants": variants})))
    assert [arm.label for arm in findings.arms if "teacher" in arm.label] == [
        f"{method}, warm [head_init: teacher]" for method in ("INE", "INE+", "INE++")
    ]


def figures(folder, source, model, **changes):
    raw = params(**{"seeds": [1], "datasets": {"toy": {"source": source}}, "models": {"cnn": model}, **changes})
    return {arm.key: found for arm, found in published(analyse(*finished_study(folder, raw, images=12)).arms).items()}


def test_published_figures_come_with_their_own_budgets(tmp_path):
    variants = {"off": {"objective": "none"}, "m32": {"heads": 32}, "m4": {"heads": 4}}
    found = figures(tmp_path, "cifar100", {"arch": "vgg16"}, ine={**GRID, "variants": variants})
    assert {key: (figure["accuracy"], figure.get("epochs")) for key, figure in found.items()} == {
        "sgd": (72.55, 200),
        "ine": (73.46, 300),
        "ine-off": (72.16, 300),
        "swa": (74.27, None),
        "ine_plus": (74.39, 300),
        "ine_plus-m32": (73.18, 300),
        "fge": (74.26, None),
        "ine_plus_plus": (74.65, 300),
    }


def test_published_transfer_time_and_ste_figures_find_their_settings(tmp_path):
    backbone = {"arch": "timm/inception_v3.tv_in1k", "resize": 320, "crop": 299}
    assert figures(tmp_path / "a", "cars", backbone, ine={}, transfer=GRID)["ine_l2sp"]["accuracy"] == 91.29
    assert figures(tmp_path / "b", "cifar100", {"arch": "wrn28x10"})["ine"]["seconds"] == 23_701
    assert figures(tmp_path / "c", "cifar10", {"arch": "lenet5"}, ste=GRID)["ste_dropout"]["gain"] == 3.9


@pytest.mark.parametrize(
    ("source", "model", "changes"),
    [
        ("svhn", {"arch": "vgg16"}, {}),
        ("cifar10", {"arch": "wrn28x10", "args": {"width": 2}}, {}),
        ("cifar10", {"arch": "vgg16", "resize": 64}, {}),
        ("cifar10", {"arch": "vgg16"}, {"trial": True}),
        ("cifar10", {"arch": "vgg16"}, {"datasets": {"toy": {"source": "cifar10", "train_images": 2000}}}),
        ("cifar10", {"arch": "vgg16"}, {"datasets": {"toy": {"source": "cifar10", "label_noise": 0.2}}}),
        ("dtd", {"arch": "timm/resnet101", "weights": "random"}, {"ine": {}, "transfer": GRID}),
        ("dtd", {"arch": "timm/resnet101", "resize": 64}, {"ine": {}, "transfer": GRID}),
        ("dtd", {"arch": "timm/resnet101d"}, {"ine": {}, "transfer": GRID}),
    ],
)
def test_nothing_published_stands_beside_other_data_other_networks_or_a_trial(tmp_path, source, model, changes):
    assert figures(tmp_path, source, model, **changes) == {}


def test_a_teachers_flops_are_charged_up_to_the_epoch_that_was_taken(tmp_path):
    study, plan = finished_study(tmp_path, params(seeds=[1], skip=["fge"]))
    assert results_frame(study, plan).flops_training.isna().all()  # as in runs of format 1
    for job in plan.jobs:
        rewrite(study, job.name, outcome={"flops_training": 7 if job.teacher else 100, "flops_inference": 3})
    found, taken = results_frame(study, plan).set_index("method"), plan.jobs[-1].teacher.epochs
    assert taken < 10
    assert dict(found.flops_training) == pytest.approx(
        {"sgd": 100, "swa": 100, "ine": 107, "ine_plus": 10 * taken + 7, "ine_plus_plus": 10 * taken + 7}
    )
    assert found.flops_inference["ine_plus_plus"] == 6


@pytest.mark.parametrize(("trial", "shown"), [(False, 5), (True, 0)])
def test_published_figures_stand_beside_the_full_size_preset_with_their_budgets(tmp_path, trial, shown):
    raw = read_yaml(presets()["field-cifar"]) | {"seeds": [1, 2], "trial": trial, "evaluate": {}, "tuning": {}}
    raw["compare"] |= {"arms": {name: {} for name in ("ema", "mc_dropout", "batch_ensemble", "mimo")}, "students": []}
    *_, table = published_tables(analyse(*finished_study(tmp_path, raw)))
    expected = [
        ("Plain training", "79.8", "0.875", "1×"),
        ("MC dropout", "80.7", "0.785", "1×"),
        ("BatchEnsemble", "81.9", "0.690", "5×"),
        ("MIMO", "82.0", "0.690", "not given"),
        ("Deep ensemble", "82.7", "0.666", "4×"),
    ]
    assert [tuple(row.entries[column].text for column in (0, -4, -3, -2)) for row in table.rows] == expected[:shown]
