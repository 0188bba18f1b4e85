"""What the real `dvc repro` runs after each kind of edit. The tests share one study, and go in order."""

import csv
import json
import re

import pytest

from ensemblab.config.plan import read_plan
from ensemblab.report.build import build_report
from jobs import train_all
from studies import edit_params, make_study, run, tiny_params, write_npz

OFF = {"ENSEMBLAB_MIRROR": "off"}


def params(data):
    return tiny_params(data, skip=["swa", "dense", "ste_dropconnect"], ste={"datasets": ["toy"], "models": ["lenet"]})


def repro(study, *targets, **variables):
    return set(re.findall(r"Running stage '(.+)'", run(study, "dvc", "repro", *targets, **variables).stdout))


def rows(study):
    with (study.reports / "runs.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dag")
    study = make_study(folder / "my study", params(write_npz(folder / "toy.npz")))
    # As a ZIP download arrives: no repository, and no git identity.
    run(study, "rm", "-rf", ".git")
    run(study, "git", "init")
    repro(study, HOME=str(folder), **OFF)
    return study


def test_a_second_repro_runs_nothing(study):
    assert {row["method"] for row in rows(study)} == {"sgd", "ine", "fge", "dropout", "ste_dropout"}
    assert repro(study, PYTHONDONTWRITEBYTECODE="") == set()
    assert "Stale: 0 jobs" in run(study, "ensemblab", "check").stdout


def test_dvc_has_a_stage_for_each_planned_job_and_shows_metrics_and_plots(study):
    plan = read_plan(study)
    stages = set(run(study, "dvc", "stage", "list", "--name-only").stdout.split())
    assert stages - {"plan", "link@toy", "ingest@toy", "report"} == {job.stage for job in plan.jobs + plan.skipped}
    assert max(map(len, run(study, "dvc", "metrics", "show").stdout.splitlines())) < 110
    metrics = json.loads(run(study, "dvc", "metrics", "show", "--json", "reports/summary.json").stdout)
    assert metrics[""]["data"]["reports/summary.json"]["data"]["toy"]["cnn"]["sgd"]["accuracy"] == float(
        rows(study)[0]["accuracy"]
    )
    run(study, "dvc", "plots", "show")
    assert "between heads" in (study.root / "dvc_plots" / "index.html").read_text()


def test_another_run_from_scratch_gives_identical_logits_and_tables(study, tmp_path):
    again = make_study(tmp_path / "again", params(write_npz(tmp_path / "toy.npz")))
    plan = train_all(again)
    build_report(again, plan)
    same = [f"runs/{job.name}/logits.safetensors" for job in plan.jobs]
    for name in [*same, "reports/tables/accuracy.md", "reports/tables/ste.csv", "reports/summary.json"]:
        assert (again.root / name).read_bytes() == (study.root / name).read_bytes(), name


def test_changing_the_heads_reruns_only_ine_and_the_report(study):
    run(study, "git", "add", "--all")
    run(study, "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Two heads")
    edit_params(study, ine__heads=4)
    assert repro(study, **OFF) == {"plan", "ine@toy-cnn-plain-1", "report"}
    changes = json.loads(run(study, "dvc", "metrics", "diff", "--json").stdout)
    assert set(changes) == {"reports/metrics/toy/cnn/ine.json"}


def test_adding_a_seed_trains_only_that_seed(study):
    edit_params(study, seeds=[1, 7])
    plan_and_report, ran = {"plan", "report"}, repro(study, **OFF)
    plan = read_plan(study)
    assert ran == plan_and_report | {job.stage for job in plan.jobs + plan.skipped if job.seed == 7}
    assert {row["seed"] for row in rows(study)} == {"1", "7", ""}


def test_removing_a_seed_removes_it_from_the_tables_and_trains_nothing(study):
    edit_params(study, seeds=[7])
    assert repro(study, **OFF) == {"plan", "report"}
    assert {row["seed"] for row in rows(study)} == {"7"}
    assert "±" not in (study.reports / "tables" / "accuracy.md").read_text().split("| SGD")[1].splitlines()[0]


def test_editing_report_or_tracking_code_trains_nothing(study):
    for name in ("report/build.py", "analysis/metrics.py", "tracking/mirror.py"):
        with (study.root / "pipeline" / "ensemblab" / name).open("a") as file:
            file.write("\nEDITED = True\n")
    assert repro(study, **OFF) == {"report"}


def test_a_typo_fails_in_the_plan_with_a_short_message_and_loses_no_run(study):
    edit_params(study, ine__haeds=4)
    done = run(study, "dvc", "repro", check=False)
    assert done.returncode != 0
    assert "Did you mean `heads`?" in done.stdout
    assert "Traceback" not in done.stdout
    assert (study.run("toy/cnn/ine-plain/seed7") / "run.json").exists()
    assert "Traceback" in run(study, "ensemblab", "--traceback", "check", check=False).stdout
