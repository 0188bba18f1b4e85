"""What the report claims and advises, and what it warns of."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from ensemblab.analysis.findings import analyse
from ensemblab.report.answer import advise, headline
from ensemblab.report.notes import caveats, verdict_notes
from ensemblab.report.tables.differences import comparisons_frame, difference_table, entries_of, how_to_read
from ensemblab.report.tables.formats import as_markdown
from ensemblab.report.tables.scores import summary_table
from ensemblab.report.wording import cost
from ensemblab.runs.folder import read_run, write_run
from synthetic import finished_study, params, rewrite

GRID = {"datasets": ["toy"], "models": ["cnn"]}
TWO_ARMS = params(skip=["ine", "ine_plus", "fge", "deep_ensemble"])  # SGD and SWA
LABELS = np.arange(240) % 3


def answering(study, run, predicted, labels=LABELS, splits=("test",)):
    arrays = {"logits": np.eye(3, dtype=np.float32)[predicted], "labels": labels}
    rewrite(study, run, {f"{split}_{name}": array for split in splits for name, array in arrays.items()})


def wrong_on(images):
    return (LABELS + np.isin(np.arange(240), images)) % 3


def contest(folder, sgd, swa=(), raw=TWO_ARMS, margin=1, splits=("test",), **options):
    """`sgd` and `swa` have, for each seed, the images that it gets wrong."""
    study, plan = finished_study(folder, raw, images=240, **options)
    for arm, seeds in (("sgd", sgd), ("swa", swa)):
        for seed, wrong in enumerate(seeds, 1):
            answering(study, f"toy/cnn/{arm}/seed{seed}", wrong_on(wrong), splits=splits)
    return analyse(study, plan.model_copy(update={"margin": margin}))


def test_every_arm_meets_plain_training_and_its_papers_baselines_and_a_variant_its_method(tmp_path):
    ine = GRID | {"variants": {"m1": {"heads": 1}}}
    raw = params(seeds=[1, 2], ine=ine, ste={"datasets": ["toy"], "models": ["lenet"]}, transfer=GRID)
    frame = comparisons_frame(analyse(*finished_study(tmp_path, raw, images=30)))
    assert list(frame.columns[:8]) == ["dataset", "model", "arm", "baseline", "difference", "low", "high", "verdict"]
    assert frame.groupby("arm").baseline.apply(list).to_dict() == {
        **{arm: ["sgd"] for arm in ("ine", "swa", "fge", "deep_ensemble")},
        **{f"{arm}-m1": ["sgd", arm] for arm in ("ine", "ine_plus", "ine_plus_plus")},
        "ine_plus": ["sgd", "swa"],
        "ine_plus_plus": ["sgd", "fge"],
        **{arm: ["dropout"] for arm in ("dense", "ste_dropout", "ste_dropconnect")},
        **{arm: ["l2"] for arm in ("l2_swa", "l2sp")},
        "ine_l2sp": ["l2", "l2sp"],
    }
    assert -100 <= frame.low.min() < frame.high.max() <= 100


def test_a_clear_gain_is_claimed_in_accuracy_and_in_nll(tmp_path):
    findings = contest(tmp_path, [range(60)] * 3, [range(10), range(11), range(12)], skill={"swa": 2})
    assert headline(findings) == "SWA beats SGD."
    assert next(advise(findings)).remarks[-1] == "Against SGD, it scores +20.42 points. The verdict is better."
    [row] = comparisons_frame(findings).itertuples()
    assert (row.difference, row.nll_difference) == pytest.approx((100 * 49 / 240, -49 / 240))  # a mistake costs a nat
    assert (row.verdict, row.nll_verdict, row.seeds) == ("better", "better", 3)


def test_an_ensemble_of_seeds_gets_a_verdict_with_its_cost_and_is_not_left_out_of_the_advice(tmp_path):
    raw = params(skip=["ine", "ine_plus", "fge"])
    apart = [range(start, start + 48) for start in (0, 48, 96)]  # so that the majority is always right
    findings = contest(tmp_path, apart, [range(120)] * 3, raw, splits=("val", "test"))
    assert headline(findings) == "Only Deep ensemble (3× the epochs) beats SGD; SWA loses to SGD."
    row = comparisons_frame(findings).set_index("arm").loc["deep_ensemble"]
    assert (row.difference, row.verdict, row.epochs_ratio) == (pytest.approx(20), "better", 3)
    assert entries_of(findings.comparisons[1])[-1].text == "3× the epochs, 3× the cost to predict"
    [advice] = advise(findings)
    assert advice.command == "ensemblab export best model"
    assert "has 3 networks: 3 × SGD on Small CNN. Its test accuracy is 100.00%" in advice.text
    assert advice.remarks[0].endswith("trained with SGD: 80.00%. To get it, export toy/cnn/sgd/seed1.")


@pytest.mark.parametrize("epochs", [4, 8])
def test_an_arm_with_more_epochs_is_noted_and_is_not_bold(tmp_path, epochs):
    arms = {"plain": {"epochs": 4}, "ema": {"epochs": epochs}, "swa": {"epochs": 4, "start": 3}}
    study, plan = finished_study(tmp_path, params(seeds=[1], ine={}, compare=GRID | {"arms": arms}), images=240)
    for arm, wrong in (("plain", 60), ("swa", 30), ("ema", 0)):
        answering(study, f"toy/cnn/{arm}/seed1", wrong_on(range(wrong)))
    findings = analyse(study, plan)
    assert ("EMA had 8 epochs, and Plain training 4" in " ".join(caveats(findings, findings.arms))) == (epochs == 8)
    bold = [row.entries[0].text for row in summary_table(findings).rows if row.entries[2].bold]
    assert bold == ["SWA" if epochs == 8 else "EMA"]


def test_costs_come_from_counts_and_never_from_the_clock(tmp_path):
    arms = {"plain": {"epochs": 50}, "ema": {"epochs": 50}, "probe": {}}
    study, plan = finished_study(tmp_path, params(seeds=[1], ine={}, compare=GRID | {"arms": arms}), images=30)
    for job in plan.jobs:
        rewrite(study, job.name, outcome={"flops_inference": 300 if job.arm == "ema" else 10, "seconds": len(job.arm)})
    costs = [cost(arm, arm.plain) for arm in analyse(study, plan).arms]
    assert costs == ["", "30× the cost to predict", "0.02× the epochs"]


def test_a_gain_that_rests_on_these_very_images_is_undecided(tmp_path):
    # Every seed wins 30 images and loses 24: sure on this test set, and a coin's toss on another.
    assert headline(contest(tmp_path, [range(30)] * 3, [range(100, 124)] * 3)) == "No method is shown to beat SGD."


def test_a_gain_within_one_of_a_few_groups_is_undecided(tmp_path):
    wrong = [range(40)] * 3, [range(1), range(2), range(3)]
    assert contest(tmp_path / "alone", *wrong).comparisons[0].difference.verdict == "better"
    findings = contest(tmp_path / "grouped", *wrong, about={"test_groups": (np.arange(240) // 40).tolist()})
    assert findings.comparisons[0].difference.verdict == "undecided"
    assert "whole groups (SVHN has 6)" in how_to_read(findings, findings.comparisons)
    one = contest(tmp_path / "one", *wrong, about={"test_groups": [0] * 240})
    assert headline(one).startswith("All test images are of one group")


def test_a_null_result_says_what_it_rules_out_or_is_equivalent_within_the_margin(tmp_path):
    wrong = [range(30)] * 3, [range(28), range(30), range(32)]
    # By hand: the root of (4.30 * 0.481)² for the seeds and (1.97 * 0.589)² for the images is 2.37.
    texts = [entry.text for entry in entries_of(contest(tmp_path / "narrow", *wrong).comparisons[0])]
    assert texts[3:5] == ["−2.37 to +2.37", "undecided: at most 2.4 better or 2.4 worse"]
    assert headline(contest(tmp_path / "wide", *wrong, margin=3)).startswith("Every method is equivalent to SGD")


def test_an_interval_that_excludes_zero_without_a_verdict_is_said_to_lean(tmp_path):
    findings = contest(tmp_path, [range(30)] * 3, [range(39), range(44), range(49)], params(skip=["deep_ensemble"]))
    [swa] = (c for c in findings.comparisons if c.arm.key == "swa")
    assert swa.difference.interval[1] < 0
    assert entries_of(swa)[4].text == "undecided: leans worse"


def test_a_tie_on_validation_images_is_named(tmp_path):
    for name, wrong, tied in (("equal", 30, True), ("unequal", 31, False)):
        [advice] = advise(contest(tmp_path / name, [range(30)] * 3, [range(wrong)] * 3, splits=("val", "test")))
        assert "on 240 validation images." in advice.text
        assert ("Others tie with it" in advice.text) == tied


def test_a_class_without_test_images_is_named_beside_the_verdicts(tmp_path):
    findings = analyse(*finished_study(tmp_path, TWO_ARMS, classes=["cat", "dog", "eel", "fox"], images=2))
    said = 'SVHN has no test images of "eel" and "fox"'
    assert said in next(verdict_notes(findings))
    assert said in as_markdown(difference_table(findings, "nll", "NLL", findings.nll_comparisons))
    assert comparisons_frame(findings).untested_classes.tolist() == ["eel; fox"]


def uneven(folder, **changes):
    """216 cats, 12 dogs and 12 eels. SGD always says cat; SWA gets all dogs and eels, and misses 30 cats."""
    labels = np.repeat([0, 1, 2], [216, 12, 12])
    study, plan = finished_study(folder, TWO_ARMS | changes, images=240)
    for seed in (1, 2, 3):
        for arm, predicted in (("sgd", 0 * labels), ("swa", np.where(np.arange(240) < 30, 1, labels))):
            answering(study, f"toy/cnn/{arm}/seed{seed}", predicted, labels, ("test", "val"))
    return analyse(study, plan)


def test_a_run_that_answers_the_majority_class_is_not_recommended_in_silence(tmp_path):
    findings = uneven(tmp_path)
    [advice] = advise(findings)
    assert advice.warning.startswith(
        "Do not rely on it. No better than guessing: runs/toy/cnn/sgd/seed1 always answers"
    )
    assert "score: balanced_accuracy" in advice.remarks[-1]
    assert (
        'scores 87.5%, which is not clearly above the 90.0% of always answering "cat"'
        in findings.doubts["toy/cnn/swa/seed1"][0].reason
    )
    assert next(caveats(findings, findings.arms[:1])).startswith("No better than guessing in 3 of 3 results")


def test_balanced_accuracy_can_decide_the_verdicts_and_the_export(tmp_path):
    findings = uneven(tmp_path, score="balanced_accuracy")
    [advice] = advise(findings)
    assert headline(findings) == "SWA beats SGD."
    assert ("toy/cnn/swa/seed1" in " ".join([advice.text, *advice.remarks]), advice.warning) == (True, "")
    assert findings.comparisons[0].difference.mean == pytest.approx(100 * (186 / 216 + 1) / 3)
    assert "Test / Balanced accuracy (%)" in as_markdown(summary_table(findings))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({5: {"train_accuracy": 35}}, "the training accuracy of runs/toy/cnn/swa/seed2 fell from 8.% to 35%"),
        ({10: {"average_accuracy": 50}}, "the held-out accuracy of runs/toy/cnn/swa/seed2 ended at 50%, down from 8.%"),
        ({5: {"train_accuracy": 35, "lr": 9.0}}, None),  # a cycle's restart
        ({3: {"members_finished": 1}, 5: {"train_accuracy": 35}, 10: {"average_accuracy": 50}}, None),  # a snapshot's
        ({3: {"heldout_accuracy": 40}}, None),  # a swing on the way
    ],
)
def test_a_collapse_in_training_is_noted_for_the_run_and_its_students(tmp_path, changes, reason):
    study, plan = finished_study(tmp_path, params(seeds=[2], skip=["fge"]), images=240)
    run = read_run(study.run("toy/cnn/swa/seed2"))
    history = [row | changes.get(row["epoch"], {}) for row in run.history()]
    write_run(run.folder, run.record, history, load_file(run.folder / "logits.safetensors"), {})
    doubts = {name: found for name, found in analyse(study, plan).doubts.items() if found}
    touched = {f"toy/cnn/{arm}/seed2" for arm in ("swa", "ine_plus-plain", "ine_plus_plus-plain")}
    assert set(doubts) == (touched if reason else set())
    assert all(re.fullmatch(reason, doubt.reason) for [doubt] in doubts.values())


def test_a_seed_far_below_the_others_is_noted(tmp_path):
    doubts = contest(tmp_path, [range(24), range(30), range(96)], [range(24)] * 3).doubts
    assert [doubt.reason for found in doubts.values() for doubt in found] == [
        "runs/toy/cnn/sgd/seed3 scores 60%, where another seed scores 90%"
    ]


@pytest.mark.parametrize(("probe_errors", "said"), [(22, True), (80, False)])
def test_the_advice_names_the_probe_unless_it_is_worse(tmp_path, probe_errors, said):
    study, plan = finished_study(tmp_path, params(ine={}, compare={**GRID, "arms": {"probe": {}}}), images=240)
    for job in plan.jobs:
        wrong = range(20) if job.arm == "plain" else range(20, 20 + probe_errors)
        answering(study, job.name, wrong_on(wrong), splits=("val", "test"))
    [advice] = advise(analyse(study, plan))
    assert "toy/cnn/plain" in " ".join([advice.text, *advice.remarks])
    assert ("costs far less to train, and its test score is 90.83%" in " ".join(advice.remarks)) == said


def test_each_data_set_gets_its_own_model_and_a_win_on_one_is_not_claimed_for_both(tmp_path):
    datasets = {"toy": {"source": "svhn"}, "two": {"source": "cifar10"}}
    raw = TWO_ARMS | {"datasets": datasets, "ine": GRID | {"datasets": ["toy", "two"]}}
    findings = contest(tmp_path, [range(60)] * 3, [range(10), range(11), range(12)], raw)
    assert headline(findings) == "SWA beats SGD for some data sets or models."
    assert [advice.command.split()[-1] for advice in advise(findings)] == ["model-toy", "model-two"]
