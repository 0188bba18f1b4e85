"""The bundled sample, a user's .npz, and the draws that split them."""

import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest

from ensemblab.config.specs import DataSpec
from ensemblab.data.splits import sample
from ensemblab.data.store import SPLITS, read_about, read_data
from ensemblab.errors import UserError
from ensemblab.sources.listing import Listing
from ensemblab.sources.npz import list_npz
from ensemblab.sources.own import Survey, survey
from ensemblab.sources.prepare import SAMPLE, prepare
from ensemblab.sources.selection import draw_splits
from ensemblab.study import Study

IMAGES = np.random.default_rng(0).integers(0, 256, (9, 8, 6, 3), np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])
GOOD = {"train_images": IMAGES[:6], "train_labels": LABELS, "test_images": IMAGES[6:], "test_labels": LABELS[:3]}


def prepared(folder, arrays, **settings):
    np.savez_compressed(folder / "a.npz", **{key: value for key, value in arrays.items() if value is not None})
    prepare(DataSpec(name="own", path="a.npz", **{"validation": 0.0, **settings}), Study.at(folder))
    return read_data(folder / "data" / "own")


def drawn(labels, groups=None, **settings):
    listing = Listing([], np.array(labels), np.full(len(labels), "train"), (8, 8, 1), iter, str, False, groups)
    return draw_splits(listing, DataSpec(name="a", **settings))


def test_the_sample_is_balanced_small_and_the_same_to_the_byte_without_torch(tmp_path):
    spec = DataSpec(name="f", source="fashion-sample")
    prepare(spec, Study.at(tmp_path / "here"))
    script = (
        "import sys, pathlib; from ensemblab.sources.prepare import DataSpec, Study, prepare;"
        f"prepare({spec!r}, Study.at(pathlib.Path(sys.argv[1]))); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "there"], check=True)
    here, there = ([path.read_bytes() for path in sorted((tmp_path / at).rglob("*.*"))] for at in ("here", "there"))
    assert here == there
    folder = tmp_path / "here" / "data" / "f"
    assert read_about(folder).class_counts == {"train": [450] * 10, "val": [50] * 10, "test": [500] * 10}
    info = read_data(folder).info
    assert (*info.mean, *info.std) == pytest.approx((0.2860, 0.3530), abs=0.005)  # the full set's well-known values
    assert SAMPLE.stat().st_size < 5_000_000
    assert survey(SAMPLE) == Survey("npz", train_images=5000, classes=10, side=28, channels=1)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda a: a[..., 0], lambda a: a[..., :1]])
def test_pixels_are_stored_as_they_are(tmp_path, form):
    data = prepared(tmp_path, GOOD | {"train_images": form(IMAGES[:6]), "test_images": form(IMAGES[6:])})
    np.testing.assert_array_equal(
        np.concatenate([data.train.images, data.test.images]), form(IMAGES).reshape(9, 8, 6, -1)
    )


def test_medmnists_layout_keeps_its_validation_split(tmp_path):
    arrays = {f"{split}_images": IMAGES[3 * n : 3 * n + 3] for n, split in enumerate(SPLITS)}
    arrays |= {f"{split}_labels": np.array([[2], [0], [1]], np.uint8) for split in SPLITS}
    data = prepared(tmp_path, arrays, validation=0.5)
    np.testing.assert_array_equal(data.val.images, IMAGES[3:6])
    assert data.train.labels.tolist() == data.val.labels.tolist() == [2, 0, 1]


def test_size_resizes_arrays_and_keeps_them_grey(tmp_path):
    grey = np.arange(9, dtype=np.uint8).repeat(48).reshape(9, 8, 6)
    data = prepared(tmp_path, GOOD | {"train_images": grey[:6], "test_images": grey[6:]}, size=12)
    np.testing.assert_array_equal(data.test.images, np.arange(6, 9).repeat(144).reshape(3, 12, 12, 1))


@pytest.mark.parametrize(
    ("values", "classes", "names"),
    [
        ([1, 2, 3], None, ["1", "2", "3"]),
        ([10.0, 0.0, 7.0], None, ["10", "0", "7"]),
        ([3, 1, 2], ["ant", "bee", "cow"], ["cow", "ant", "bee"]),
        ([0, 1, 3], ["ant", "bee", "cow", "doe"], ["ant", "bee", "doe"]),
        (["bee", "cow", "ant"], ["cow", "bee", "ant"], ["bee", "cow", "ant"]),
        ([b"b", b"a", b"c"], None, ["b", "a", "c"]),
    ],
)
def test_labels_keep_their_meaning_wherever_they_start(tmp_path, values, classes, names):
    data = prepared(tmp_path, GOOD | {"train_labels": values * 2, "test_labels": values, "classes": classes})
    assert [data.info.classes[label] for label in data.test.labels] == names
    assert len(data.info.classes) == len(classes or values)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"test_labels": None}, "lacks test_labels"),
        ({"valid_images": IMAGES}, "val_images and val_labels"),
        ({"train_images": IMAGES[:6] / 255}, "train_images is float64"),
        ({"train_images": IMAGES[:6].transpose(0, 3, 1, 2)}, "channels seem to come first"),
        ({"train_images": IMAGES[:6].reshape(6, -1)}, r"shape \(6, 144\)"),
        ({"train_images": IMAGES[:6, :4]}, "differ in shape"),
        ({"train_labels": LABELS[:5]}, "has 6 images, but train_labels"),
        ({"train_labels": np.eye(3)[LABELS]}, "multi-label"),
        ({"train_labels": LABELS / 2}, "whole numbers"),
        ({"train_labels": LABELS - 1}, "label -1"),
        ({"train_labels": LABELS.astype(str)}, "numbers and others' are text"),
        ({"test_labels": [0, 1, 5]}, "no training images: `5`"),
        ({"classes": np.array(["a", "b", "c"], object)}, "Python objects"),
        ({"classes": ["a", "b"]}, "unclear which is whose"),
        ({"classes": ["a", "a", "b"]}, "each one different"),
        ({"train_labels": LABELS + 1, "test_labels": [1, 2, 3], "classes": list("abcd")}, "unclear which is whose"),
        ({"train_images": IMAGES[:0], "train_labels": LABELS[:0]}, "no training images"),
    ],
)
def test_an_ambiguous_npz_is_refused_with_the_cause(tmp_path, changes, cause):
    with pytest.raises(UserError, match=cause):
        prepared(tmp_path, GOOD | changes)


def test_an_oversize_array_is_refused_from_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for key, shape in (("train_images", (10**6, 512, 512, 3)), ("train_labels", (10**6,))):
            with archive.open(f"{key}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    with pytest.raises(UserError, match="over the limit of 256 GB"):
        survey(tmp_path / "a.npz")


def test_an_npz_with_a_changed_byte_or_cut_short_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", **GOOD)
    whole = (tmp_path / "a.npz").read_bytes()
    for damaged in (whole[:-100], whole.replace(IMAGES[-1].tobytes(), IMAGES[0].tobytes())):
        (tmp_path / "a.npz").write_bytes(damaged)
        with pytest.raises(UserError, match="damaged"):
            prepare(DataSpec(name="own", path="a.npz"), Study.at(tmp_path))


def test_an_npz_is_read_a_piece_at_a_time(tmp_path):
    images = np.arange(250, dtype=np.uint8).repeat(400 * 400).reshape(250, 400, 400)
    np.savez(tmp_path / "a.npz", train_images=images, train_labels=np.arange(250) % 2)
    tracemalloc.start()
    prepare(DataSpec(name="own", path="a.npz"), Study.at(tmp_path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 2
    train = read_data(tmp_path / "data" / "own").train
    np.testing.assert_array_equal(train.images[:, -1, -1, 0] % 2, train.labels)


def test_draws_keep_each_classs_share():
    labels = np.repeat([0, 1, 2], [500, 100, 50])
    splits = drawn(labels, test=0.2, validation=0.1)
    assert [np.bincount(labels[splits == split]).tolist() for split in SPLITS] == [
        [360, 72, 36],
        [40, 8, 4],
        [100, 20, 10],
    ]


def test_small_classes_still_fill_the_split():
    assert (drawn(np.arange(300) % 100, test=0.1, validation=0.0) == "test").sum() == 30


def test_the_test_split_follows_the_seed_and_not_the_validation_share():
    labels = np.arange(200) % 4
    first = drawn(labels, validation=0.1) == "test"
    assert (first == (drawn(labels, validation=0.3) == "test")).all()
    assert (first != (drawn(labels, validation=0.1, split_seed=1) == "test")).any()


@pytest.mark.parametrize("seed", range(20))
def test_no_group_straddles_splits_and_training_keeps_every_class(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(60), rng.integers(1, 12, 60))
    labels = np.where(rng.random(len(groups)) < 0.1 * (seed % 2), rng.integers(0, 8, len(groups)), groups % 8)
    splits = drawn(labels, groups, test=0.2, validation=0.1, split_seed=seed)
    assert all(len(set(splits[groups == group])) == 1 for group in range(60))
    assert set(labels[splits == "train"]) == set(range(8))
    assert (splits == "test").mean() == pytest.approx(0.2, abs=0.04)
    assert "val" in splits


def test_a_trials_cap_keeps_the_rare_class():
    labels = np.repeat([0, 1, 2], [600, 300, 1])
    kept = sample(labels, 31, np.random.default_rng(0))
    assert np.bincount(labels[kept]).tolist() == [20, 10, 1]


def test_a_trial_smaller_than_the_class_list_keeps_the_whole_list(tmp_path):
    arrays = {
        "train_images": np.random.default_rng(0).integers(0, 256, (200, 8, 8), np.uint8),
        "train_labels": np.arange(200) % 40,
    }
    info = prepared(tmp_path, arrays, limit=16, validation=0.05).info
    assert (info.counts, len(info.classes)) == ({"train": 16, "val": 6, "test": 16}, 40)


@pytest.mark.parametrize("key", ["class_names", "classNames", "label_names", "target_names"])
def test_class_names_are_found_under_their_usual_keys_and_other_arrays_get_a_warning(tmp_path, capsys, key):
    images = np.zeros((4, 8, 8), np.uint8)
    np.savez(tmp_path / "a.npz", train_images=images, train_labels=[0, 1, 0, 1], ids=[1], **{key: ["wren", "owl"]})
    assert list_npz(tmp_path / "a.npz", None).classes == ["wren", "owl"]
    assert "these arrays are not read: ids." in capsys.readouterr().err
