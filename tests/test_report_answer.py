"""What the report claims and advises, and what it warns of."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from ensemblab.analysis.doubts import find_doubts
from ensemblab.analysis.findings import analyse
from ensemblab.analysis.statistics import holm
from ensemblab.report.answer import answer
from ensemblab.report.notes import Caveats
from ensemblab.report.tables.classes import export_table
from ensemblab.report.tables.differences import conclusion_table, difference_tables
from ensemblab.report.tables.formats import as_csv, as_markdown
from ensemblab.report.tables.summary import summary_table
from ensemblab.runs.folder import read_run, write_run
from ensemblab.study import Study
from synthetic import finished_study, params, rewrite

GRID = {"datasets": ["toy"], "models": ["cnn"]}
TWO_ARMS = params(skip=["ine", "ine_plus", "fge", "deep_ensemble"])  # SGD and SWA
LABELS = np.arange(240) % 3


def answering(study, run, predicted, labels=LABELS, splits=("test",)):
    arrays = {"logits": np.eye(3, dtype=np.float32)[predicted], "labels": labels}
    rewrite(study, run, {f"{split}_{name}": array for split in splits for name, array in arrays.items()})


def wrong_on(*ranges):
    predicted = LABELS.copy()
    for images in ranges:
        predicted[images] = (LABELS[images] + 1) % 3
    return predicted


def contest(folder, sgd, swa, raw=TWO_ARMS, **options):
    """`sgd` and `swa` have, for each seed, the images that it gets wrong."""
    study, plan = finished_study(folder, raw, images=240, **options)
    for arm, seeds in (("sgd", sgd), ("swa", swa)):
        for seed, wrong in enumerate(seeds, 1):
            answering(study, f"toy/cnn/{arm}/seed{seed}", wrong_on(wrong))
    return analyse(study, plan)


@pytest.mark.parametrize("epochs", [4, 8])
def test_an_arm_with_more_epochs_is_named_in_the_headline_and_is_not_bold(tmp_path, epochs):
    arms = {"plain": {"epochs": 4}, "ema": {"epochs": epochs}, "swa": {"epochs": 4, "start": 3}}
    study, plan = finished_study(tmp_path, params(seeds=[1], ine={}, compare=GRID | {"arms": arms}), images=240)
    for arm, wrong in (("plain", 60), ("swa", 30), ("ema", 0)):
        answering(study, f"toy/cnn/{arm}/seed1", wrong_on(slice(wrong)))
    findings = analyse(study, plan)
    assert ("not equal: EMA had 8 epochs" in answer(findings).headline) == (epochs == 8)
    bold = [row.entries[0].text for row in summary_table(findings).rows if row.entries[1].bold]
    assert bold == ["SWA" if epochs == 8 else "EMA"]


def test_every_arm_meets_plain_training_and_its_papers_baselines(tmp_path):
    raw = params(seeds=[1, 2], ste={"datasets": ["toy"], "models": ["lenet"]}, transfer=GRID)
    findings, baselines = analyse(*finished_study(tmp_path, raw, images=30)), {}
    for comparison in findings.comparisons:
        baselines.setdefault(comparison.arm.key, []).append(comparison.baseline.key)
    assert baselines == {
        **{arm: ["sgd"] for arm in ("ine", "swa", "fge")},
        "ine_plus": ["sgd", "swa"],
        "ine_plus_plus": ["sgd", "fge"],
        **{arm: ["dropout"] for arm in ("dense", "ste_dropout", "ste_dropconnect")},
        **{arm: ["l2"] for arm in ("l2_swa", "l2sp")},
        "ine_l2sp": ["l2", "l2sp"],
    }
    assert [c.p_study for c in findings.comparisons] == holm([c.on_new.p for c in findings.comparisons])


def test_a_clear_gain_is_claimed_with_its_counts_and_never_with_its_clock(tmp_path):
    findings = contest(tmp_path, [range(60)] * 3, [range(10), range(11), range(12)], skill={"swa": 2})
    found = answer(findings)
    assert found.headline == "SWA beats SGD. Of 1 comparison of test accuracy over 3 seeds, 1 is better."
    assert found.points[0][1].endswith("with as many epochs.")
    assert "SWA is at +20.42 points" in found.advice[0].grounds
    assert found.tuning.startswith("Not tuned")
    study = Study.at(tmp_path)
    for seed in (1, 2, 3):
        rewrite(study, f"toy/cnn/swa/seed{seed}", outcome={"seconds": 5.9})
    again = answer(analyse(study, findings.plan))
    assert (again.points, again.closing, again.advice) == (found.points, found.closing, found.advice)


def test_advice_to_keep_plain_training_says_how_the_runner_up_on_validation_data_fared(tmp_path):
    study, plan = finished_study(tmp_path, params(skip=["ine_plus", "fge"]), images=240)
    for arm, val, test in (("sgd", 10, 24), ("swa", 20, 30), ("ine-plain", 30, 20)):
        for seed in (1, 2, 3):
            answering(study, f"toy/cnn/{arm}/seed{seed}", wrong_on(range(val)), splits=["val"])
            answering(study, f"toy/cnn/{arm}/seed{seed}", wrong_on(range(test)))
    [advice] = answer(analyse(study, plan)).advice
    assert advice.command == "ensemblab export toy/cnn/sgd/seed1 model"
    assert advice.grounds.startswith("That is plain training. The best other method on validation data, SWA, with")
    assert "is at \N{MINUS SIGN}2.50 points (95% interval on new images" in advice.grounds


def test_costs_that_differ_are_given_as_ratios_of_counts(tmp_path):
    raw = params(ste={"datasets": ["toy"], "models": ["lenet"], "members": 4})
    points = answer(analyse(*finished_study(tmp_path, raw, images=30))).points
    details = {claim.split(" ")[0]: detail for claim, detail in points}
    assert "as many epochs and 4 times the parameters in training" in details["STE"]
    assert "as many epochs and 2 times the parameters at inference" in details["INE++"]


def test_a_method_that_predicts_in_many_passes_has_its_flops_in_the_advice(tmp_path):
    study, plan = finished_study(tmp_path, TWO_ARMS, images=30, skill={"swa": 9})
    for job in plan.jobs:
        rewrite(study, job.name, outcome={"flops_training": 900, "flops_inference": 300 if job.method == "swa" else 10})
    [advice] = answer(analyse(study, plan)).advice
    assert "with as many epochs and 30 times the FLOPs at inference, SWA" in advice.grounds


def test_a_gain_that_rests_on_these_very_images_is_no_conclusion(tmp_path):
    # Every seed wins 30 images and loses 24: sure on this test set, and a coin's toss on another.
    findings = contest(tmp_path, [range(30)] * 3, [range(100, 124)] * 3)
    [comparison], found = findings.comparisons, answer(findings)
    assert (comparison.difference.verdict, comparison.conclusion) == ("better", "not distinguishable")
    assert found.headline.startswith("No method is shown to beat SGD.")
    assert found.points[0][0] == "SWA against SGD: higher on this test set, but not confirmed on new images."


def test_a_gain_within_one_of_a_few_groups_is_no_conclusion(tmp_path):
    wrong = [range(40)] * 3, [range(1), range(2), range(3)]
    assert contest(tmp_path / "alone", *wrong).comparisons[0].conclusion == "better"
    findings = contest(tmp_path / "grouped", *wrong, about={"test_groups": (np.arange(240) // 40).tolist()})
    assert findings.comparisons[0].conclusion == "not distinguishable"
    assert "whole groups (SVHN has 6)" in conclusion_table(findings).caption
    one = contest(tmp_path / "one", *wrong, about={"test_groups": [0] * 240})
    assert answer(one).headline.startswith("All test images are of one group")


def test_a_null_result_says_what_it_rules_out(tmp_path):
    findings = contest(tmp_path, [range(30)] * 3, [range(28), range(30), range(32)])
    [(claim, detail)] = answer(findings).points
    # By hand: the root of (4.30 * 0.481)² for the seeds and (1.97 * 0.589)² for the images is 2.37.
    assert claim == "SWA cannot be told from SGD:"
    assert detail.endswith("any gain is below 2.4 points, and any loss below 2.4.")
    assert "any gain is below 2.4 points" in as_markdown(conclusion_table(findings))


def test_an_interval_that_excludes_zero_is_never_called_indistinguishable(tmp_path):
    raw = params(skip=["deep_ensemble"])
    findings = contest(tmp_path, [range(30)] * 3, [range(57), range(66), range(75)], raw=raw)
    assert "SWA against SGD: lower, but not confirmed with 3 seeds." in dict(answer(findings).points)
    for table in (conclusion_table(findings), next(difference_tables(findings))):
        [row] = [line for line in as_markdown(table).splitlines() if line.startswith("| SWA ")]
        assert "lower, but not confirmed with 3 seeds" in row
    assert "Verdict,Verdict in words,On new images low,On new images high" in as_csv(table)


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
    [advice], doubts = answer(findings).advice, find_doubts(findings)
    assert advice.warnings == ['Do not rely on it. No skill shown: toy/cnn/sgd/seed1 always answers "cat".']
    assert "score: balanced_accuracy" in advice.grounds
    assert 'scores 87.5%, no better than the 90.0% of always answering "cat"' in doubts["toy/cnn/swa/seed1"][0].reason
    notes = Caveats(findings.plan, {}, frozenset(), doubts=doubts).notes(export_table(findings).arms)
    assert notes[0].startswith("No skill shown in 3 of 3 results.")


def test_balanced_accuracy_can_decide_the_conclusions_and_the_export(tmp_path):
    findings = uneven(tmp_path, score="balanced_accuracy")
    found, tables = answer(findings), {table.name: table for table in difference_tables(findings)}
    assert found.headline.startswith("SWA beats SGD. Of 1 comparison of test balanced accuracy")
    assert (found.advice[0].command, found.advice[0].warnings) == ("ensemblab export toy/cnn/swa/seed1 model", [])
    assert tables["differences_balanced"].rows[0].entries[2].values[""] == pytest.approx(100 * (186 / 216 + 1) / 3)
    assert tables["differences"].rows[0].entries[2].values[""] == pytest.approx(-2.5)
    assert "Test, balanced (%)" in as_markdown(export_table(findings))


@pytest.mark.parametrize(
    ("epoch", "change", "reason"),
    [
        (5, {"train_accuracy": 35}, "the training accuracy of toy/cnn/swa/seed2 fell from 8.% to 35% by epoch 5"),
        (10, {"average_accuracy": 50}, "the held-out accuracy of toy/cnn/swa/seed2 ended at 50%, down from 8.%"),
        (5, {"train_accuracy": 35, "lr": 9.0}, None),  # a cycle's restart
        (3, {"heldout_accuracy": 40}, None),  # a swing on the way
    ],
)
def test_a_collapse_in_training_is_noted_for_the_run_and_its_students(tmp_path, epoch, change, reason):
    study, plan = finished_study(tmp_path, params(), images=240)
    run = read_run(study.run("toy/cnn/swa/seed2"))
    history = [row | change if row["epoch"] == epoch else row for row in run.history()]
    write_run(run.folder, run.record, history, load_file(run.folder / "logits.safetensors"), {})
    doubts = {name: found for name, found in find_doubts(analyse(study, plan)).items() if found}
    touched = {f"toy/cnn/{arm}/seed2" for arm in ("swa", "ine_plus-plain", "ine_plus_plus-plain")}
    assert set(doubts) == (touched if reason else set())
    assert all(re.fullmatch(reason, doubt.reason) for [doubt] in doubts.values())


def test_a_seed_far_below_the_others_is_noted(tmp_path):
    doubts = find_doubts(contest(tmp_path, [range(24), range(30), range(96)], [range(24)] * 3))
    assert [doubt.reason for found in doubts.values() for doubt in found] == [
        "toy/cnn/sgd/seed3 scores 60%, where another seed scores 90%"
    ]


@pytest.mark.parametrize(("probe_errors", "warned"), [(22, True), (80, False)])
def test_the_advice_says_when_training_is_not_shown_to_beat_the_probe(tmp_path, probe_errors, warned):
    raw = params(ine={}, compare={**GRID, "arms": {"probe": {}}})
    study, plan = finished_study(tmp_path, raw, images=240)
    for job in plan.jobs:
        wrong = slice(0, 20) if job.arm == "plain" else slice(20, 20 + probe_errors)
        answering(study, job.name, wrong_on(wrong), splits=("val", "test"))
    [advice] = answer(analyse(study, plan)).advice
    assert "toy/cnn/plain" in advice.command
    assert ("not clearly better than Linear probe (one pass), which scores 90.83%" in advice.grounds) == warned


def test_a_cost_far_below_plain_trainings_is_not_rounded_to_nothing(tmp_path):
    arms = {"plain": {"epochs": 50}, "ema": {"epochs": 48}, "probe": {}}
    study, plan = finished_study(tmp_path, params(seeds=[1], ine={}, compare=GRID | {"arms": arms}), images=30)
    for job in plan.jobs:
        rewrite(study, job.name, outcome={"flops_training": 7 if job.arm == "probe" else 1000, "flops_inference": 10})
    ema, probe = (detail for _, detail in answer(analyse(study, plan)).points)
    assert probe.endswith("with 0.02 times the epochs and 0.007 times the FLOPs in training.")
    assert ema.endswith("with 0.96 times the epochs.")


def test_the_advice_owns_that_only_single_networks_were_candidates(tmp_path):
    raw = params(seeds=[1], ine=GRID | {"alpha": 0.6})  # two cycles of FGE
    findings = analyse(*finished_study(tmp_path, raw, images=30, skill={"fge": 9}))
    [advice] = answer(findings).advice
    assert "/fge/" not in advice.command
    assert "chosen among single networks" in advice.text
