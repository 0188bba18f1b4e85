"""Upgrading real studies that released versions made: trained, swept, and interrupted in a new seed.

fixtures/format1-study.zip is 0.1's, with its copy of the code. format2-study.zip is 0.2's, and is tuned. They have
DVC's cache and the checkpoint; only git's history, the bundled sample and the reports' pages and figures are left
out. format2-leaks.zip is 0.2's too, on 20 pictures and a copy of each, and has no cache. Never regenerate them.
"""

import json
import re
import zipfile

import pandas as pd
import pytest

from ensemblab import __version__
from ensemblab.config.plan import read_plan
from ensemblab.data.store import read_info
from ensemblab.errors import UserError
from ensemblab.migrate import upgrade
from ensemblab.runs.folder import read_run
from ensemblab.study import Study
from jobs import prepared, tune_and_train
from studies import REPOSITORY, edit_params, run
from test_splits import plain, save, straddling

OFF = {"ENSEMBLAB_MIRROR": "off"}


def unpacked(name, folder):
    with zipfile.ZipFile(REPOSITORY / "tests" / "fixtures" / name) as archive:
        archive.extractall(folder)
    run(study := Study.at(folder), "git", "init")
    return study


@pytest.fixture
def old(tmp_path):
    return unpacked("format1-study.zip", tmp_path / "old study")


def files(study):
    found = (path for path in study.root.rglob("*") if path.is_file())
    return {
        path: path.read_bytes()
        for path in found
        if not {"tmp", "__pycache__", ".git"} & {*path.relative_to(study.root).parts}
    }


def trained(output):
    return re.findall(r"(?m)^(\S+): on ", output)


def test_until_it_is_upgraded_it_runs_its_own_code_and_a_preview_changes_nothing(old):
    before = files(old)
    assert (
        f"{__version__} is installed. This study runs its own copy, 0.1.0" in run(old, "ensemblab", "--version").stdout
    )
    assert "3 runs kept, 0 stale, 3 untrained" in run(old, "ensemblab", "upgrade", "--dry-run").stdout
    assert files(old) == before
    edit_params(old, compare={})
    assert "compare: unknown key" in run(old, "ensemblab", "check", check=False).stdout


def test_an_interrupted_upgrade_is_finished_by_the_next_and_nothing_is_trained_again(old, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    runs = {path: path.read_bytes() for path in old.root.glob("runs/*/*/*/seed1/**/*.*")}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(upgrade, "write_plan", interrupt)
        upgrade.apply(old, upgrade.preview(old), set_aside=False)
    assert "Finish it: ensemblab upgrade" in run(old, "dvc", "repro", check=False).stdout
    assert "3 runs kept" in run(old, "ensemblab", "upgrade").stdout
    assert not (old.root / "pipeline").exists()

    output = run(old, "dvc", "repro", **OFF).stdout
    assert sorted(trained(output)) == [f"toy/cnn/{arm}/seed2" for arm in ("ine-plain", "sgd", "sgd_teacher")]
    assert re.findall(r"(\S+): resuming after epoch", output) == ["toy/cnn/sgd/seed2"]
    assert "ingest@toy" not in re.findall(r"Running stage '(.+)'", output)
    assert {path: path.read_bytes() for path in runs} == runs
    assert "Mixed numerics" not in (old.reports / "index.html").read_text(encoding="utf-8")

    edit_params(old, seeds=[1], ine__heads=1)  # a point of its sweep, which only DVC's cache has
    assert trained(run(old, "dvc", "repro", "aggregate", **OFF).stdout) == []
    record = read_run(old.run("toy/cnn/ine-plain/seed1")).record
    assert (record.format, record.job.settings["heads"], record.job in read_plan(old).jobs) == (1, 1, True)


def test_edits_to_its_copy_of_the_code_stop_the_upgrade_or_are_set_aside(old):
    edits = {
        "pipeline/ensemblab/methods/mine.py": "NEW = 1\n",
        "dvc.yaml": (old.root / "dvc.yaml").read_text() + "# Mine\n",
    }
    for name, text in edits.items():
        (old.root / name).write_text(text)
    before, found = files(old), upgrade.preview(old)
    with pytest.raises(UserError, match=r"you edited: dvc\.yaml, pipeline/ensemblab/methods/mine\.py"):
        upgrade.apply(old, found, set_aside=False)
    assert files(old) == before
    upgrade.apply(old, found, set_aside=True)
    assert {name: (old.root / "edits" / name).read_text() for name in edits} == edits


def test_the_preview_says_why_a_run_goes_stale(old):
    record = json.loads((path := old.run("toy/cnn/sgd_teacher/seed1") / "run.json").read_bytes())
    path.write_text(json.dumps(record | {"inputs": record["inputs"] | {"code": "edited"}}))
    (old.root / ".dvc" / "cache").rename(old.root / "elsewhere")
    edit_params(old, ine__rates={"sgd_teacher": 0.05, "sgd": 0.01})
    assert upgrade.preview(old).stale == {
        "toy/cnn/sgd/seed1": "params.yaml has changed since it trained",
        "toy/cnn/sgd_teacher/seed1": "it was trained by edited code",
        "toy/cnn/ine-plain/seed1": "its teacher is stale",
    }


def test_a_tuned_study_of_format_2_keeps_its_runs_trials_choices_sweep_and_checkpoint(tmp_path):
    study = unpacked("format2-study.zip", tmp_path / "old study")
    before = {path.parent: read_run(path.parent).record.uid for path in study.root.glob("[rt]*/*/*/*/*/run.json")}
    chosen = {arm: choice["winner"] for arm, choice in json.loads(study.choices.read_bytes()).items()}
    assert any(chosen.values())
    refused = run(study, "python", "-m", "stages.train", "toy/cnn/sgd/seed2", check=False).stdout
    assert "pinned to ensemblab 0.2.0" in refused
    found = upgrade.preview(study)
    assert (len(found.kept), found.trials, found.stale, found.edits) == (3, 7, {}, [])
    upgrade.apply(study, found, set_aside=False)
    assert not (study.root / "stages" / "expand.py").exists()

    output = run(study, "dvc", "repro", "aggregate", **OFF).stdout
    assert sorted(trained(output)) == [f"toy/cnn/{arm}/seed2" for arm in ("ine-plain", "sgd", "sgd_teacher")]
    assert re.findall(r"(\S+): resuming after epoch", output) == ["toy/cnn/sgd/seed2"]
    assert {folder: read_run(folder).record.uid for folder in before} == before
    assert {arm: choice["winner"] for arm, choice in json.loads(study.choices.read_bytes()).items()} == chosen
    assert not re.search(r"(?m)^  (tune|baseline|expand)", (study.root / "dvc.lock").read_text())

    written = study.params.read_bytes()
    upgrade.apply(study, upgrade.preview(study), set_aside=False)
    assert study.params.read_bytes() == written
    edit_params(study, seeds=[1], ine__heads=1)  # a point of its sweep, which only DVC's cache has
    assert tune_and_train(study)[1] == []


def test_a_study_whose_splits_leak_keeps_them_and_is_told_so(tmp_path):
    def splits():
        prepared(study)
        table = pd.read_csv(study.data("own") / "about" / "splits.csv")
        return dict(zip(table.path, table.split, strict=True))

    study = unpacked("format2-leaks.zip", tmp_path / "old study")
    stored, found = read_info(study.data("own")).fingerprint, upgrade.preview(study)
    assert "keeps the splits of own, WHICH LEAK" in found.describe()
    upgrade.apply(study, found, set_aside=False)
    before = splits()
    assert (read_info(study.data("own")).fingerprint, tune_and_train(study)[1]) == (stored, [])
    assert straddling(before) > 0
    save(study.root / "photos", plain(range(20, 23)))
    assert before.items() < splits().items()
    edit_params(study, own_datasets__own__split_seed=1)
    assert straddling(splits()) == 0


def test_an_upgrade_without_the_images_names_them_and_changes_nothing(tmp_path):
    study = unpacked("format2-leaks.zip", tmp_path / "old study")
    (study.root / "photos").rename(tmp_path / "unmounted")
    before = files(study)
    with pytest.raises(UserError, match="photos"):
        upgrade.preview(study)
    assert files(study) == before
