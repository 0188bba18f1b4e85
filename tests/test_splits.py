"""Related images share a split, and adding images moves no old one. A file's name says which picture it shows."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageOps

from ensemblab.config.specs import DataSpec
from ensemblab.data.store import SPLITS, read_about, read_data, read_info
from ensemblab.data.subsets import read_fold, without_test
from ensemblab.errors import UserError
from ensemblab.sources.prepare import SAMPLE, prepare
from ensemblab.study import Study


def picture(number, side=64):
    """Blotches of all sizes, as in a photo."""
    rng = np.random.default_rng(number)
    layers = (Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize((side, side)) for n in (3, 8, 20))
    return Image.fromarray(np.average([np.asarray(x) for x in layers], 0, [3, 2, 1]).astype(np.uint8))


def noisy(image, seed, deviation=3):
    noise = np.random.default_rng(seed).normal(0, deviation, np.shape(image))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def save(root, images):
    for name, image in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)
    return root


def plain(numbers, folder=""):
    return {f"{folder}{'ab'[n % 2]}/p{n}.png": picture(n) for n in numbers}


def copies(root):
    return save(root, {f"{'ab'[n % 2]}/p{n}{end}.png": picture(n) for n in range(100) for end in ("", " - Copy")})


def smaller(root):
    small = {f"{'ab'[n % 2]}/small p{n}.jpg": picture(n).resize((32, 32)) for n in range(100)}
    return save(root, plain(range(100)) | small)


def augmented(root, name="{label}/p{n}_jpg.rf.{hash:032x}.jpg", last=lambda image: image.rotate(15)):
    ways = (lambda image: image, ImageOps.mirror, lambda image: ImageEnhance.Brightness(image).enhance(1.3), last)
    images = {
        name.format(label="ab"[n % 2], n=n, hash=7919 * n + way): change(picture(n))
        for n in range(50)
        for way, change in enumerate(ways)
    }
    return save(root, images)


def augmented_and_renamed(root):
    return augmented(root, "{label}/{hash} p{n}.jpg", lambda image: image.rotate(90))


def still_clips(root, name="{label}/p{n}/{frame:06}.png"):
    frames = [(n, frame) for n in range(10) for frame in range(20)]
    return save(root, {name.format(label="ab"[n % 2], n=n, frame=f): noisy(picture(n), 99 * n + f) for n, f in frames})


def still_clips_in_one_folder(root):
    return still_clips(root, "{label}/{frame} p{n}.png")


def moving_clips(root):
    frames = [(n, frame) for n in range(10) for frame in range(20)]
    return save(
        root, {f"{'ab'[n % 2]}/p{n}/{f}.png": picture(n, 110).crop((2 * f, 0, 2 * f + 64, 64)) for n, f in frames}
    )


def stretched(root):
    shapes = {".png": (160, 120), " square.jpg": (96, 96)}
    return save(
        root, {f"{'ab'[n % 2]}/p{n}{end}": picture(n).resize(shapes[end]) for n in range(100) for end in shapes}
    )


def many_copies(root):
    names = [(n, f"{'ab'[n % 2]}/p{n} {'x' * copy}.png") for n in range(10) for copy in range(20)]
    return save(root, {name: noisy(picture(n), seed, 6) for seed, (n, name) in enumerate(names)})


def long_clips(root):
    frames = [(n, frame) for n in range(10) for frame in range(40)]
    return save(root, {f"{'ab'[n % 2]}/p{n}/{f}_rgb.png": noisy(picture(n), 99 * n + f, 6) for n, f in frames})


def patients(root, column="patient_id"):
    save(root, {f"p{n // 4}-{n}.png": picture(n) for n in range(160)})
    rows = [f"p{n // 4}-{n}.png,{'ab'[n // 4 % 2]},{n // 4}" for n in range(160)]
    (root / "list.csv").write_text("\n".join([f"path,label,{column}", *rows]))
    return root / "list.csv"


def prepared(source, study, **settings):
    """Each image's split, by its path."""
    study = Study.at(study) if not isinstance(study, Study) else study
    prepare(DataSpec(name="own", path=str(source), **{"size": 32, "fit": "pad", **settings}), study)
    table = pd.read_csv(study.data("own") / "about" / "splits.csv")
    assert list(table) == ["path", "label", "split"]
    return dict(zip(table.path, table.split, strict=True))


def shown(name):
    return re.search(r"p(\d+)", name)[1]


def straddling(splits):
    places = {(shown(name), split) for name, split in splits.items()}
    return len(places) - len(dict(places))


def share(splits, split):
    return list(splits.values()).count(split) / len(splits)


KINDS = [copies, smaller, augmented, augmented_and_renamed, still_clips, still_clips_in_one_folder, moving_clips]
KINDS += [stretched, many_copies, long_clips]


@pytest.mark.parametrize("kind", [*KINDS, patients])
def test_related_images_share_a_split_a_fold_and_a_side_of_tunings_hold_out(tmp_path, kind):
    source, folder = kind(tmp_path / "photos"), tmp_path / "data" / "own"
    splits = prepared(source, tmp_path)
    assert (straddling(splits), set(splits.values())) == (0, {"train", "val", "test"})
    assert share(splits, "test") == pytest.approx(0.2, abs=0.01)
    assert read_about(folder).test_names == [name for name, split in splits.items() if split == "test"]
    assert len(set(read_about(folder).test_groups)) == len(set(map(shown, read_about(folder).test_names)))

    folds = prepared(source, tmp_path, folds=3, validation=0)
    assert (straddling(folds), set(folds.values())) == (0, {"fold 1", "fold 2", "fold 3"})
    assert len(read_fold(folder, 1).test) == list(folds.values()).count("fold 1")
    pool = [name for split in ("train", "test") for name, its in splits.items() if (its == "test") == (split == "test")]
    stored = np.concatenate([read_data(folder).train.images, read_data(folder).test.images])
    pictures = {image.tobytes(): shown(name) for image, name in zip(stored, pool, strict=True)}
    for data in (read_data(folder), read_fold(folder, 1)):
        trial = without_test(data, tmp_path)
        train, val = ({pictures[image.tobytes()] for image in split.images} for split in (trial.train, trial.val))
        assert val
        assert not train & val


@pytest.mark.parametrize("column", ["subject", "case", "lesion_id", "Video", "patient_nbr", "sample_id"])
def test_other_names_for_a_patient_are_groups_too(tmp_path, column):
    assert straddling(prepared(patients(tmp_path / "photos", column), tmp_path, size=8)) == 0


def test_images_without_a_group_are_dealt_singly(tmp_path):
    table = patients(tmp_path / "photos", "group")
    table.write_text(re.sub(r"(?m),[1-3]\d$", ",NA", table.read_text()))
    folds = prepared(table, tmp_path, folds=5, validation=0)
    assert [share(folds, f"fold {fold}") for fold in range(1, 6)] == pytest.approx([0.2] * 5, abs=0.02)


@pytest.mark.parametrize("products", [1, 3])
def test_parts_from_one_line_are_not_taken_for_copies(tmp_path, products):
    def part(n):
        pixels, (y, x) = np.array(picture(n % products)), np.random.default_rng(n).integers(0, 60, 2)
        pixels[y : y + 4, x : x + 4] -= np.uint8(40 * (n % 2))
        return noisy(pixels, n)

    parts = {f"{'ab'[n % 2]}/day{n % 5}/{n}.png": part(n) for n in range(200)}
    splits = prepared(save(tmp_path / "parts", parts), tmp_path)
    assert [share(splits, split) for split in SPLITS] == [0.72, 0.08, 0.2]
    groups = read_about(tmp_path / "data" / "own").test_groups
    assert len(groups) - len(set(groups)) <= 4  # of 40: a few parts have their flaw in the same place


def test_relatives_share_a_split_whatever_their_labels(tmp_path):
    frames = {f"{'ab'[f // 10]}/p{n}_{f:04}.png": noisy(picture(n), 99 * n + f) for n in range(12) for f in range(20)}
    relabelled = {f"{'ba'[n % 2]}/p{n}.jpg": picture(n).resize((48, 48)) for n in range(20, 60)}
    splits = prepared(save(tmp_path / "photos", frames | plain(range(20, 60)) | relabelled), tmp_path)
    assert (straddling(splits), set(splits.values())) == (0, {"train", "val", "test"})


@pytest.mark.parametrize("cameras", [1, 2, 4])
def test_numbered_photos_are_no_clip_and_a_stray_changes_nothing(tmp_path, cameras):
    sample, photos = np.load(SAMPLE), {}
    for label, folder in ((1, "trousers"), (7, "sneakers")):
        for n, pixels in enumerate(sample["train_images"][sample["train_labels"] == label][:200]):
            tint = np.asarray(picture(n % cameras, 28).convert("L")) // 2
            photos[f"{folder}/{'wxyz'[n % cameras]}{n}.png"] = Image.fromarray(pixels // 2 + tint)
    before = prepared(save(tmp_path / "photos", photos), tmp_path)
    after = prepared(save(tmp_path / "photos", {"trousers/stray.png": picture(0)}), tmp_path)
    assert before.items() < after.items()
    assert read_about(tmp_path / "data" / "own").class_counts["test"] == pytest.approx([40, 40], abs=2)
    assert len(set(read_about(tmp_path / "data" / "own").test_groups or range(80))) > 70


def test_black_bars_make_no_images_alike(tmp_path):
    def bright(n):
        return Image.eval(picture(n), lambda value: 190 + value // 4).resize((128, 64 if n % 20 < 2 else 128))

    given = {f"{'test' if n < 40 else 'train'}/{'ab'[n % 2]}/p{n}.png": bright(n) for n in range(200)}
    assert "left out" not in prepared(save(tmp_path / "photos", given), tmp_path).values()


def test_a_given_test_set_stands_and_its_copies_are_left_out_and_listed(tmp_path, capsys):
    given = plain(range(20), "train/") | plain(range(20, 24), "val/") | plain(range(24, 30), "test/")
    extra = {
        "train/a/x.jpg": ("test/a/p24.png", ImageOps.mirror(picture(24))),
        "train/b/y.png": ("val/b/p21.png", picture(21)),
        "val/b/z.jpg": ("test/b/p25.png", picture(25).resize((40, 40))),
        "train/a/w.png": ("test/b/p27.png", picture(27)),
    }
    save(tmp_path / "photos", given | {name: image for name, (_, image) in extra.items()})
    splits = prepared(tmp_path / "photos", tmp_path)
    assert splits == {name: name.split("/")[0] for name in given} | dict.fromkeys(extra, "left out")
    about = read_about(tmp_path / "data" / "own")
    assert {name: why.split()[-1] for name, why in about.left_out.items()} == {k: v[0] for k, v in extra.items()}
    assert about.leaks == about.val_in_train == about.val_in_test == []
    assert "4 images are left out" in capsys.readouterr().err

    save(tmp_path / "photos", {"test/a/new.jpg": picture(0)})
    changes = {"test/a/new.jpg": "test", "train/a/p0.png": "left out"}
    assert prepared(tmp_path / "photos", tmp_path) == splits | changes


def test_a_patient_on_both_sides_of_a_given_split_is_only_tested(tmp_path):
    table = pd.read_csv(path := patients(tmp_path / "photos"))
    table.assign(split=np.where(table.index < 30, "test", "train")).to_csv(path, index=False)
    splits = prepared(path, tmp_path, size=8)
    assert [name for name, split in splits.items() if split == "left out"] == ["p7-30.png", "p7-31.png"]


def test_a_class_whose_training_images_all_copy_the_test_set_is_refused_with_that_cause(tmp_path):
    save(tmp_path / "photos", plain(range(2), "train/") | plain([1], "test/"))
    with pytest.raises(UserError, match=r"(?s)no training images: `b`.*train/b/p1\.png is related to test/b/p1\.png"):
        prepared(tmp_path / "photos", tmp_path)


def test_identical_images_under_two_labels_are_named_and_left_out(tmp_path, capsys):
    splits = prepared(save(tmp_path / "photos", plain(range(20)) | {"b/twin.bmp": picture(4)}), tmp_path)
    assert [name for name, split in splits.items() if split == "left out"] == ["a/p4.png", "b/twin.bmp"]
    assert "a/p4.png has the same pixels, but not the label, of b/twin.bmp" in capsys.readouterr().err
    assert sum(read_info(tmp_path / "data" / "own").counts.values()) == 19


def test_a_benchmark_keeps_its_official_splits_and_has_its_copies_reported(tmp_path, monkeypatch):
    images = np.stack([picture(n % 20, 16) for n in range(24)])
    labels = np.arange(24) % 2
    arrays = {"train_images": images[:20], "train_labels": labels[:20]}
    np.savez(tmp_path / SAMPLE.name, test_images=images[20:], test_labels=labels[20:], **arrays)
    monkeypatch.setattr("ensemblab.sources.prepare.SAMPLE", tmp_path / SAMPLE.name)
    prepare(DataSpec(name="set", source="fashion-sample", validation=0), Study.at(tmp_path))
    assert read_info(tmp_path / "data" / "set").counts == {"train": 20, "val": 0, "test": 4}
    assert read_about(tmp_path / "data" / "set").leaks == [(f"train #{n}", f"test #{n}") for n in range(4)]


@pytest.mark.parametrize("settings", [{}, {"folds": 4}])
def test_adding_removing_renaming_or_editing_images_moves_no_other(tmp_path, settings):
    photos = save(tmp_path / "photos", plain(range(60)))
    before = prepared(photos, tmp_path, **settings)
    for numbers in ([60], [61], [62, 63, 64], range(65, 100)):
        after = prepared(save(photos, plain(numbers)), tmp_path, **settings)
        assert before.items() < after.items()
        before = after
    shares = {f"fold {fold}": 0.23 for fold in (1, 2, 3, 4)} if settings else {"train": 0.72, "test": 0.2}
    assert {split: share(after, split) for split in shares} == pytest.approx(shares, abs=0.015)

    (photos / "a").rename(photos / "c")
    (photos / "b/p1.png").unlink()
    save(photos, {f"b/p{n}.png": picture(1000 + n) for n in range(3, 40, 2)})
    expected = {name.replace("a/", "c/"): split for name, split in after.items()}
    assert prepared(photos, tmp_path, size=24, **settings) | {"b/p1.png": after["b/p1.png"]} == expected
    assert prepared(save(photos, plain([1])), tmp_path, **settings) == expected


def test_rows_put_in_front_of_an_npz_move_no_old_image(tmp_path):
    def tested(numbers, **settings):
        images = np.stack([picture(n, 16) for n in numbers])
        np.savez(tmp_path / "a.npz", train_images=images, train_labels=np.array(numbers) % 2)
        splits = prepared(tmp_path / "a.npz", tmp_path, **{"size": None, **settings})
        return dict(zip(numbers, splits.values(), strict=True))

    before = tested(range(3, 50))
    assert before.items() < (after := tested(range(50))).items()
    assert tested(range(50), size=12) == after


def test_other_settings_leave_the_remembered_splits_and_validation_moves_no_test_image(tmp_path):
    def tested(splits):
        return {name for name, split in splits.items() if split == "test"}

    prepared(photos := save(tmp_path / "photos", plain(range(40))), tmp_path)
    first = prepared(save(photos, plain(range(40, 50))), tmp_path)
    assert tested(prepared(photos, tmp_path, split_seed=1)) != tested(first)
    more = prepared(photos, tmp_path, validation=0.3)
    assert (tested(more), share(more, "val")) == (tested(first), 0.24)
    assert tested(prepared(photos, tmp_path, limit=6)) < tested(first)
    assert prepared(photos, tmp_path) == first


def test_a_new_image_follows_its_relative_and_one_that_joins_two_splits_is_left_out(tmp_path):
    def table(images, patients):
        rows = [f"{name},{name[0]},{patients.get(name, name)}" for name in images]
        (save(tmp_path / "photos", images) / "list.csv").write_text("\n".join(["path,label,group", *rows]))
        return tmp_path / "photos" / "list.csv"

    before = prepared(table(images := plain(range(30)), {}), tmp_path)
    test, _, train = ([name for name in images if before[name] == split] for split in SPLITS[::-1])
    images |= {f"{test[0][0]}/copy.jpg": images[test[0]], f"{test[1][0]}/bridge.jpg": images[test[1]]}
    copy, bridge = list(images)[-2:]
    for _ in range(2):
        assert prepared(table(images, {bridge: train[0]}), tmp_path) == before | {copy: "test", bridge: "left out"}
    about = read_about(tmp_path / "data" / "own")
    assert (about.left_out, about.leaks) == ({bridge: "is new, and related to images in two splits or folds"}, [])
    assert prepared(table(images, {train[1]: test[2]}), tmp_path)[train[1]] == "left out"


def test_a_clone_and_a_queued_experiment_place_new_images_as_the_study_does(tmp_path):
    def git(*arguments):
        subprocess.run(["git", "-c", "user.name=A", "-c", "user.email=a@localhost", *arguments], cwd=home, check=True)

    (home := tmp_path / "study").mkdir()
    git("init", "--quiet")
    before = prepared(photos := save(tmp_path / "photos", plain(range(40))), home)
    git("commit", "--quiet", "--all", "--message", "Prepare")
    git("clone", "--quiet", ".", tmp_path / "clone")
    queued = prepared(save(photos, plain(range(40, 46))), Study(tmp_path / "queued", home))
    assert before.items() < queued.items()
    assert prepared(photos, tmp_path / "clone") == queued
    shutil.rmtree(tmp_path / "queued")
    assert queued.items() < prepared(save(photos, plain(range(46, 60))), home).items()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda text: f"<<<<<<< HEAD\n{text}", "merge conflict"), (lambda text: text.replace(",val\n", ",vol\n"), "vol")],
)
def test_a_damaged_record_is_refused_and_kept(tmp_path, damage, cause):
    prepared(photos := save(tmp_path / "photos", plain(range(20))), tmp_path)
    record = tmp_path / "splits" / "own.csv"
    record.write_text(text := damage(record.read_text()))
    with pytest.raises(UserError, match=f"splits/own.csv .*{cause}"):
        prepared(photos, tmp_path)
    assert record.read_text() == text


def test_no_name_in_splits_csv_is_a_formula(tmp_path):
    images = {f"{('=1+1', '-1')[n % 2]}/{n}.png": picture(n) for n in range(6)}
    prepared(save(tmp_path / "photos", images), tmp_path)
    table = pd.read_csv(tmp_path / "data/own/about/splits.csv")
    assert (set(table.label), set(table.path)) == ({"'=1+1", "-1"}, {f"./{name}" for name in images})


def test_label_noise_changes_only_training_labels(tmp_path):
    def labels(name, **settings):
        prepare(DataSpec(name=name, source="fashion-sample", validation=0.2, **settings), Study.at(tmp_path))
        return {split: getattr(read_data(tmp_path / "data" / name), split).labels for split in SPLITS}

    clean, noisy = labels("clean"), labels("noisy", label_noise=0.4)
    changed = {split: np.mean(clean[split] != noisy[split]) for split in SPLITS}
    assert changed == {"train": pytest.approx(0.4 * 0.9, abs=0.01), "val": 0, "test": 0}  # a tenth draw their own class


@pytest.mark.parametrize("source", [{"source": "fashion-sample"}, {"path": "photos"}])
def test_train_images_keeps_an_even_part_of_the_training_images_and_all_the_held_out_ones(tmp_path, source):
    def images(name, **settings):
        prepare(DataSpec(name=name, size=28, calibration=0.15, **source, **settings), Study.at(tmp_path))
        data = read_data(tmp_path / "data" / name)
        return {name: {image.tobytes() for image in split.images} for name, split in data.splits.items()}, data

    save(tmp_path / "photos", plain(range(100)))
    (whole, _), (part, data) = images("whole"), images("part", train_images=40)
    assert part["train"] < whole["train"]
    assert all(part[split] == whole[split] for split in ("val", "test", "calibration"))
    assert set(np.bincount(data.train.labels)) == {40 // len(data.info.classes)}
    with pytest.raises(UserError, match="cannot hold all"):
        images("few", train_images=1)
