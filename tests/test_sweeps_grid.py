"""What a sweep refuses before it starts, and how it ranks and shows its points."""

import csv
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest

from ensemblab.errors import UserError
from ensemblab.runs.folder import Outcome, Record
from ensemblab.schedule.placement import Resources
from ensemblab.study import Study
from ensemblab.sweeps.experiments import (
    Copy,
    check_own_data,
    take_snapshot,
    warn_of_untracked_source,
)
from ensemblab.sweeps.grid import affected_jobs, make_points, parse_axes
from ensemblab.sweeps.ranking import Tried, rank
from ensemblab.sweeps.report import describe, write_sweep
from studies import edit_params, make_study, run, tiny_params, write_npz

pytestmark = pytest.mark.filterwarnings("ignore:_NoneStep.value:DeprecationWarning")  # from within DVC


@pytest.fixture
def study(tmp_path):
    return make_study(tmp_path / "study", tiny_params(write_npz(tmp_path / "toy.npz"), seeds=[1, 2, 3]))


def points(study, *arguments):
    return make_points(study, parse_axes(arguments))


def tried(point, metrics):
    """`metrics` gives those of a job."""
    records = {
        job.name: Record.model_construct(job=job, outcome=Outcome.model_construct(metrics=metrics(job)))
        for job in point.plan.jobs
    }
    return Tried(point, point.label, records)


def scores(val=50.0, nll=1.0, test=50.0):
    return {"val_accuracy": val, "val_nll": nll, "test_accuracy": test, "test_nll": 1.0}


def test_values_are_read_as_in_params_yaml():
    axes = parse_axes(["a.b=1e-3,2", "c=[x,y],[]", "d='p,q',true,null,net:make"])
    assert axes == {"a.b": [0.001, 2], "c": [["x", "y"], []], "d": ["p,q", True, None, "net:make"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ine.heads"], "is not KEY=A,B"),
        (["ine..heads=1,2"], "is not KEY=A,B"),
        (["ine.heads=1,[2"], "not a list of values"),
        (["ine.heads=&a 1,*a"], "not a list of values"),
        (["ine.heads=2"], "two points or more"),
        (["ine.noise=0.1,1e-1"], "a value twice"),
        (["ine.heads=1,2", "ine.heads=3"], "Give each key once"),
        ([f"{key}=1,2,3,4,5,6,7" for key in "abc"], "343 points, and the limit is 256"),
        (["ine.head=1,2"], "ine.head=1 and 1 more: ine.head: unknown key. Did you mean `heads`"),
        (["ine.alpha=0.6,1.5,-1"], r"ine.alpha=1.5: .*\n  ine.alpha=-1: "),
        (["overrides.0.lr=0.1,0.2"], "overrides"),
        (["seeds.5=1,2"], "seeds has no entry `5`"),
        (["ine.heads=1,2", "ste.members=2,4"], "ste.members changes no job"),
    ],
)
def test_a_bad_grid_is_refused_with_its_cause(study, arguments, message):
    with pytest.raises(UserError, match=message):
        points(study, *arguments)


def test_a_key_that_an_override_shadows_is_refused_and_the_override_can_be_swept(study):
    edit_params(study, overrides=[{"model": "cnn", "ine": {"heads": 4}}])
    with pytest.raises(UserError, match=r"ine\.heads changes no job"):
        points(study, "ine.heads=1,2")
    assert {job.method for job in affected_jobs(points(study, "overrides.0.ine.heads=1,2"))} == {"ine", "ine_plus"}


@pytest.mark.parametrize(
    ("argument", "methods"),
    [
        ("swa.lr=0.01,0.02", {"swa", "ine_plus"}),
        ("ine.alpha=0.6,0.8", {"ine", "ine_plus", "fge"}),
        ("own_datasets.toy.size=8,12", {"sgd", "swa", "ine", "ine_plus", "fge"}),
    ],
)
def test_a_key_affects_methods_through_their_teachers_and_data(study, argument, methods):
    assert {job.method for job in affected_jobs(points(study, argument))} == methods


def test_validation_accuracy_of_the_affected_methods_ranks_and_nll_breaks_a_tie(study, tmp_path):
    one, two, four = points(study, "ine.heads=1,2,4")
    ranking = rank(
        [
            tried(one, lambda job: scores(60, test=99.25) if job.is_ine else scores(100)),
            tried(two, lambda job: scores(70 + job.seed, nll=0.9, test=10)),
            tried(four, lambda job: scores(74 - job.seed, nll=0.8, test=5)),
        ]
    )
    assert [row.rank for row in ranking.rows] == [3, 2, 1]
    assert (ranking.winner.score.accuracy.mean, ranking.winner.score.accuracy.sd) == (72, 1)
    assert "cannot tell the best point from 2 others" in ranking.caution
    write_sweep(ranking, tmp_path / "out")
    assert "99.25" not in describe(ranking) + (tmp_path / "out/table.csv").read_text()


def with_answers(point, images):
    """Of 200 validation images each run gets the first 100 right, and the `images` of its seed."""
    right = {job.name: np.isin(np.arange(200), [*range(100), *images(job.seed)]) for job in point.plan.jobs}
    labels = dict.fromkeys(right, np.arange(200) % 2)
    return replace(tried(point, lambda job: scores(100 * right[job.name].mean())), right=right, labels=labels)


@pytest.mark.parametrize(
    ("seeds", "lead", "certain"),
    [
        (2, lambda seed: [100], False),
        (10, lambda seed: [100], False),  # it is the same image each time
        (10, lambda seed: range(100, 103), False),
        (10, lambda seed: range(100, 106), True),
        (3, lambda seed: range(100, 130 + seed), True),
        (3, lambda seed: range(100, 190 if seed == 1 else 100), False),  # one lucky seed
    ],
)
def test_a_lead_must_hold_over_the_seeds_and_over_the_images(study, seeds, lead, certain):
    edit_params(study, seeds=list(range(1, seeds + 1)))
    one, two = points(study, "ine.heads=1,2")
    ranking = rank([with_answers(one, lambda seed: []), with_answers(two, lead)])
    assert ranking.winner.tried.point is two
    assert ("cannot tell the best point" not in describe(ranking)) == certain


@pytest.mark.parametrize(("score", "winner", "value"), [("accuracy", 0, 90.0), ("balanced_accuracy", 1, 850 / 9)])
def test_points_are_ranked_by_the_studys_score(study, score, winner, value):
    edit_params(study, score=score)
    labels, found = np.repeat([0, 2], [90, 10]), []
    answers = [labels == 0, np.arange(100) >= 10]  # the commonest class always, or 80 of it and all of the other
    for point, right, nll in zip(points(study, "ine.heads=1,2"), answers, (1.0, 2.0), strict=True):
        names = [job.name for job in point.plan.jobs]
        each = tried(point, lambda job, nll=nll: scores(90.0, nll))
        found.append(replace(each, right=dict.fromkeys(names, right), labels=dict.fromkeys(names, labels)))
    ranking = rank(found)
    assert ranking.winner.tried is found[winner]
    assert ranking.winner.score.accuracy.mean == pytest.approx(value)
    assert f"Validation {score.replace('_', ' ')} (%)" in describe(ranking)


@pytest.mark.parametrize(("ranges", "overruled"), [({}, True), ({"all": {"strength": "pinned"}}, False)])
def test_the_table_says_when_tuning_may_replace_a_swept_value(study, ranges, overruled):
    edit_params(study, tuning={"trials": 2, "ranges": ranges})
    ranking = rank([tried(point, lambda job: scores()) for point in points(study, "ine.strength=0.1,1.0")])
    assert ("Tuning chooses strength" in describe(ranking)) == overruled


def test_two_seeds_with_one_small_gap_are_not_certain_from_their_records_alone(study):
    edit_params(study, seeds=[1, 2])
    one, two = points(study, "ine.heads=1,2")
    assert rank([tried(one, lambda job: scores(50)), tried(two, lambda job: scores(50.5))]).caution


def test_the_table_has_a_column_for_each_method_and_the_runs_keep_their_own(study, tmp_path):
    def metrics(job):
        return scores({"ine": 60, "ine_plus": 70}.get(job.method, 0) + job.seed)

    grid = points(study, "ine.heads=1,2", "precision=float32", "title='=A1'")
    write_sweep(rank([replace(tried(point, metrics), runs=[{"precision": "as run"}]) for point in grid]), tmp_path)
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as file:
        row = next(csv.DictReader(file))
    titles = ("Validation accuracy (%)", "INE (%)", "INE (%) sd", "INE+ (%)")
    assert [float(row[title]) for title in titles] == [67, 62, 1, 72]
    header, first, _ = (tmp_path / "runs.csv").read_text().splitlines()
    assert header == "experiment,ine.heads,params.precision,title,precision"
    assert first.endswith(",1,float32,'=A1,as run")


def test_without_validation_data_nothing_is_ranked(study):
    grid = points(study, "ine.heads=1,2")
    ranking = rank([tried(point, lambda job: {"test_accuracy": 50.0, "test_nll": 1.0}) for point in grid])
    assert ranking.winner is None
    assert "Not ranked: there is no validation data" in describe(ranking)


@pytest.mark.parametrize(
    ("argument", "reason"),
    [
        ("own_datasets.toy.validation=0.2,0.3", "different images"),
        ("own_datasets.toy.split_seed=0,1", "different images"),
        ("seeds=[1],[2]", "which methods, models, data sets or seeds"),
    ],
)
def test_scores_on_different_images_or_rows_are_not_ranked(study, argument, reason):
    ranking = rank([tried(point, lambda job: scores()) for point in points(study, argument)])
    assert ranking.winner is None
    assert reason in ranking.refusal


def test_a_grid_is_drawn_and_values_stay_text_in_a_spreadsheet(study, tmp_path):
    first, *rest = points(study, "ine.heads=1,2", "ine.noise=0,0.1", "title='=SUM(A1)|$x'")
    ranking = rank([Tried(first, "first", error="no"), *(tried(point, lambda job: scores()) for point in rest)])
    files = write_sweep(ranking, tmp_path / "out")
    assert " ".join(file.name for file in files) == "plot.pdf plot.png table.csv table.md table.tabular.tex table.tex"
    with (tmp_path / "out/table.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["title"] for row in rows} == {"'=SUM(A1)|$x"}
    assert [row["Status"] for row in rows] == ["finished"] * 3 + ["failed"]


@pytest.mark.parametrize("name", ["networks/new.py", "methods/new.py", "ensemblab.lock"])
def test_a_point_has_the_source_as_it_was_when_the_sweep_began(study, tmp_path, name):
    (study.root / "methods").mkdir(exist_ok=True)
    (study.root / name).write_text("untracked")
    snapshot = take_snapshot(study, tmp_path)
    (study.root / name).write_text("edited later")
    assert (Copy(snapshot, tmp_path).study.root / name).read_text() == "untracked"


def test_check_names_the_source_that_a_queued_experiment_would_lack(study, capsys):
    (study.root / "dvc.yaml").write_text("stages: {a: {cmd: 'cat networks/*.py methods/*.py > \"$DVC_ROOT/seen\"'}}")
    (study.root / "methods").mkdir(exist_ok=True)
    for name in ("networks/a net.py", "methods/mine.py"):
        (study.root / name).write_text("new\n")
    remedy = run(study, "ensemblab", "check").stdout.partition("run: ")[2].splitlines()[0]
    assert remedy == "git add methods/mine.py 'networks/a net.py'"
    run(study, *shlex.split(remedy))
    run(study, "dvc", "exp", "run", "--temp", GIT_AUTHOR_NAME="A", GIT_AUTHOR_EMAIL="a@b", check=False)
    assert (study.root / "seen").read_text() == "new\nnew\n"
    warn_of_untracked_source(study)
    assert not capsys.readouterr().err


def test_own_data_must_be_where_a_copy_of_the_study_finds_it(study, tmp_path):
    write_npz(study.root / "toy.npz")
    edit_params(study, own_datasets__toy__path="toy.npz")
    grid = points(study, "ine.heads=1,2")
    with pytest.raises(UserError, match="Write the path in full"):
        check_own_data(take_snapshot(study, tmp_path), grid)
    run(study, "dvc", "add", "toy.npz")
    snapshot = take_snapshot(study, tmp_path)
    check_own_data(snapshot, grid)
    assert (Copy(snapshot, tmp_path).study.root / "toy.npz").read_bytes() == (study.root / "toy.npz").read_bytes()
    write_npz(study.root / "toy.npz", seed=1)
    with pytest.raises(UserError, match="has changed since `dvc add`"):
        take_snapshot(study, tmp_path)


def test_a_folder_that_git_tracks_only_in_part_is_refused(study, tmp_path):
    (study.root / "photos").mkdir()
    (study.root / "photos/old.png").touch()
    run(study, "git", "add", "photos")
    (study.root / "photos/new.png").touch()
    edit_params(study, own_datasets__toy__path="photos")
    with pytest.raises(UserError, match="may lack photos"):
        check_own_data(take_snapshot(study, tmp_path), points(study, "ine.heads=1,2"))


def test_a_point_opens_again_where_git_ignores_the_reports(study, tmp_path):
    (study.root / ".git/info/exclude").write_text("reports/")
    (study.root / "dvc.yaml").write_text("stages: {a: {cmd: 'echo >> \"$DVC_ROOT/ran\"', deps: [params.yaml]}}")
    snapshot, [point, _] = take_snapshot(study, tmp_path), points(study, "ine.heads=1,2")
    for sweep in ("first", "second"):
        Copy(snapshot, tmp_path / sweep).reproduce(point, Resources())
    assert (study.root / "ran").read_text() == "\n"


def test_a_study_in_a_subfolder_of_its_repository_can_be_swept(study, tmp_path):
    shutil.rmtree(study.root / ".git")
    outer = Study.at(tmp_path / "outer")
    inner = Study.at(shutil.copytree(study.root, outer.root / "inner"))
    (inner.root / "dvc.yaml").write_text("stages: {a: {cmd: echo, deps: [params.yaml]}}")
    with pytest.raises(UserError, match="branch from a git commit"):
        take_snapshot(inner, tmp_path)
    for step in (["init"], ["add", "--all"], ["-c", "user.name=A", "-c", "user.email=a@b", "commit", "-m", "Start"]):
        run(outer, "git", *step)
    Copy(take_snapshot(inner, tmp_path), tmp_path).reproduce(points(inner, "ine.heads=4,8")[0], Resources())
    ref = run(outer, "git", "for-each-ref", "--format=%(refname)", "refs/exps").stdout.strip()
    changed = run(outer, "git", "diff", "--name-only", "HEAD", ref).stdout.split()
    assert changed == [
        "inner/dvc.lock",
        "inner/params.yaml",
    ]
