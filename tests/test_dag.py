"""What the real `dvc repro` runs after each kind of edit. Each test has its own copy of one trained study."""

import csv
import json
import re
import shlex
import shutil
from unittest import mock

import pytest

from ensemblab.config.plan import read_plan
from ensemblab.plan.load import read_yaml
from ensemblab.report.build import build_report
from ensemblab.runs.folder import read_run
from ensemblab.stages import expand
from ensemblab.study import Study
from jobs import job_of, train, train_all
from studies import REPOSITORY, as_yaml, edit_params, make_study, run, tiny_params, write_npz

OFF = {"ENSEMBLAB_MIRROR": "off"}
FIRST, LAST = {"plan", "choose"}, {"evaluate", "report"}


def params(data):
    found = tiny_params(data, skip=["swa", "fge"])
    return {key: value for key, value in found.items() if key not in ("ste", "transfer")}


def repro(study, *targets, **variables):
    output = run(study, "dvc", "repro", *targets, **OFF | variables).stdout
    return set(re.findall(r"Running stage '(.+)'", output))


def rows(study):
    with (study.reports / "runs.csv").open() as file:
        return list(csv.DictReader(file))


def uids(study):
    return {job.name: read_run(study.run(job.name)).record.uid for job in read_plan(study).jobs}


def commit(study):
    run(study, "git", "add", "--all")
    run(study, "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Trained")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dag")
    study = make_study(folder / "my study", params(write_npz(folder / "toy.npz")))
    # As a ZIP download arrives: no repository, and no git identity.
    shutil.rmtree(study.root / ".git")
    run(study, "git", "init")
    repro(study, HOME=str(folder))
    commit(study)
    return study


@pytest.fixture
def study(original, tmp_path):
    return Study.at(shutil.copytree(original.root, tmp_path / "my study", symlinks=True))


def test_a_second_repro_runs_nothing_and_dvc_shows_the_metrics(study):
    assert {row["method"] for row in rows(study)} == {"sgd", "ine"}
    assert repro(study, PYTHONDONTWRITEBYTECODE="") == set()
    assert "Stale: 0 jobs" in run(study, "ensemblab", "check").stdout
    assert max(map(len, run(study, "dvc", "metrics", "show").stdout.splitlines())) < 110
    shown = run(study, "dvc", "metrics", "show", "--json", "reports/summary.json").stdout
    metrics = json.loads(shown)[""]["data"]["reports/summary.json"]
    assert metrics["data"]["toy"]["cnn"]["sgd"]["accuracy"] == float(rows(study)[0]["accuracy"])


def test_dvc_has_a_stage_for_each_job_of_every_section(copied):
    study, plan = copied
    stages = set(run(study, "dvc", "stage", "list", "--name-only").stdout.split())
    others = {"plan", "link@toy", "ingest@toy", "expand", "choose", "teacher@toy-cnn-1", "evaluate", "report"}
    assert stages - others == {job.stage for job in plan.jobs}


def test_another_run_from_scratch_gives_identical_logits_and_tables(original, tmp_path):
    again = make_study(tmp_path / "again", params(write_npz(tmp_path / "toy.npz")))
    plan = train_all(again)
    build_report(again, plan)
    same = [f"runs/{job.name}/logits.safetensors" for job in plan.jobs]
    for name in [*same, "reports/tables/accuracy.md", "reports/summary.json"]:
        assert (again.root / name).read_bytes() == (original.root / name).read_bytes(), name


def test_changing_the_heads_reruns_only_ine_and_the_report(study):
    edit_params(study, ine__heads=4)
    assert repro(study) == {*FIRST, "ine@toy-cnn-plain-1", *LAST}
    changes = json.loads(run(study, "dvc", "metrics", "diff", "--json").stdout)
    assert set(changes) == {"reports/metrics/toy/cnn/ine.json"}


def test_adding_a_seed_trains_only_that_seed_and_removing_one_trains_nothing(study):
    edit_params(study, seeds=[1, 7])
    ran, plan = repro(study), read_plan(study)
    assert ran == {*FIRST, "teacher@toy-cnn-7", *LAST} | {j.stage for j in plan.jobs + plan.skipped if j.seed == 7}
    assert {row["seed"] for row in rows(study)} == {"1", "7", ""}
    edit_params(study, seeds=[7])
    assert repro(study) == FIRST | LAST
    assert {row["seed"] for row in rows(study)} == {"7"}
    assert "±" not in (study.reports / "tables" / "accuracy.md").read_text().split("| SGD")[1].splitlines()[0]


def test_the_manuals_method_runs_as_printed_in_a_study_whose_sections_it_replaces(study):
    page = (REPOSITORY / "docs" / "own-method.md").read_text(encoding="utf-8")
    code, section, commands = (re.search(rf"(?s)```{kind}\n(.*?)```", page)[1] for kind in ("python", "yaml", "sh"))
    (study.methods / "mine.py").write_text(code)
    kept = {key: value for key, value in read_yaml(study.params).items() if key not in ("ine", "skip")}
    study.params.write_text(as_yaml(kept | {"own_datasets": {"fashion": kept["own_datasets"]["toy"]}}) + section)
    before = uids(study)
    for command in commands.splitlines():
        run(study, *shlex.split(command), **OFF)
    assert [(row["arm"], row["method"]) for row in rows(study)] == [("plain", "plain"), ("mine", "mine:Smoothed")]
    assert (study.root / "model" / "model.pt2").exists()
    assert {name: read_run(study.run(name)).record.uid for name in before} == before
    assert run(study, "dvc", "status").stdout.strip() == "Data and pipelines are up to date."
    (study.methods / "mine.py").write_text(code.replace("self.settings.amount", "self.settings.amount / 2"))
    refused = run(study, "dvc", "repro", "--force", "--single-item", "train@fashion-cnn-mine-1", check=False, **OFF)
    assert "its code has changed since the plan was made" in refused.stdout
    assert repro(study) == {*FIRST, "train@fashion-cnn-mine-1", *LAST}


def test_an_experiment_adds_a_section_in_its_own_copy(study):
    section = "+compare={datasets:[toy],models:[lenet],students:[{name:ine}]}"
    run(study, "dvc", "exp", "run", "--temp", "--name", "more", "-S", section, **OFF)
    assert not (study.run("toy/lenet")).exists()
    run(study, "dvc", "exp", "apply", "more")
    assert [row["arm"] for row in rows(study) if row["model"] == "lenet"] == ["plain", "compare-ine"]
    assert run(study, "dvc", "status").stdout.strip() == "Data and pipelines are up to date."


def test_teacher_is_a_target_even_in_a_study_whose_lists_were_just_replaced(tmp_path):
    study = make_study(tmp_path / "study", params(write_npz(tmp_path / "toy.npz")))
    edit_params(study, ine__models=["lenet"])
    repro(study, "teacher")
    assert {path.parts[-4:-2] for path in study.root.glob("runs/*/*/*/*/run.json")} == {
        ("lenet", "sgd"),
        ("lenet", "sgd_teacher"),
    }


def test_another_versions_numerics_stop_the_stages_until_the_study_is_upgraded(study):
    study.pin.write_text(study.pin.read_text().replace('"loop": "1"', '"loop": "0"'))
    before, done = uids(study), run(study, "dvc", "repro", check=False, **OFF)
    assert "other numerics for loop" in done.stdout
    assert "ensemblab upgrade" in done.stdout
    assert "3 runs kept, 0 stale" in run(study, "ensemblab", "upgrade").stdout
    assert repro(study) <= LAST
    assert uids(study) == before


def test_a_typo_fails_in_the_plan_with_a_short_message_and_loses_no_run(study):
    edit_params(study, ine__haeds=4)
    done = run(study, "dvc", "repro", check=False)
    assert done.returncode != 0
    assert "Did you mean `heads`?" in done.stdout
    assert "Traceback" not in done.stdout
    assert (study.run("toy/cnn/ine-plain/seed1") / "run.json").exists()


def test_a_plan_whose_parameters_changed_under_it_is_not_recorded(study):
    (study.methods / "mine.py").write_text(
        "from ensemblab import Method\nclass A(Method): pass\nopen('params.yaml', 'a').write('title: Edited\\n')"
    )
    edit_params(study, compare={"datasets": ["toy"], "models": ["cnn"], "arms": {"a": {"method": "mine:A"}}})
    assert "changed while the plan was being made" in run(study, "dvc", "repro", "plan", check=False).stdout


def test_a_run_that_the_second_dvc_restored_is_not_trained_by_the_first(copied, monkeypatch):
    """As when a student's `alpha` is set back: the first DVC still has its stage with the other teacher."""
    study, plan = copied
    job, before = job_of(plan, "ine"), uids(study)
    monkeypatch.chdir(study.root)
    with monkeypatch.context() as patch:
        patch.setattr(expand, "tie_to_dvc", lambda: None)
        patch.setattr(expand, "_read_changes", lambda _: expand.Changes(new=[job.stage], gone=[]))
        patch.setattr(expand, "subprocess", second := mock.MagicMock())
        second.Popen().__enter__().wait.return_value = 0
        expand.main()
    shutil.rmtree(study.run(job.name))
    assert train(study, plan, job).uid == before[job.name]
