"""A data stage never costs a user an image, and is not recorded if its inputs changed under it."""

import os

import pytest

from ensemblab.config.specs import DataSpec
from ensemblab.data.store import read_info
from ensemblab.errors import UserError
from ensemblab.plan.load import load_params, read_yaml
from ensemblab.sources import prepare, watch
from ensemblab.study import StageFolders, Study
from studies import REPOSITORY, as_yaml, edit_params, make_study, run, tiny_params
from test_sources_dvc import data_study, repro
from test_sources_photos import paint

IMAGES = {f"{'ab'[shade % 2]}/{shade}.png": shade for shade in range(6)}
INSIDE = ["plan/photos", "links/toy/photos", "runs/photos", "reports/figures/photos", "data/toy/arrays/photos"]


def reach(photos, way, beside):
    """A path, outside the study unless `way` is direct, that leads to the images in `photos`."""
    beside.mkdir()
    if way == "csv":
        (beside / "list.csv").write_text("path,label\n" + "".join(f"{photos / name},{name[0]}\n" for name in IMAGES))
        return beside / "list.csv"
    for name in {"link": ["all"], "class links": ["a", "b"], "file links": IMAGES}.get(way, []):
        (beside / name).parent.mkdir(exist_ok=True)
        (beside / name).symlink_to(photos if name == "all" else photos / name)
    return {"direct": photos, "link": beside / "all"}.get(way, beside)


@pytest.mark.parametrize("way", ["direct", "link", "class links", "file links", "csv"])
@pytest.mark.parametrize("inside", INSIDE)
def test_images_inside_an_output_are_refused_however_they_are_reached(tmp_path, inside, way):
    study = Study.at(tmp_path / "study")
    paint(study.root / inside, IMAGES)
    spec = DataSpec(name="toy", path=str(reach(study.root / inside, way, tmp_path / "beside")))
    for stage in (watch.link_images, prepare.prepare):
        with pytest.raises(UserError, match="which the study's stages overwrite"):
            stage(spec, study)
    assert all((study.root / inside / name).is_file() for name in IMAGES)


@pytest.mark.parametrize("path", [*INSIDE, "data", "data/toy", "data/raw", "data/toy/originals"])
def test_check_refuses_a_path_in_or_round_an_output_and_no_other(tmp_path, path):
    paint(tmp_path / path, IMAGES)
    (tmp_path / "params.yaml").write_text(as_yaml(tiny_params(path)))
    if path.endswith(("raw", "originals")):
        assert load_params(Study.at(tmp_path)).own_datasets["toy"].path == path
    else:
        with pytest.raises(UserError, match=f"own_datasets.toy.path: {path} is (inside|where)"):
            load_params(Study.at(tmp_path))


def test_every_output_in_dvc_yaml_is_guarded(tmp_path):
    (tmp_path / "data" / "${key}").mkdir(parents=True)
    stages = [stage.get("do", stage) for stage in read_yaml(REPOSITORY / "dvc.yaml")["stages"].values()]
    outs = [out if isinstance(out, str) else next(iter(out)) for stage in stages for out in stage.get("outs", ())]
    unguarded = [out for out in outs if not StageFolders(Study.at(tmp_path)).holding(tmp_path / out)]
    assert unguarded == []


@pytest.mark.parametrize(("inside", "way"), [("plan/photos", "direct"), ("links/toy/photos", "csv")])
def test_dvc_deletes_no_image_before_the_refusal(tmp_path, inside, way):
    photos = tmp_path / "study" / inside
    study = make_study(tmp_path / "study", tiny_params(reach(photos, way, tmp_path / "beside")))
    paint(photos, IMAGES)
    assert "which the study's stages overwrite" in run(study, "dvc", "repro", check=False).stdout
    assert all((photos / name).is_file() for name in IMAGES)


CHANGES = {
    "class added": lambda photos, study: paint(photos, {"c/9.png": 9}),
    "image edited": lambda photos, study: paint(photos, {"a/0.png": 99}),
    "image removed": lambda photos, study: (photos / "a/0.png").unlink(),
    "spec edited": lambda photos, study: study.data_spec("toy").write_text("{ }"),
    "table edited": lambda photos, study: (photos.parent / "beside/list.csv").write_text("path,label\n"),
}


@pytest.mark.parametrize(("module", "stage"), [(watch, "link_images"), (prepare, "prepare")])
@pytest.mark.parametrize(
    ("way", "change"),
    [("direct", change) for change in list(CHANGES)[:-1]] + [("csv", change) for change in list(CHANGES)[1:]],
)
def test_a_stage_fails_if_its_source_or_spec_changes_while_it_runs(tmp_path, monkeypatch, module, stage, way, change):
    study, photos = Study.at(tmp_path / "study"), tmp_path / "photos"
    paint(photos, IMAGES)
    spec = DataSpec(name="toy", path=str(reach(photos, way, tmp_path / "beside")), size=8)
    study.data_spec("toy").parent.mkdir(parents=True)
    study.data_spec("toy").write_text(spec.model_dump_json())
    check = module.Watch.require_unchanged
    monkeypatch.setattr(module.Watch, "require_unchanged", lambda self: (CHANGES[change](photos, study), check(self)))
    with pytest.raises(UserError, match="changed while the stage ran"):
        getattr(module, stage)(spec, study)
    assert not (study.data("toy") / "arrays").exists()


def test_dvc_does_not_record_a_class_that_arrives_while_ingest_runs(tmp_path):
    paint(tmp_path / "photos", IMAGES)
    paint(tmp_path / "late", {"7.png": 7, "8.png": 8})
    study = data_study(tmp_path / "study", tmp_path / "photos")
    # Every Python process loads this. It moves the class in when ingest first writes to its store.
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook" / "sitecustomize.py").write_text(
        "import os, sys\n"
        f"late, place = {str(tmp_path / 'late')!r}, {str(tmp_path / 'photos' / 'c')!r}\n"
        "def arrive(event, args):\n"
        "    if event == 'open' and str(args[0]).endswith('train_labels.npy') and os.path.exists(late):\n"
        "        os.rename(late, place)\n"
        "sys.addaudithook(arrive)\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path / "hook"), os.environ.get("PYTHONPATH")]))
    failed = run(study, "dvc", "repro", check=False, PYTHONPATH=path)
    assert failed.returncode
    assert "changed while the stage ran" in failed.stdout
    assert "ingest@toy" in repro(study)
    assert read_info(study.data("toy")).classes == ["a", "b", "c"]


def test_an_experiments_checkout_deletes_no_image_in_plan(tmp_path):
    paint(tmp_path / "photos", IMAGES)
    study = data_study(tmp_path / "study", tmp_path / "photos")
    run(study, "dvc", "repro", "plan")
    photos = (tmp_path / "photos").rename(study.plan / "photos")
    edit_params(study, own_datasets__toy__path="plan/photos")
    for key, value in (("user.name", "A"), ("user.email", "a@localhost")):
        run(study, "git", "config", key, value)
    assert "is inside plan/" in run(study, "dvc", "exp", "run", check=False).stdout
    assert all((photos / name).is_file() for name in IMAGES)
