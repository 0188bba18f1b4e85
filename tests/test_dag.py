"""What the real DVC runs and trains after each kind of edit. Each test has its own copy of one trained study."""

import csv
import json
import re
import shlex
import shutil
import subprocess

import pytest

from ensemblab.config.catalog import PHASES
from ensemblab.errors import UserError
from ensemblab.plan.load import read_yaml
from ensemblab.report.build import build_report
from ensemblab.runs.folder import read_run
from ensemblab.stages.plan import plan_study
from ensemblab.study import Study
from ensemblab.tracking.store import open_store
from jobs import prepared, train_all
from studies import REPOSITORY, as_yaml, edit_params, environment, make_study, run, tiny_params, write_npz
from test_store import SGD, STUDENT, TEACHER, trained_in, uids

OFF = {"ENSEMBLAB_MIRROR": "off"}


def params(data):
    found = tiny_params(data, skip=["swa", "fge"])
    return {key: value for key, value in found.items() if key not in ("ste", "transfer")}


def repro(study, *targets):
    """The stages that ran, and the jobs that trained."""
    output = run(study, "dvc", "repro", *targets, **OFF).stdout
    return re.findall(r"Running stage '(.+)'", output), trained_in(output)


def rows(study):
    with (study.reports / "runs.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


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
    output = run(study, "dvc", "repro", HOME=str(folder)).stdout
    assert trained_in(output.partition("Running stage 'ine'")[0]) == [STUDENT, SGD, TEACHER]  # on one pool
    commit(study)
    return study


@pytest.fixture
def study(original, tmp_path):
    clutter = shutil.ignore_patterns("mlflow.db*", "mlartifacts")
    return Study.at(shutil.copytree(original.root, tmp_path / "my study", symlinks=True, ignore=clutter))


def curves(study):
    """The epochs that MLflow has for each of the study's runs."""
    store = open_store(study)
    found = {name: store.runs().get(read_run(study.run(name)).record.uid) for name in (TEACHER, STUDENT)}
    assert {run.info.status for run in found.values()} == {"FINISHED"}
    history = store.client.get_metric_history
    return {name: [point.step for point in history(run.info.run_id, "seconds")] for name, run in found.items()}


def test_a_second_repro_runs_nothing_and_dvc_and_mlflow_have_the_results(original):
    assert {row["method"] for row in rows(original)} == {"sgd", "ine"}
    assert repro(original) == ([], [])
    assert curves(original) == {TEACHER: [1, 2, 3], STUDENT: [4, 5]}
    assert max(map(len, run(original, "dvc", "metrics", "show").stdout.splitlines())) < 110
    shown = run(original, "dvc", "metrics", "show", "--json", "reports/summary.json").stdout
    metrics = json.loads(shown)[""]["data"]["reports/summary.json"]
    assert metrics["data"]["toy"]["cnn"]["sgd"]["accuracy"] == float(rows(original)[0]["accuracy"])
    assert tuple(name for name in read_yaml(original.root / "dvc.yaml")["stages"] if name in PHASES) == PHASES


def test_a_serial_run_from_scratch_gives_identical_logits_and_tables(original, tmp_path):
    again = make_study(tmp_path / "again", params(write_npz(tmp_path / "toy.npz")))
    build_report(again, plan := train_all(again))
    same = [f"runs/{job.name}/logits.safetensors" for job in plan.jobs]
    for name in [*same, "reports/tables/accuracy.md", "reports/summary.json"]:
        assert (again.root / name).read_bytes() == (original.root / name).read_bytes(), name


def test_a_target_trains_only_what_it_needs_and_an_older_commit_with_a_new_arm_only_that_arm(study):
    before = uids(study)
    edit_params(study, seeds=[1, 7], ine__heads=4)
    assert repro(study, "teacher") == (["plan", "teacher"], ["toy/cnn/sgd/seed7", "toy/cnn/sgd_teacher/seed7"])
    assert repro(study, "aggregate") == (["ine", "aggregate"], [STUDENT, "toy/cnn/ine-plain/seed7"])
    run(study, "git", "checkout", ".")
    shutil.rmtree(study.root / ".dvc/cache/runs")  # so it is the store that spares them
    edit_params(study, skip=["swa"])
    assert repro(study, "aggregate")[1] == ["toy/cnn/fge/seed1"]
    assert uids(study).items() > before.items()
    assert not study.run("toy/cnn/sgd/seed7").exists()


def test_a_forced_phase_trains_nothing_and_a_forced_run_only_itself(study):
    before = uids(study)
    assert repro(study, "--force", "--single-item", "teacher") == (["teacher"], [])
    assert trained_in(run(study, "ensemblab", "run", "--force", SGD, "--threads", "2", **OFF).stdout) == [SGD]
    assert {name for name, uid in uids(study).items() if uid != before[name]} == {SGD}
    assert read_run(study.run(SGD)).record.environment.threads == 2
    assert run(study, "dvc", "status", "--json").stdout.strip() == "{}"


def test_a_colleague_gets_everything_without_training_and_adds_a_seed(study, tmp_path):
    """By the manual's commands, with git set to convert line endings."""
    page = (REPOSITORY / "docs/parallel.md").read_text().partition("## Sharing results")[2]
    share, fetch = re.findall(r"(?s)```sh\n(.*?)```", page)
    (settings := tmp_path / "gitconfig").write_text("[core]\nautocrlf = true\n[user]\nname = A\nemail = a@localhost\n")
    run(study, "git", "clone", "--bare", ".", tmp_path / "origin")
    run(study, "git", "remote", "add", "origin", tmp_path / "origin")
    run(study, "git", "push", "--set-upstream", "origin", "HEAD")
    run(study, "sh", "-ec", share.replace("/mnt/team", str(tmp_path)), GIT_CONFIG_GLOBAL=str(settings))
    done = run(Study.at(tmp_path), "sh", "-ec", fetch.replace("URL", "origin"), GIT_CONFIG_GLOBAL=str(settings))
    assert "stages.train" not in done.stdout
    clone = Study.at(tmp_path / "study")
    assert (clone.reports / "runs.csv").read_bytes() == (study.reports / "runs.csv").read_bytes()
    assert curves(clone) == {TEACHER: [1, 2, 3], STUDENT: [4, 5]}

    shutil.rmtree(clone.root / "runs")  # so once DVC has deleted the phase's output, only its cache has these runs
    assert repro(clone, "--force", "--single-item", "teacher") == (["teacher"], [])
    edit_params(clone, seeds=[1, 2])
    assert repro(clone, "aggregate")[1] == [name.replace("seed1", "seed2") for name in (STUDENT, SGD, TEACHER)]
    assert uids(clone).items() > uids(study).items()


def test_two_queued_experiments_that_start_together_train_their_new_teacher_once(study):
    for heads in (1, 4):
        run(
            study,
            "dvc",
            "exp",
            "run",
            "--queue",
            "--name",
            f"m{heads}",
            "-S",
            "ine.alpha=0.8",
            "-S",
            f"ine.heads={heads}",
            "ine",
        )
    run(study, "dvc", "exp", "run", "--run-all", "--jobs", "2", **OFF)
    logs = "".join(path.read_text() for path in study.state.glob("logs/**/*.log"))
    assert trained_in(logs) == [*[STUDENT] * 3, SGD, *[TEACHER] * 2]  # with the study's own three
    stored = [read_run(folder).record for folder in study.state.glob("store/*ine-plain*")]
    assert {(each.environment.dvc_experiment, each.job.settings["heads"]) for each in stored} == {
        (None, 2),
        ("m1", 1),
        ("m4", 4),
    }


def test_the_manuals_method_runs_as_printed_in_a_study_whose_sections_it_replaces(study):
    page = (REPOSITORY / "docs" / "own-method.md").read_text(encoding="utf-8")
    code, section, commands = (re.search(rf"(?s)```{kind}\n(.*?)```", page)[1] for kind in ("python", "yaml", "sh"))
    (study.methods / "mine.py").write_text(code)
    kept = {key: value for key, value in read_yaml(study.params).items() if key not in ("ine", "skip")}
    study.params.write_text(as_yaml(kept | {"own_datasets": {"fashion": kept["own_datasets"]["toy"]}}) + section)
    for command in commands.splitlines():
        run(study, *shlex.split(command), **OFF)
    assert [(row["arm"], row["method"]) for row in rows(study)] == [("plain", "plain"), ("mine", "mine:Smoothed")]
    assert (study.root / "model" / "model.pt2").exists()
    assert len(list(study.state.glob("store/toy.*"))) == 3


def test_check_sees_that_the_images_have_changed(study, tmp_path):
    from ensemblab.config.plan import read_plan
    from ensemblab.schedule.status import stale_jobs

    assert stale_jobs(study, plan := read_plan(study)) == []
    (study.root / "dvc.lock").write_text(
        re.sub(r"(toy\.npz\n.*\n +md5: )\w", r"\1x", (study.root / "dvc.lock").read_text())
    )
    assert len(stale_jobs(study, plan)) == 3


def test_a_typo_fails_in_the_plan_with_a_short_message_and_loses_no_run(study):
    edit_params(study, ine__haeds=4)
    done = run(study, "dvc", "repro", check=False)
    assert done.returncode != 0
    assert "Did you mean `heads`?" in done.stdout
    assert "Traceback" not in done.stdout
    assert (study.run(STUDENT) / "run.json").exists()


def test_a_plan_whose_parameters_changed_under_it_is_not_recorded(study):
    edit = f"open({str(study.params)!r}, 'a').write('title: Edited\\n')"
    (study.methods / "mine.py").write_text(f"from ensemblab import Method\nclass A(Method): pass\n{edit}")
    edit_params(study, compare={"datasets": ["toy"], "models": ["cnn"], "arms": {"a": {"method": "mine:A"}}})
    with pytest.raises(UserError, match="changed while the plan was being made"):
        plan_study(study)


def test_another_versions_numerics_stop_the_plan(study):
    study.pin.write_text(study.pin.read_text().replace('"loop": "1"', '"loop": "0"'))
    with pytest.raises(UserError, match=r"other numerics for loop.*ensemblab upgrade"):
        plan_study(study)


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_the_jobs_stop_when_the_dvc_that_started_them_is_killed(study, shell):
    edit_params(study, models__cnn__epochs=100_000)
    prepared(study)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = ["dvc", "repro", "--single-item", "teacher"]
    with subprocess.Popen(command, cwd=study.root, env=environment(**OFF, SHELL=shell), **options) as dvc:
        next(line for line in dvc.stdout if ": on " in line)
        dvc.kill()
        output = dvc.communicate(timeout=120)[0]  # which ends only when the workers have
    assert output.strip().endswith("Stopped. Run the same command again to go on from the last checkpoint.")
    assert "Traceback" not in output
