"""What every kind of source is turned into: a list of labelled images, none of them decoded yet."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ensemblab.config.settings import Window
from ensemblab.errors import UserError

Indices = NDArray[np.int64]
Pixels = NDArray[np.uint8]
Shape = tuple[int, int, int]  # height, width, channels
Flaw = Literal["blank", "cut", "stacks"]  # as in about.json


@dataclass(frozen=True)
class Listing:
    """`labels`, `splits` and `groups` have an entry for each image. A source without splits is all "train".

    `read` takes ascending indices, and yields for each its pixels in `shape`, or why it is unreadable.
    `name` says how people find an image in the source; `named` is false where that is only a position.
    `files` are the ones that `read` opens, and `flaws` is where it notes the images that it has doubts about.
    It notes in `padded` the width and height, as shares, that an image fills between its black bars.
    `calibrate` comes before `read`: it takes the training images' indices, and settles the intensity scaling.
    """

    classes: list[str]
    labels: NDArray[np.int64]
    splits: NDArray[np.str_]
    shape: Shape
    read: Callable[[Indices], Iterator[Pixels | UserError]]
    name: Callable[[int], str]
    named: bool
    groups: NDArray[np.int64] | None = None
    files: Sequence[Path] = ()
    flaws: dict[int, list[Flaw]] = field(default_factory=dict)
    padded: dict[int, tuple[float, float]] = field(default_factory=dict)
    calibrate: Callable[[Indices], Window] = lambda _: None


def some(items: Collection[object], most: int = 10) -> str:
    """For a message: the first few of `items`, and how many are left out."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, list(items)[:most])) + rest


def require_trained(classes: Sequence[str], labels: NDArray[np.int64], splits: NDArray[np.str_]) -> None:
    """Refuse data that cannot be trained on, or that tests a class which training never shows."""
    trained = np.unique(labels[splits == "train"])
    if not len(trained):
        raise UserError("There are no training images.")
    for split in ("val", "test"):
        if unseen := [f"`{classes[label]}`" for label in np.setdiff1d(labels[splits == split], trained)]:
            raise UserError(
                f"These classes have {split} images but no training images: {some(unseen)}. "
                "Check their spelling, add training images, or take them out."
            )
    if len(trained) < 2:
        raise UserError(f"Training needs at least 2 classes, and every image is of the class `{classes[trained[0]]}`.")
