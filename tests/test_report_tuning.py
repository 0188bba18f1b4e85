"""What the report shows of the ladder's trials."""

import pytest

from ensemblab.analysis.findings import analyse
from ensemblab.analysis.tuning import trials_frame
from ensemblab.config.plan import TrialScore, Tuned, write_choices
from ensemblab.report.figures.points import tuning_charts
from ensemblab.report.notes import caveats
from ensemblab.report.tables.scores import tuning_table
from synthetic import finished_study, params


def tuned(folder, moves, winner, **ranges):
    """Plain training's trials: as written, with a rate of 0.1, and then one for each of `moves`."""
    raw = params(seeds=[1], skip=["ine", "swa", "fge"], tuning={"trials": 4, "ranges": {"sgd": ranges}})
    raw["models"]["cnn"]["lr"] = 0.1
    study, plan = finished_study(folder, raw, images=6)
    [search] = plan.searches
    points = [search.points[0] | move for move in ({}, *moves)]
    scores = [80.0 if index == winner else 70.0 for index in range(len(points))]
    trials = [TrialScore(accuracy=each, balanced_accuracy=each, nll=1, epochs=1, flops=5) for each in scores]
    study.plan.mkdir(exist_ok=True)
    write_choices(study, {search.arm: Tuned(digest=search.digest, winner=winner, points=points, trials=trials)})
    return analyse(study, plan)


@pytest.mark.parametrize(
    ("rates", "winner", "ranges", "flagged"),
    [
        ([0.316, 0.0316], 0, {}, False),
        ([0.316, 1.0, 3.16], 3, {}, True),
        ([0.316, 0.0316], 2, {}, True),
        ([], 0, {}, True),
        ([0.3], 1, {"lr": [0.1, 0.3, 0.9]}, True),  # 0.9 is listed, but was not tried
        ([], 0, {"lr": "pinned", "momentum": [0.5, 0.9]}, False),
    ],
)
def test_a_rate_is_flagged_unless_a_higher_and_a_lower_one_were_tried(tmp_path, rates, winner, ranges, flagged):
    findings = tuned(tmp_path, [{"lr": rate} for rate in rates], winner, **ranges)
    assert ("rate is not bracketed for SGD" in " ".join(caveats(findings, findings.arms))) == flagged
    trials = trials_frame(findings.tuning)
    assert (trials.lr.tolist(), set(trials.rate_unbracketed)) == ([0.1, *rates], {flagged})


def test_only_a_setting_that_was_varied_is_shown_as_chosen_or_at_its_edge(tmp_path):
    moves = [{"lr": 0.316}, {"lr": 0.0316}, {"momentum": 0.5}]
    findings = tuned(tmp_path, moves, 3, momentum=[0.5, 0.9], weight_decay=[0.0005, 0.1])
    [row] = tuning_table(findings).rows
    assert [entry.text for entry in row.entries] == ["SGD", "lr 0.1, momentum 0.5", "70.00", "80.00", "4", "20.0"]
    [note] = (note for note in caveats(findings, findings.arms) if "beyond" in note)
    assert note.startswith("The best trial is at the edge of what was tried for SGD (momentum).")
    assert "ran out before they reached SGD (weight_decay)." in " ".join(caveats(findings, findings.arms))
    [axes] = next(tuning_charts(findings)).sheet.figure.axes
    assert [tuple(line.get_xydata()[0]) for line in axes.lines] == [(0.1, 70), (0.316, 70), (0.0316, 70), (0.1, 80)]
