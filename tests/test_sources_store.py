"""Prepared data stays what it was, opens at any size, and says when it is damaged."""

import hashlib
import shutil
import warnings
import zipfile

import numpy as np
import psutil
import pytest
import torch

from ensemblab.config.plan import read_plan
from ensemblab.data.feed import Feed
from ensemblab.data.store import array_file, create_split, read_about, read_data, read_info
from ensemblab.data.transforms import Transform
from ensemblab.errors import UserError
from ensemblab.sources.prepare import prepare
from ensemblab.study import Study
from studies import REPOSITORY


@pytest.fixture
def study(tmp_path):
    with zipfile.ZipFile(REPOSITORY / "tests" / "fixtures" / "format1.zip") as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if not name.startswith("runs/")])
    return Study.at(tmp_path)


def test_format_1_data_is_prepared_again_byte_for_byte(study):
    def digests():
        return {path.name: hashlib.md5(path.read_bytes()).digest() for path in study.data("toy").glob("arrays/*")}

    before = digests()
    shutil.rmtree(study.data("toy"))
    [spec] = read_plan(study).datasets
    prepare(spec.model_copy(update={"path": "toy.npz"}), study)
    assert len(before) == 7
    assert digests() == before


@pytest.mark.parametrize("share", [0, 0.05, 0.9, None])
@pytest.mark.parametrize("name", ["arrays/train_images.npy", "arrays/val_labels.npy", "about/about.json"])
def test_a_cut_or_missing_file_is_named_with_the_remedy(study, name, share):
    path = study.data("toy") / name
    path.unlink() if share is None else path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=f"{name} is missing, cut short or damaged. Run `dvc repro`"):
        (read_about if "about" in name else read_data)(study.data("toy"))


@pytest.mark.parametrize(("text", "cause"), [("", "cut"), ('{"format": 1, "cla', "cut"), ('{"format": 2}', "later")])
def test_a_cut_or_later_info_is_named(study, text, cause):
    (study.data("toy") / "arrays" / "info.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_data(study.data("toy"))


def test_labels_of_another_split_are_noticed(study):
    shutil.copy(*(array_file(study.data("toy"), split, "labels") for split in ("val", "test")))
    with pytest.raises(UserError, match=r"test_labels\.npy"):
        read_data(study.data("toy"))


def test_a_split_larger_than_memory_opens_and_feeds_batches(study):
    folder, shape = study.data("toy"), (1024, 1024, 1)
    count = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) >> 20
    counts = {"train": count, "val": 1, "test": 1}
    for split, rows in counts.items():
        create_split(folder, split, np.zeros(rows, np.int64), shape)[0] = 255  # the rest is a hole in the file
    info = read_info(folder).model_copy(update={"shape": shape, "counts": counts, "mean": [0.0], "std": [1.0]})
    (folder / "arrays" / "info.json").write_text(info.model_dump_json())
    with warnings.catch_warnings(action="error"):
        feed = Feed(read_data(folder).train, Transform(info.preprocessing()), 2, torch.device("cpu"), room=0)
    assert next(feed.in_order()).mean((1, 2, 3)).tolist() == [1, 0]
    array_file(folder, "train", "images").unlink()
