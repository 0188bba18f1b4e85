"""What the data stage says of a data set, for people: data/NAME/about. Training never reads it."""

import csv
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ensemblab.data.store import whole


class About(BaseModel, frozen=True):
    """`class_counts` has, for each split, a count for each class.

    `test_names` names the test images in their stored order; it is empty where they have no names.
    `test_groups` numbers their groups, such as patients, in the same order; it is empty where there are none.
    With folds, both are of all folds' test images, fold by fold.
    `leaks` pairs a training image with a related test image, by name or as "train #12", in splits that had to stand.
    `val_in_train` and `val_in_test` do the same for a validation image, which comes second.
    `skipped` lists the unreadable files that `skip_unreadable` left out, and `left_out` says why any others are.
    `blank` lists the images that are stored as nearly one colour, `cut` those that lost much to the centre cut, and
    `stacks` the TIFFs of which only the first page was read.
    """

    class_counts: dict[str, list[int]]
    test_names: list[str]
    test_groups: list[int] = []
    leaks: list[tuple[str, str]]
    val_in_train: list[tuple[str, str]] = []
    val_in_test: list[tuple[str, str]] = []
    skipped: list[str]
    left_out: dict[str, str] = {}
    blank: list[str] = []
    cut: list[str] = []
    stacks: list[str] = []


def about_file(folder: Path) -> Path:
    return folder / "about" / "about.json"


def contact_sheet_file(folder: Path) -> Path:
    return folder / "about" / "contact_sheet.png"


def splits_file(folder: Path) -> Path:
    return folder / "about" / "splits.csv"


def read_names(folder: Path) -> dict[str, list[str]]:
    """Each split's images, in their stored order. Formats 1 and 2 have no such list."""
    names: dict[str, list[str]] = {}
    with suppress(FileNotFoundError), splits_file(folder).open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            names.setdefault(row["split"], []).append(row["path"])
    return names


def read_about(folder: Path) -> About:
    with whole(about_file(folder)):
        return About.model_validate_json(about_file(folder).read_bytes())
