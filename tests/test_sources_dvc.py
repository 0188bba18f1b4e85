"""The real DVC notices a change to any image that a CSV lists, and leaves the images alone."""

import re
import shutil

import pytest
from PIL import Image

from ensemblab.data.store import read_info
from ensemblab.plan.load import read_yaml
from ensemblab.study import Study
from studies import as_yaml, make_study, run, tiny_params


def list_images(table, shades):
    table.write_text("path,label\n" + "".join(f"img/{shade}.png,{'ab'[shade % 2]}\n" for shade in shades))


def repro(study):
    return re.findall(r"Running stage '(.+)'", run(study, "dvc", "repro").stdout)


def data_study(folder, path):
    """A study whose DAG ends at the data, so that nothing is trained."""
    study = make_study(folder, tiny_params(path))
    dag = read_yaml(folder / "dvc.yaml")
    stages = {name: dag["stages"][name] for name in ("plan", "link", "ingest")}
    (folder / "dvc.yaml").write_text(as_yaml({"stages": stages}))
    return study


@pytest.fixture
def table(tmp_path):
    (tmp_path / "photos" / "img").mkdir(parents=True)
    for shade in range(12):
        Image.new("L", (8, 8), shade).save(tmp_path / "photos" / "img" / f"{shade}.png")
    list_images(tmp_path / "photos" / "list.csv", range(11))
    return tmp_path / "photos" / "list.csv"


def test_changing_removing_or_adding_a_listed_image_prepares_the_data_again(tmp_path, table):
    data_study(tmp_path / "first", "../photos/list.csv")
    repro(Study.at(tmp_path / "first"))
    (tmp_path / "moved").mkdir()
    table = table.parent.rename(tmp_path / "moved" / "photos") / table.name
    study = Study.at((tmp_path / "first").rename(tmp_path / "moved" / "study"))
    before = read_info(study.data("toy"))
    Image.new("L", (8, 8), 111).save(table.parent / "img" / "11.png")  # not listed
    run(study, "dvc", "status", "--quiet")

    Image.new("L", (8, 8), 200).save(table.parent / "img" / "0.png")
    assert repro(study) == ["link@toy", "ingest@toy"]
    assert read_info(study.data("toy")).fingerprint != before.fingerprint

    (table.parent / "img" / "3.png").unlink()
    failed = run(study, "dvc", "repro", check=False)
    assert failed.returncode
    assert re.search(r"No such file.*CSV line 5 lists 3\.png", failed.stdout)

    list_images(table, [*range(3), *range(5, 12)])
    assert repro(study) == ["link@toy", "ingest@toy"]
    assert sum(read_info(study.data("toy")).counts.values()) == 10


def test_experiments_and_clones_reuse_the_prepared_data_and_never_touch_the_images(tmp_path, table):
    def stamps():
        return {path: (path.stat().st_mode, path.stat().st_ctime_ns) for path in table.parent.rglob("*")}

    before = stamps()
    study = data_study(tmp_path / "study", table)
    for key, value in (("user.name", "A"), ("user.email", "a@localhost")):
        run(study, "git", "config", key, value)
    run(study, "dvc", "remote", "add", "--default", "shelf", tmp_path / "remote")
    repro(study)
    run(study, "git", "add", "--all")
    run(study, "git", "commit", "--message", "Prepare")
    assert not run(study, "git", "ls-files", "links").stdout

    trial = run(study, "dvc", "exp", "run", "--temp", "-S", "ine.heads=4").stdout
    assert "Stage 'ingest@toy' didn't change" in trial

    run(study, "dvc", "push")
    run(study, "git", "clone", ".", tmp_path / "clone")
    shutil.rmtree(study.root)
    clone = Study.at(tmp_path / "clone")
    run(clone, "dvc", "pull")
    assert repro(clone) == ["link@toy"]
    assert stamps() == before
