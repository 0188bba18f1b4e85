"""Data sets as they are published and unpacked."""

import os

import pytest

from ensemblab.errors import UserError
from listed import listed, paint

PETS = {"train": {1: "cat", 2: "dog"}, "test": {3: "cat", 4: "dog"}}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my photos"


def pets(train, test):
    return {f"{train}/cat/1.png": 1, f"{train}/dog/2.png": 2, f"{test}/cat/3.png": 3, f"{test}/dog/4.png": 4}


def labels(splits):
    return {shade: name for split in splits.values() for shade, name in split.items()}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/training_set", "test_set/test_set"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test"),
        ("TrainData", "TestData"),
        ("trainset", "testset"),
        ("Training Images", "Testing Images"),
        ("train2017", "test2017"),
        ("train/train", "test/test"),
        ("train/images", "test/images"),
        ("train", "test_set"),
        ("archive/pets/train", "archive/pets/test"),
    ],
)
def test_splits_are_read_under_other_names_and_inside_wrappers(root, train, test):
    paint(root, pets(train, test))
    assert listed(root) == PETS


def test_unlabelled_images_beside_the_splits_are_left_out_with_a_warning(root, capsys):
    paint(root, pets("seg_train/seg_train", "seg_test/seg_test") | {"seg_pred/seg_pred/9.png": 9})
    assert listed(root) == PETS
    assert "these are not: seg_pred" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (pets("my_train/my_train", "final_test/final_test"), "look like splits"),
        (pets("train/train", "train/test"), "look like splits"),
        ({"training_set/cat.1.png": 1, "training_set/dog.1.png": 2, "test_set/cat.2.png": 3}, "no class"),
        ({"cat/1.png": 1, "dog/2.png": 2, "test_images/3.png": 3}, "no train/"),
        ({"cat/1.png": 1, "dog/2.png": 2, "valid/cat/3.png": 3}, "no train/"),
        ({"train_cat/1.png": 1, "train_dog/2.png": 2, "test_cat/3.png": 3, "test_dog/4.png": 4}, "two folders"),
    ],
)
def test_splits_that_cannot_be_read_are_never_taken_for_classes(root, images, cause):
    paint(root, images)
    with pytest.raises(UserError, match=cause):
        listed(root)


@pytest.mark.parametrize(
    ("outer", "inner", "doubt"),
    [
        (("cat",), ("2023/a", "2023/b", "2024/c", "2024/d"), "holds only cat/"),
        (("fold1", "fold2"), ("cat", "dog"), "If they are cat, dog"),
        (("cat", "dog"), ("train", "test"), "not read as"),
    ],
)
def test_sub_folders_that_could_be_the_classes_or_the_splits_get_a_warning(root, capsys, outer, inner, doubt):
    paint(root, {f"{first}/{second}/1.png": 1 for first in outer for second in inner})
    listed(root)
    assert doubt in capsys.readouterr().err


@pytest.mark.parametrize("inside", ["", "train/", "wrapper/"])
@pytest.mark.parametrize(
    "classes",
    [
        ("valid", "invalid"),
        ("Valid/batch", "not_valid/batch"),
        ("valid_images", "invalid_images"),
        ("valid", "expired", "forged"),
        ("test", "control"),
        ("train_images", "bus_images"),
        ("train_station", "test_tube"),
    ],
)
def test_classes_may_be_named_like_splits(root, inside, classes):
    shades = {10 * k + n: name for k, name in enumerate(classes) for n in range(3)}
    paint(root, {f"{inside}{name}/{shade}.png": shade for shade, name in shades.items()})
    assert labels(listed(root)) == {shade: name.partition("/")[0] for shade, name in shades.items()}


@pytest.mark.parametrize("header", ["id,label", "image_id,label", "Image Name,Category", "id,breed"])
@pytest.mark.parametrize("folder", ["", "images/", "train/train/"])
def test_ids_find_their_images_without_extension_or_folder(root, header, folder):
    paint(root, {f"{folder}007.png": 1, f"{folder}1.2.BMP": 2, f"{folder}c.tif": 3, f"{folder}d.png": 4})
    splits = listed(root, f"{header}\n007,cat\n1.2,dog\nc,cat\nd.png,dog\n")
    assert labels(splits) == {1: "cat", 2: "dog", 3: "cat", 4: "dog"}


def test_an_id_beside_a_path_is_only_an_id(root):
    paint(root, {"1.png": 1, "2.png": 2, "3.png": 3})
    splits = listed(root, "id,filename,label,category\n3,1.png,cat,x\n1,2.png,dog,x\n2,3.png,dog,x\n")
    assert labels(splits) == {1: "cat", 2: "dog", 3: "dog"}


def test_an_id_that_is_in_two_splits_folders_goes_by_its_split(root):
    paint(root, {"train/1.png": 1, "train/2.png": 2, "test/1.png": 3, "test/2.png": 4})
    assert listed(root, "id,label,split\n1,cat,train\n2,dog,train\n1,cat,test\n2,dog,test\n") == PETS
    with pytest.raises(UserError, match=r"line 2: 1 could be any of test/1\.png, train/1\.png"):
        listed(root, "id,label\n1,cat\n2,dog\n")


def test_a_missing_image_gets_no_stand_in(root):
    paint(root, {"train/1.png": 1, "test/1.png": 3, "test/2.png": 4, "3.png": 5})
    for rows in ("1,cat\n2,dog\n", "3,cat\n2,dog\n"):
        (root / "trainLabels.csv").write_text(f"id,label\n{rows}")
        with pytest.raises(UserError, match=r"mending:\n  line 3: there is no file [^\n]*$"):
            listed(root / "trainLabels.csv")


@pytest.mark.parametrize(
    ("name", "folder", "table"),
    [
        ("metadata.csv", "", "file_name,label\na.png,cat\nb.png,dog\n"),
        ("metadata.csv", "images/", "file_name,label\nimages/a.png,cat\nimages/b.png,dog\n"),
        ("labels.csv", "", "id;cat;dog;note\na;1,0;0,0;blurred\nb;0E+0;TRUE;dark\n"),
        ("_classes.csv", "", "filename, cat, class, dog\r\na.png, 1, 0, 0\r\nb.png, 0, 0, 1\r\n"),
    ],
)
def test_each_split_folder_may_hold_its_own_table(root, capsys, name, folder, table):
    paint(root, {f"train/{folder}a.png": 1, f"train/{folder}b.png": 2, f"train/{folder}unlisted.png": 9})
    paint(root, {f"test/{folder}a.png": 3, f"test/{folder}b.png": 4})
    for split in ("train", "test"):
        (root / split / name).write_bytes(table.encode())
    assert listed(root) == PETS
    assert f"does not list these, which are not read: train/{folder}unlisted.png" in capsys.readouterr().err


def test_class_folders_outrank_a_table_beside_them_and_say_so(root, capsys):
    paint(root, pets("train", "test"))
    (root / "train" / "metadata.csv").write_text("file_name,label\ncat/1.png,0\ndog/2.png,1\n")
    assert listed(root) == PETS
    assert "metadata.csv is not read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("filename,cat,dog\na.png,1,1\nb.png,0,0\n", r"(?s)line 2: .*only one label.*line 3: no label"),
        ("filename,cat,dog\na.png,1,0\nb.png,0,#N/A\nc.png,0,1\n", "line 3: .* 0 or 1, not `#N/A`"),
        ("filename,label\na.png,cat\n../test/a.png,dog\n", r"line 3: \.\./test/a\.png is not among the images"),
    ],
)
def test_a_faulty_table_in_a_split_folder_says_why(root, table, cause):
    paint(root, {"train/a.png": 1, "train/b.png": 2, "test/a.png": 3, "test/b.png": 4})
    for split in ("train", "test"):
        (root / split / "metadata.csv").write_text(table)
    with pytest.raises(UserError, match=cause):
        listed(root)


@pytest.mark.parametrize("test", ["test", "test/test", "Test/images", "test/unknown"])
def test_an_unlabelled_test_folder_is_set_aside(root, capsys, test):
    paint(root, {"train/cat/1.png": 1, "train/dog/2.png": 2, f"{test}/3.png": 3, f"{test}/4.png": 4})
    (root / test / "sample_submission.csv").write_text("id,label\n3,cat\n4,cat\n")
    assert listed(root) == {"train": PETS["train"]}
    assert "is set aside, since its 2 images have no labels" in capsys.readouterr().err


def test_a_test_folder_of_one_known_class_is_kept(root):
    paint(root, {"train/cat/1.png": 1, "train/unknown/2.png": 2, "test/unknown/3.png": 3})
    assert listed(root)["test"] == {3: "unknown"}


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(("train", "test"), [("img", "img"), ("train", "test"), ("img/train", "img/test")])
def test_lists_named_after_splits_give_those_splits(root, train, test, labelled):
    paint(root, {f"{train}/a (0).png": 1, f"{train}/b.png": 2, f"{test}/c.png": 3, f"{test}/d.png": 4})
    (root / "README.txt").write_text("Pets")
    (root / "train.txt").write_text(f"{train}/a (0).png cat\n{train}/b.png dog\n")
    (root / "test.txt").write_text(f"{test}/c.png cat\n{test}/d.png dog\n" if labelled else f"{test}/c.png\n")
    assert listed(root) == (PETS if labelled else {"train": PETS["train"]})


def test_class_folders_that_differ_only_in_spelling_are_one_class(root):
    paint(root, {"train/cat/1.png": 1, "train/dog/2.png": 2, "test/Cat /3.png": 3, "test/DOG/4.png": 4})
    paint(root, {"train/dog/5.png": 2})
    assert listed(root) == PETS


def test_folders_whose_names_are_not_utf_8_stay_different_classes(root):
    paint(root, {os.fsdecode(f"{name}/{name}.png".encode("cp1251")): n for n, name in enumerate(["кот", "пёс"])})
    assert listed(root) == {"train": {0: r"\xea\xee\xf2", 1: r"\xef\xb8\xf1"}}
