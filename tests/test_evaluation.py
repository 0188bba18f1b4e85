"""Every arm of the field's preset, really trained, on corrupted, shifted and unfamiliar images."""

import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image
from safetensors.numpy import load_file
from scipy import stats
from scipy.special import softmax
from sklearn import metrics

from ensemblab.analysis.findings import analyse
from ensemblab.cli.studies import init
from ensemblab.config.plan import write_plan
from ensemblab.config.sections import CORRUPTIONS, SEVERITIES
from ensemblab.data.store import read_data
from ensemblab.errors import UserError
from ensemblab.evaluation.corruptions import corrupt
from ensemblab.evaluation.evaluate import due_evaluations, evaluate
from ensemblab.evaluation.inputs import inputs_of
from ensemblab.methods import built_in
from ensemblab.models.build import build_network
from ensemblab.plan.load import load_params, read_yaml
from ensemblab.plan.planner import make_plan
from ensemblab.report.build import build_report
from ensemblab.runs.folder import read_run
from ensemblab.runs.planned import read_planned
from ensemblab.runs.predictions import planned_test_sets
from ensemblab.schedule.placement import Resources
from ensemblab.sources.prepare import SAMPLE
from ensemblab.studies.scaffold import presets
from ensemblab.study import Study
from ensemblab.tracking.mirror import TEXT, metric_name
from ensemblab.tracking.store import open_store
from ensemblab.tracking.sync import sync
from jobs import prepared, train_all
from mirrored import with_store
from studies import edit_params, make_study, tiny_params, write_npz

PLAIN, SNAPSHOT = "toy/cnn/plain/seed1", "toy/cnn/snapshot/seed1"
ORDER = ["2", "3", "0", "1"]  # of the other clinic's classes


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    """Class 1 is held out. `clinic` has only test images, and `noise` is a bare folder of larger, grey ones."""
    folder = tmp_path_factory.mktemp("field")
    init(folder / "study", "field-cpu", write_npz(folder / "toy.npz", train=128, test=64, classes=4))
    other = np.load(write_npz(folder / "other.npz", test=40, classes=4, seed=1))
    labels = [ORDER.index(str(label)) for label in other["test_labels"]]
    np.savez(folder / "clinic.npz", test_images=other["test_images"], test_labels=labels, classes=ORDER)
    (folder / "noise").mkdir()
    for number, image in enumerate(np.random.default_rng(0).integers(0, 256, (30, 20, 20), np.uint8)):
        Image.fromarray(image).save(folder / "noise" / f"{number}.png")
    study = Study.at(folder / "study")
    edit_params(
        study,
        seeds=[1, 2],
        skip=[],
        tuning={"trials": 0},
        models__cnn={"arch": "small-cnn", "args": {"width": 4}, "epochs": 5, "lr": 0.05, "batch_size": 24, "pad": 1},
        compare__arms__swag={"samples": 2},
        own_datasets__toy__unfamiliar=[1],
        own_datasets__clinic={"path": str(folder / "clinic.npz")},
        own_datasets__noise={"path": str(folder / "noise"), "size": 20},
        evaluate={"shift": True, "corruptions": 2, "shifted": ["clinic"], "ood": ["noise"]},
    )
    plan = train_all(study)
    evaluate(study, plan, Resources(jobs=1))
    build_report(study, plan)
    return study, plan


@pytest.fixture
def study(field, tmp_path):
    return Study.at(shutil.copytree(field[0].root, tmp_path / "study"))


def rows(study):
    return pd.read_csv(study.reports / "runs.csv", index_col="run")


def table(study, name):
    return pd.read_csv(study.reports / "tables" / f"{name}.csv", encoding="utf-8-sig")


def asked(field, kind, dataset):
    (test_set,) = (
        test_set
        for test_set in planned_test_sets(*field)["toy"]
        if (test_set.kind, test_set.dataset) == (kind, dataset)
    )
    found = inputs_of(field[0], test_set, "toy", None, torch.device("cpu"))
    return torch.cat(list(found.chunks())), found.columns


@pytest.fixture(scope="module")
def members(field):
    """Images to the (members, n, classes) probabilities of a snapshot ensemble, from its files and a plain network."""
    run = read_run(field[0].run(SNAPSHOT))
    network, shape = (
        build_network(run.record.job.network, 3, 3, (12, 12), field[0].networks).eval(),
        run.record.preprocessing,
    )

    def logits(name, images):
        network.load_state_dict(safetensors.torch.load_file(run.folder / "weights" / f"{name}.safetensors"))
        inputs = (images / 255 - torch.tensor(shape.mean)) / torch.tensor(shape.std)
        return network(inputs.permute(0, 3, 1, 2)).detach().double().numpy()

    return lambda images: softmax([logits(name, images) for name in run.outcome.networks], axis=-1)


def test_the_presets_have_the_same_arms_and_every_method_that_suits_their_networks():
    large, small = (read_yaml(presets()[name])["compare"] for name in ("field-cifar", "field-cpu"))
    names = [{*each["arms"], *(student["name"] for student in each["students"])} for each in (large, small)]
    pretrained = {"l2", "l2_swa", "l2sp", "ine_l2sp", "probe"}
    hidden_layers = {"dense", "dropout", "ste_dropout", "ste_dropconnect"}
    assert names[0] == names[1] == set(built_in()) - pretrained - hidden_layers - {"sgd", "distillation"} | {"one_head"}


def test_every_arm_has_every_score_and_a_row_in_the_summary(field):
    found, summary = rows(field[0]), table(field[0], "summary")
    scores = ["shift_accuracy", "shift_nll", "shift_ece", "ood_auroc", "shifted_accuracy.clinic", "aurc"]
    assert found[[*scores, "flops_training", "flops_inference", "latency_ms"]].notna().all(axis=None)
    assert found.latency_ms.min() > 0
    assert len(summary) == found.arm.nunique() == 17
    assert list(summary["Unfamiliar / AUROC"]) == pytest.approx(list(found.groupby("arm", sort=False).ood_auroc.mean()))
    for name in ("severity", "risk_coverage", "frontier.toy.cnn"):
        assert (field[0].reports / "figures" / f"{name}.pdf").exists()


def test_a_differences_cost_to_predict_is_in_flops(field):
    assert "4× the cost to predict" in table(field[0], "differences").set_index("Method").Cost["BatchEnsemble"]


def test_a_pooled_result_costs_its_members_and_a_student_its_teacher_too(field):
    found = rows(field[0])
    costs = ["flops_training", "flops_inference"]
    assert list(found.loc["toy/cnn/deep_ensemble", costs]) == list(2 * found.loc[PLAIN, costs])
    assert list(found.loc["toy/cnn/fge/seed1", costs]) == list(found.loc[PLAIN, costs])  # 4 + 1 epochs, one member


def test_scores_under_shift_are_those_of_scikit_learn(field, members):
    row, (images, columns) = rows(field[0]).loc[SNAPSHOT], asked(field, "shift", "toy")
    probabilities, labels = members(images).mean(0), columns["labels"]
    assert row.shift_accuracy == pytest.approx(100 * metrics.accuracy_score(labels, probabilities.argmax(1)))
    assert row.shift_nll == pytest.approx(metrics.log_loss(labels, probabilities), abs=1e-5)
    right, top, gaps = probabilities.argmax(1) == labels, probabilities.max(1), []
    for severity in SEVERITIES:
        at = columns["severity"] == severity
        assert row[f"shift_accuracy_{severity}"] == pytest.approx(100 * right[at].mean())
        gaps.append(np.abs(np.histogram(top[at], 15, (0, 1), weights=(top - right)[at])[0]).sum() / at.sum())
    assert row.shift_ece == pytest.approx(np.mean(gaps), abs=1e-5)


def test_a_shifted_sets_classes_are_matched_by_name_and_the_held_out_ones_left_out(field, members):
    other = np.load(field[0].root.parent / "other.npz")
    kept = other["test_labels"] != 1
    probabilities = members(torch.from_numpy(other["test_images"][kept])).mean(0)
    expected = metrics.log_loss(other["test_labels"][kept], probabilities)
    assert rows(field[0]).loc[SNAPSHOT, "shifted_nll.clinic"] == pytest.approx(expected, abs=1e-5)


def test_no_split_has_a_held_out_class_and_its_test_images_are_the_unfamiliar_ones(field):
    source, data = np.load(field[0].root.parent / "toy.npz"), read_data(field[0].data("toy"))
    assert (data.info.classes, len(data.train) + len(data.val), len(data.test)) == (["0", "2", "3"], 96, 48)
    assert np.array_equal(asked(field, "ood", "toy")[0], source["test_images"][source["test_labels"] == 1])
    assert read_data(field[0].data("noise")).info.counts == {"train": 0, "val": 0, "test": 30}


def test_scores_on_unfamiliar_images_are_those_of_scikit_learn(field, members):
    row, known = rows(field[0]).loc[SNAPSHOT], asked(field, "clean", "toy")[0]
    for name in ("toy", "noise"):
        each = members(images := torch.cat([known, asked(field, "ood", name)[0]]))
        familiar, entropy = np.arange(len(images)) < len(known), stats.entropy(each.mean(0), axis=1)
        information = entropy - stats.entropy(each, axis=2).mean(0)
        for ending, score in {"": each.mean(0).max(1), "_entropy": -entropy, "_information": -information}.items():
            false, true, _ = metrics.roc_curve(familiar, score, drop_intermediate=False)
            assert row[f"ood_auroc{ending}.{name}"] == pytest.approx(metrics.roc_auc_score(familiar, score))
            assert row[f"ood_fpr95{ending}.{name}"] == pytest.approx(false[true >= 0.95][0])
    assert row.ood_auroc == pytest.approx((row["ood_auroc.toy"] + row["ood_auroc.noise"]) / 2)
    assert np.isnan(rows(field[0]).loc[PLAIN, "ood_auroc_information"])


def test_each_result_answers_the_test_set_as_it_did_after_training(field):
    for result in analyse(*field).results:
        answers = load_file(field[0].evaluation / result.run / "clean.safetensors")
        assert answers["confidence"] == pytest.approx(result.predictions.confidence, abs=1e-4), result.run


@pytest.mark.parametrize("score", ["shift_accuracy", "shift_nll", "ood_auroc", "shifted_accuracy.clinic"])
def test_the_main_scores_get_an_interval_around_scipys_over_seeds(field, score):
    by_seed = rows(field[0]).pivot(index="seed", columns="arm", values=score).dropna(subset="plain")
    arm = by_seed.dropna(axis=1).sub(by_seed.plain, axis=0).std().idxmax()  # seeds that tie get a wider interval
    [found] = (c.difference for c in analyse(*field).compare(score) if (c.arm.key, c.baseline.key) == (arm, "plain"))
    low, high = stats.ttest_rel(by_seed[arm], by_seed.plain).confidence_interval()
    span = {"shift_nll": np.inf, "ood_auroc": 1}.get(score, 100)
    assert found.mean == pytest.approx((low + high) / 2, abs=1e-6)
    assert -span <= found.interval[0] <= max(low, -span) < min(high, span) <= found.interval[1] <= span
    assert found.mean in table(field[0], f"differences_{score}").Difference.map(pytest.approx).tolist()


def test_under_folds_each_image_is_scored_by_its_own_fold_and_other_data_by_all(tmp_path):
    toy, other = write_npz(tmp_path / "toy.npz", train=60, test=21, classes=4), write_npz(tmp_path / "b.npz", seed=1)
    raw = tiny_params(toy, folds=2, seeds=[1, 2], skip=["ine", "swa", "fge"])
    raw["own_datasets"]["toy"]["unfamiliar"] = [3]
    raw["own_datasets"]["clinic"] = {"path": str(other)}
    raw["models"]["cnn"]["epochs"] = 2
    study = make_study(tmp_path / "study", raw | {"evaluate": {"shift": True, "corruptions": 1, "shifted": ["clinic"]}})
    evaluate(study, plan := train_all(study), Resources(jobs=1))
    findings = analyse(study, plan)

    def right(name):
        each = [load_file(study.evaluation / f"toy/cnn.fold{fold}/sgd/seed1/{name}.safetensors") for fold in (1, 2)]
        return [100.0 * (arrays["predicted"] == arrays["labels"]) for arrays in each]

    result = findings.arms[0].results[0]
    assert result.scores["shift_accuracy"] == pytest.approx(np.concatenate(right("shift")).mean())
    expected = np.average(right("shifted.clinic"), axis=0, weights=[len(each) for each in right("clean")])
    assert result.per_image("shifted_accuracy.clinic")["clinic"] == pytest.approx(expected)
    for score in ("shift_accuracy", "shift_nll", "shifted_accuracy.clinic", "ood_auroc"):
        [c] = findings.compare(score)
        assert c.difference.mean == pytest.approx(c.arm.spread(score).mean - c.baseline.spread(score).mean, abs=1e-6)
        assert c.difference.interval[0] < c.difference.mean < c.difference.interval[1]
    edit_params(study, ine__datasets=["toy", "clinic"])
    with pytest.raises(UserError, match="`clinic` is dealt into `folds`, so it has no test split"):
        load_params(study)


def test_every_score_reaches_mlflow(field, study):
    plan = field[1]
    write_plan(plan.model_copy(update={"jobs": [job for job in plan.jobs if job.name == SNAPSHOT]}), study)
    for job in (job for job in plan.jobs if job.name != SNAPSHOT):
        shutil.rmtree(study.run(job.name))
    for path in [*study.reports.glob("tables/*"), *study.reports.glob("figures/*")]:  # each is a call to the store
        path.unlink()
    sync(study, store := open_store(with_store(study)))
    row = rows(study).loc[SNAPSHOT].dropna()
    logged = store.runs().get(row.uid).data.metrics
    expected = {metric_name(name): value for name, value in row.items() if name not in TEXT}
    assert {"shift_accuracy", "ood_auroc.noise", "latency_ms", "test_aurc"} < set(expected)
    assert {name: logged[name] for name in expected} == pytest.approx(expected)


def test_a_change_scores_only_what_is_new_and_the_report_refuses_stale_answers(field, study):
    edit_params(study, compare__arms={}, compare__students=[])
    assert due_evaluations(study, make_plan(load_params(study), study)) == []
    clean = (study.evaluation / PLAIN / "clean.safetensors").read_bytes()
    edit_params(study, evaluate__corruptions=1)
    read_planned(study, plan := make_plan(load_params(study), study))  # refuses if any run is stale
    with pytest.raises(UserError, match=r"shift\.safetensors is missing, damaged or out of date"):
        analyse(study, plan)
    (study.evaluation / PLAIN / "ood.noise.safetensors").write_bytes(b"cut short")
    assert [each.run for each in due_evaluations(study, plan)] == [
        PLAIN,
        "toy/cnn/plain/seed2",
        "toy/cnn/deep_ensemble",
    ]
    evaluate(study, plan, Resources(jobs=2))
    assert (study.evaluation / PLAIN / "clean.safetensors").read_bytes() == clean
    assert analyse(study, plan).results[0].scores["ood_auroc"] == pytest.approx(rows(study).ood_auroc[PLAIN])


def test_weights_that_are_not_those_scored_are_refused(field, study):
    shutil.rmtree(study.evaluation / PLAIN)
    shutil.copytree(study.run("toy/cnn/plain/seed2") / "weights", study.run(PLAIN) / "weights", dirs_exist_ok=True)
    with pytest.raises(UserError, match=f"{PLAIN} no longer gives the logits"):
        evaluate(study, field[1], Resources(jobs=1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluate__ood": ["noize"]}, "Did you mean `noise`"),
        ({"evaluate__ood": ["clinic"]}, "`clinic` is under `shifted` too"),
        ({"evaluate__shifted": ["toy"]}, "`toy` is what every run trains on"),
        ({"evaluate": {"shifted": ["clinic", "noise"]}}, "noise has classes that toy lacks: `noise`"),
        ({"own_datasets__toy__unfamiliar": ["cat"]}, "`unfamiliar` has cat"),
        ({"own_datasets__toy__unfamiliar": [0, 1, 2]}, "at least 2 classes to train on"),
    ],
)
def test_a_mistake_is_named(study, changes, message):
    edit_params(study, **changes)
    with pytest.raises(UserError, match=message):
        planned_test_sets(study, prepared(study))


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_corruption_is_seeded_and_grows_with_its_severity(name):
    images = torch.from_numpy(np.load(SAMPLE)["test_images"][:64]).reshape(64, 28, 28, 1)
    first, again = ([corrupt(images, name, s, torch.Generator().manual_seed(0)) for s in SEVERITIES] for _ in "12")
    assert all(map(torch.equal, first, again))
    assert (np.diff([0, *((each.float() - images).square().mean() for each in first)]) > 0).all()


def test_at_each_severity_every_image_and_every_corruption_counts_alike(field):
    columns = pd.DataFrame(asked(field, "shift", "toy")[1])
    assert set(columns.value_counts(["severity", "image"])) == {2}
    assert set(columns.value_counts(["severity", "corruption"])) == {48 * 2 // 8}
