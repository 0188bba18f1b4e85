import subprocess
import sys
import zipfile

import pandas as pd
import pytest

from ensemblab import __version__
from ensemblab.cli.studies import check, init
from ensemblab.errors import UserError
from ensemblab.plan.load import read_yaml
from ensemblab.report.build import build_report
from ensemblab.studies.scaffold import presets
from ensemblab.study import Study
from jobs import train_all
from studies import REPOSITORY, edit_params, run, write_npz

TINY = {
    "ine-cifar": ({"arch": "wrn28x10", "args": {"depth": 10, "width": 1}}, ["accuracy", "time"], ["kl"]),
    "ine-ablations": ({"arch": "small-cnn", "args": {"width": 8}}, ["accuracy"], ["heads"]),
    "ste": ({"arch": "mlp", "args": {"width": 16}}, ["ste", "parameters"], []),
    "ine-transfer": ({"arch": "small-cnn", "args": {"width": 4}, "weights": "random"}, ["transfer"], []),
}


@pytest.mark.parametrize("preset", TINY)
def test_a_shrunken_preset_runs_to_a_report_that_says_it_is_a_trial(preset, tmp_path):
    network, tables, figures = TINY[preset]
    init(tmp_path / "study", preset, write_npz(tmp_path / "toy.npz"))
    study = Study.at(tmp_path / "study")
    params = read_yaml(study.params)
    (family,) = (name for name in ("ine", "ste", "transfer") if params[name]["models"])
    kept = params[family]["models"][0]
    edit_params(study, trial={"epochs": 3, "images": 32}, seeds=[1], own_datasets__toy__size=12)
    edit_params(study, **{f"models__{kept}": network, f"{family}__models": [kept]})
    plan = train_all(study)
    build_report(study, plan)
    results = pd.read_csv(study.reports / "runs.csv", keep_default_na=False)
    assert set(results.variant) == {"", *params[family].get("variants", {})}
    assert set(results.epochs) == {3}
    for name in [*(f"tables/{table}.tex" for table in tables), *(f"figures/{figure}.pdf" for figure in figures)]:
        assert (study.reports / name).exists(), name
    for table in (study.reports / "tables").iterdir():
        assert "trial" in table.read_text(encoding="utf-8").lower(), table.name


def test_check_lists_a_full_size_preset_without_training(tmp_path, monkeypatch, capsys):
    init(tmp_path / "study", "ine-cifar")
    monkeypatch.chdir(tmp_path / "study")
    check()
    assert "240 jobs, 30,550 epochs. Stale: 240 jobs, 30,550 epochs." in capsys.readouterr().out
    assert not (tmp_path / "study" / "runs").exists()


def test_check_estimates_time_and_warns_of_data_that_experiments_cannot_see(copied, monkeypatch, capsys):
    study, _ = copied
    write_npz(study.root / "local.npz")
    edit_params(study, own_datasets__toy__path="local.npz", ine__models=[], ste__models=[], skip=["ine_l2sp"])
    monkeypatch.chdir(study.root)
    check(time=True)
    output = capsys.readouterr()
    assert "min of training here" in output.out
    assert "own_datasets.toy.path is relative" in output.err


def test_init_refuses_a_folder_in_use_and_an_unknown_preset(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not an empty folder"):
        init(tmp_path)
    with pytest.raises(UserError, match="ine-cifar"):
        init(tmp_path / "new", "cifar")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_wheel_is_one_package_that_makes_a_working_study_without_a_git_identity(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist()} == {"ensemblab", f"ensemblab-{__version__}.dist-info"}
        assert "ensemblab/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    outside = {"PYTHONPATH": str(tmp_path / "site"), "HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1"}
    assert run(Study.at(tmp_path), "ensemblab", "--version", **outside).stdout == f"ensemblab {__version__}\n"
    run(Study.at(tmp_path), "ensemblab", "init", "a study", **outside)
    study = Study.at(tmp_path / "a study")
    assert sum(len(path.read_bytes().splitlines()) for path in study.root.rglob("*.py")) < 50
    assert study.params.read_bytes() == presets()["default"].read_bytes()
    assert run(study, "git", "status", "--porcelain").stdout == ""
    assert "1,000 training" in run(study, "dvc", "repro", "download", **outside).stdout
