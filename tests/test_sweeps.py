"""Real sweeps and queued experiments, through the command line."""

import csv
import shutil
from collections import Counter
from dataclasses import dataclass

import pytest

from ensemblab.plan.load import read_yaml
from ensemblab.study import Study
from ensemblab.tracking.store import open_store
from ensemblab.tracking.sync import sync
from studies import as_checkout, edit_params, make_study, run, tiny_params, write_npz

HEADS = ["1", "2"]
STE_ARMS = ["dense", "dropout", "ste_dropout", "ste_dropconnect"]
SWEEP = ("ensemblab", "sweep", "ine.heads=1,2", "--jobs", "2")
PARENT = "mlflow.parentRunId"


@dataclass(frozen=True)
class Swept:
    study: Study
    output: str
    before: dict


def workspace(study):
    """The files that are the user's, with their times, and what git's index holds beside the new splits."""
    theirs = ("params.yaml", "dvc.lock", "plan", "data", "runs", "reports", "pipeline", ".git/HEAD")
    paths = [path for name in theirs for path in (study.root / name, *(study.root / name).rglob("*"))]
    files = [path for path in paths if path.is_file() and not {"sweeps", "__pycache__"} & set(path.parts)]
    staged = run(study, "git", "ls-files", "--stage", "--", ".", ":!splits").stdout
    return staged, {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def table(study, name="ine.heads", file="table.csv"):
    with (study.reports / "sweeps" / name / file).open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines))


def mlflow_runs(study):
    store = open_store(study)
    return store.client, store.client.search_runs([store.experiment_id])


def trainings(runs):
    """Each training is a run of its own in MLflow, so a job that was trained twice counts twice."""
    return Counter(run.data.tags["method"] for run in runs if "ensemblab.epochs_logged" in run.data.tags)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    grid = {"datasets": ["toy"], "models": ["lenet"]}
    study = make_study(folder / "a study", tiny_params(write_npz(folder / "toy.npz"), skip=["sgd", "fge"], ste=grid))
    edit_params(study, ine__noise=0.02)  # not committed
    before = workspace(study)
    nobody = {"GIT_CONFIG_GLOBAL": str(folder / "none"), "GIT_AUTHOR_NAME": "", "GIT_COMMITTER_NAME": ""}
    return Swept(study, run(study, *SWEEP, **nobody).stdout, before)


@pytest.fixture
def copied(swept, tmp_path):
    """With the sweep's cache and experiments, and an empty MLflow store."""
    clutter = shutil.ignore_patterns("mlflow.db", "mlartifacts", "tmp")
    return Study.at(shutil.copytree(swept.study.root, tmp_path / "copy", ignore=clutter))


def test_what_the_points_share_is_trained_once(swept):
    once = dict.fromkeys(["sgd_teacher", "swa", *STE_ARMS], 1)
    assert trainings(mlflow_runs(swept.study)[1]) == {**once, "ine": 2, "ine_plus": 2}


def test_every_points_curves_are_in_mlflow_under_the_sweep(swept):
    client, runs = mlflow_runs(swept.study)
    by_id = {run.info.run_id: run for run in runs}
    students = [run for run in runs if run.data.tags["method"] in ("ine", "ine_plus")]
    assert sorted(run.data.params["ine.heads"] for run in students) == sorted(HEADS * 2)
    for student in students:
        assert [point.step for point in client.get_metric_history(student.info.run_id, "seconds")] == [4, 5]
        assert student.data.params["ine.noise"] == "0.02"
        point = by_id[student.data.tags[PARENT]]
        assert point.data.params == {"ine.heads": student.data.params["ine.heads"]}
        assert point.data.tags["dvc_experiment"] == student.data.tags["dvc_experiment"]
        assert by_id[point.data.tags[PARENT]].info.run_name == "sweep ine.heads"
    shared = {run.data.tags["method"] for run in runs if run.data.tags.get("sweep.ine.heads") == "shared"}
    assert shared == {"sgd_teacher", "swa", *STE_ARMS}


@pytest.mark.parametrize("recorded", [True, False], ids=["with points.json", "from its table alone"])
def test_sync_rebuilds_the_sweep_from_dvcs_experiments(swept, copied, recorded):
    def shape(study):
        client, runs = mlflow_runs(study)
        names = {run.info.run_id: run.info.run_name for run in runs}
        return {
            (run.info.run_name, names.get(run.data.tags.get(PARENT)), run.data.tags.get("rank")): (
                run.data.params,
                run.data.metrics,
                {file.path for file in client.list_artifacts(run.info.run_id)} - {"points.json"},
            )
            for run in runs
        }

    if not recorded:
        (copied.reports / "sweeps" / "ine.heads" / "points.json").unlink()
    assert sync(copied, open_store(copied)) > 0
    assert shape(copied) == shape(swept.study)
    assert sync(copied, open_store(copied)) == 0


def test_the_workspace_is_left_as_it_was(swept):
    assert workspace(swept.study) == swept.before
    assert not (swept.study.state / "sweep").exists()


def test_the_table_has_the_validation_scores_of_each_experiments_own_report(swept):
    rows, runs = table(swept.study), table(swept.study, file="runs.csv")
    assert sorted(row["ine.heads"] for row in rows) == HEADS
    for row in rows:
        text = run(
            swept.study, "git", "for-each-ref", "--format=%(refname)", f"refs/exps/*/*/{row['Experiment']}"
        ).stdout
        lines = run(swept.study, "git", "show", f"{text.strip()}:reports/runs.csv").stdout.splitlines()
        results = list(csv.DictReader(lines))
        scores = [float(result["val_accuracy"]) for result in results if result["method"] in ("ine", "ine_plus")]
        assert float(row["Validation accuracy (%)"]) == pytest.approx(sum(scores) / 2)
        assert [float(row[title]) for title in ("INE (%)", "INE+ (%)")] == pytest.approx(scores)
        point = {"experiment": row["Experiment"], "ine.heads": row["ine.heads"]}
        assert [line for line in runs if line["ine.heads"] == row["ine.heads"]] == [point | line for line in results]
    assert (swept.study.reports / "sweeps/ine.heads/plot.png").read_bytes().startswith(b"\x89PNG")


def test_running_it_again_trains_and_reports_nothing(swept):
    def state():
        return table(swept.study), run(swept.study, "git", "for-each-ref").stdout, len(mlflow_runs(swept.study)[1])

    before = state()
    assert "started" not in run(swept.study, *SWEEP).stdout
    assert state() == before


def test_the_printed_command_adopts_the_winner_and_keeps_other_edits(swept, copied):
    best = table(copied)[0]
    shown = run(copied, "dvc", "exp", "show", "--csv").stdout
    assert all(row["Experiment"] in shown for row in table(copied))
    edit_params(copied, title="Edited since")
    output = run(copied, "sh", "-c", swept.output.splitlines()[-1], ENSEMBLAB_MIRROR="off").stdout
    params = read_yaml(copied.params)
    assert (params["ine"]["heads"], params["title"]) == (int(best["ine.heads"]), "Edited since")
    assert "started" not in output
    assert "Edited since" in (copied.reports / "index.html").read_text(encoding="utf-8")


def test_a_second_grid_leaves_the_results_alone_and_replaces_the_ranks_and_the_committed_table(swept, copied):
    run(copied, "dvc", "exp", "apply", table(copied)[0]["Experiment"])
    assert "Running stage 'report'" not in run(copied, "dvc", "repro").stdout
    run(copied, "git", "add", "--all")
    run(copied, "git", "-c", "user.name=A", "-c", "user.email=a@localhost", "commit", "--message", "A sweep")
    before = workspace(copied)
    assert {"dvc.lock", "runs.csv", "logits.safetensors"} <= {path.name for path in before[1]}
    run(copied, "ensemblab", "sweep", "ine.heads=4,8", "-j", "1")
    assert workspace(copied) == before
    points = [run.data for run in mlflow_runs(copied)[1] if run.data.tags["method"] == "sweep_point"]
    assert sorted(point.params["ine.heads"] for point in points if point.tags["rank"] != "none") == ["4", "8"]
    run(copied, "dvc", "exp", "apply", table(copied)[0]["Experiment"])
    assert sorted(row["ine.heads"] for row in table(copied)) == ["4", "8"]


def test_a_diverged_point_is_shown_and_stops_no_other_and_cached_runs_reach_mlflow(copied):
    done = run(copied, "ensemblab", "sweep", "ine.lr=1e6,0.05", "ine.heads=2", "--name", "rates", "-j", "1")
    assert any("ine-plain diverged" in line and "Lower ine.lr." in line for line in done.stdout.splitlines()[-5:])
    rows = [(row["Rank"], row["ine.lr"], row["Status"]) for row in table(copied, "rates")]
    assert rows == [("1", "0.05", "finished"), ("", "1000000.0", "diverged")]
    client, runs = mlflow_runs(copied)
    [restored] = [run for run in runs if run.data.tags["method"] == "ine" and run.info.status == "FINISHED"]
    assert restored.data.tags["sweep.rates"] == table(copied, "rates")[0]["Experiment"]
    assert len(client.get_metric_history(restored.info.run_id, "seconds")) == 2


def test_a_queued_experiment_runs_the_code_it_was_queued_with_and_reuses_the_teacher(copied):
    source = as_checkout(copied) / "methods" / "ine.py"
    run(copied, "git", "add", "--all")
    original = source.read_text()
    witness = "\nimport os, pathlib\npathlib.Path(os.environ['DVC_ROOT'], 'version').write_text({!r})\n"
    source.write_text(original + witness.format("as queued"))
    run(copied, "dvc", "exp", "run", "--queue", "--name", "noisy", "-S", "ine.noise=0.5", "ine")
    source.write_text(original + witness.format("edited later"))
    run(copied, "dvc", "exp", "run", "--run-all")
    assert (copied.root / "version").read_text() == "as queued"
    runs = mlflow_runs(copied)[1]
    assert sorted(run.data.tags["method"] for run in runs) == ["ine", "ine_plus"]
    found = {(run.data.tags["dvc_experiment"], run.data.params["ine.noise"], run.info.status) for run in runs}
    assert found == {("noisy", "0.5", "FINISHED")}
