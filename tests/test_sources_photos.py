"""A user's image folders and CSVs. Each test image is one shade of grey, which tells where it ended up."""

import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

from ensemblab.config.specs import DataSpec
from ensemblab.data.store import SPLITS, read_about, read_data
from ensemblab.errors import UserError
from ensemblab.sources.own import Survey, survey
from ensemblab.sources.prepare import prepare
from ensemblab.study import Study


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my photos"


def paint(root, shades):
    for name, shade in shades.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (20 + shade % 7, 16), shade).save(root / name)


def prepared(root, table=None, **settings):
    """Each split as {shade: class name}, and the data set's folder."""
    if table is not None:
        (root / "list.csv").write_bytes(table.encode())
    path = root if table is None else root / "list.csv"
    study = Study.at(root.parent / "study")
    prepare(DataSpec(name="own", path=str(path), **{"size": 8, "validation": 0.0, **settings}), study)
    data = read_data(study.data("own"))
    splits = {}
    for name in SPLITS:
        split = getattr(data, name)
        pairs = zip(split.images, split.labels, strict=True)
        splits[name] = {int(image[0, 0, 0]): data.info.classes[label] for image, label in pairs}
    return splits, study.data("own")


@pytest.mark.parametrize(
    "names", [("train", "val", "test"), ("Train", "VALID", "Test"), ("TRAIN", "validation", "test")]
)
def test_split_folders_are_kept_and_a_class_missing_from_test_shifts_nothing(root, names):
    train, val, test = names
    paint(
        root, {f"{train}/ant/1.png": 1, f"{train}/bee/deep/er/2.PNG": 2, f"{val}/ant/3.bmp": 3, f"{test}/bee/4.png": 4}
    )
    splits, folder = prepared(root, validation=0.5, size=None)
    assert splits == {"train": {1: "ant", 2: "bee"}, "val": {3: "ant"}, "test": {4: "bee"}}
    assert read_data(folder).info.shape == (128, 128, 3)
    assert read_about(folder).class_counts == {"train": [1, 1], "val": [1, 0], "test": [0, 1]}
    assert read_about(folder).test_names == [f"{test}/bee/4.png"]


def test_a_folder_of_classes_is_split_and_a_lone_image_stays_in_training(root):
    paint(root, {f"{'ab'[shade % 2]}/{shade}.png": shade for shade in range(20)} | {"rare/only.png": 99})
    splits, _ = prepared(root, test=0.2, validation=0.25)
    assert sorted(splits["test"].values()) == sorted(splits["val"].values()) == ["a", "a", "b", "b"]
    assert splits["train"][99] == "rare"
    assert sorted([*splits["train"], *splits["val"], *splits["test"]]) == [*range(20), 99]


def test_a_class_spelled_the_macos_way_is_the_same_class(root):
    paint(root, {"train/caf\u00e9/1.png": 1, "train/tea/2.png": 2, "test/cafe\u0301/3.png": 3})
    assert prepared(root)[0]["test"] == {3: "caf\u00e9"}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train/a/1.png", "train/b/2.png", "test/zebra/3.png"], "test images but no training images: `zebra`"),
        (["train/a/1.png", "train/b/2.png", "test/a/3.png", "test/4.png"], "no class: test/4.png"),
        (["a/1.png", "b/2.png", "3.png"], "no class: 3.png"),
        (["test/a/1.png", "test/b/2.png"], "no train/"),
        (["train/a/1.png", "val/a/2.png", "valid/a/3.png"], "two folders for one split"),
        (["a/1.png", "a/2.png"], "at least 2 classes"),
        (["a/1.png", "b/2.png"], "each has a single image"),
        ([".hidden/1.png"], "no images"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_says_why(root, names, cause):
    paint(root, {name: shade for shade, name in enumerate(names)})
    with pytest.raises(UserError, match=cause):
        prepared(root)


def test_what_is_passed_over_or_looks_like_a_slip_gets_a_warning(root, tmp_path, capsys):
    paint(root, {"train/cat/1.png": 1, "train/Cat /2.png": 2, "test/cat/3.png": 3, "eval/cat/4.png": 4})
    paint(tmp_path / "elsewhere", {"5.png": 5})
    (root / "train" / "dog").symlink_to(tmp_path / "elsewhere")
    assert prepared(root)[0]["train"][5] == "dog"
    warnings = capsys.readouterr().err
    for text in ("these are not: eval", "'cat' = 'Cat '", "miss changes in train/dog", "no test images: dog"):
        assert text in warnings


def test_every_unreadable_file_is_listed_at_once_and_can_be_skipped(root):
    paint(root, {"train/a/1.png": 1, "train/a/2.png": 2, "train/b/3.png": 3, "test/a/4.png": 4, "test/b/5.png": 5})
    (root / "train/a/1.png").write_bytes(b"")
    (root / "test/a/4.png").write_bytes((root / "test/a/4.png").read_bytes()[:45])
    with pytest.raises(UserError, match=r"(?s)2 of 5 images.*4\.png.*1\.png.*own_datasets\.own\.skip_unreadable"):
        prepared(root)
    assert not list((root.parent / "study/data/own").iterdir())
    splits, folder = prepared(root, skip_unreadable=True)
    assert splits == {"train": {2: "a", 3: "b"}, "val": {}, "test": {5: "b"}}
    assert read_about(folder).skipped == ["test/a/4.png", "train/a/1.png"]
    assert read_about(folder).test_names == ["test/b/5.png"]


def test_skipping_may_not_leave_a_tested_class_untrained(root):
    paint(root, {"train/a/1.png": 1, "train/b/2.png": 2, "train/c/3.png": 3, "test/c/4.png": 4})
    (root / "train/c/3.png").write_bytes(b"")
    with pytest.raises(UserError, match="no training images: `c`"):
        prepared(root, skip_unreadable=True)


def test_too_little_disk_is_a_message_before_anything_is_written(root, monkeypatch):
    paint(root, {"train/a/1.png": 1, "train/b/2.png": 2, "test/a/3.png": 3})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    with pytest.raises(UserError, match=r"need 0\.1\d GB .* has 0\.10 GB free"):
        prepared(root, size=4096)


def test_a_csvs_groups_stay_together_in_whatever_order_its_rows_are(root):
    paint(root, {f"{shade}.png": shade for shade in range(60)})
    rows = [f"{shade}.png,{(2, 10)[shade % 2]},patient {shade // 6}" for shade in range(60)]
    splits, folder = prepared(root, "\n".join(["path,label,group", *rows]), test=0.2, validation=0.25)
    assert [len(splits[split]) for split in SPLITS] == [36, 12, 12]
    assert [len({shade // 6 for shade in splits[split]}) for split in SPLITS] == [6, 2, 2]
    assert len(set(zip(read_about(folder).test_groups, (shade // 6 for shade in splits["test"]), strict=True))) == 2
    assert len(set(read_about(folder).test_groups)) == 2
    assert read_data(folder).info.classes == ["2", "10"]
    assert prepared(root, "\n".join(["path,label,group", *rows[::-1]]), test=0.2, validation=0.25)[0] == splits


def test_a_survey_needs_only_headers(root):
    paint(root, {"train/a/1.png": 1, "train/a/2.png": 2, "train/b/3.png": 3, "test/a/4.png": 4})
    for path in root.rglob("*.png"):
        path.write_bytes(path.read_bytes()[:45])
    assert survey(root) == Survey("folder", train_images=3, classes=2, side=16, channels=3)


def test_train_beside_bus_is_a_class(root):
    paint(root, {f"{kind}/{n}.png": 10 * n + len(kind) for kind in ("bus", "train") for n in range(5)})
    assert set(prepared(root)[0]["train"].values()) == {"bus", "train"}


def test_pictures_in_a_format_that_is_not_read_get_a_warning(root, capsys):
    paint(root, {f"{kind}/{n}.png": 10 * n + len(kind) for kind in ("a", "bb") for n in range(5)} | {"c/1.tga": 99})
    prepared(root)
    assert "no known image extension, and are not read: c/1.tga" in capsys.readouterr().err.replace("'", "")
