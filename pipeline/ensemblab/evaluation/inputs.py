"""A test set's images, in the form in which the evaluated model's own are stored. They are the same for every run."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ensemblab.config.sections import CORRUPTIONS, SEVERITIES
from ensemblab.data.store import HELD_OUT, DataInfo, Split, array_file, read_array, read_info
from ensemblab.data.subsets import read_fold
from ensemblab.errors import UserError
from ensemblab.evaluation.corruptions import corrupt
from ensemblab.runs.predictions import TestSet
from ensemblab.sources.images import fit
from ensemblab.study import Study
from ensemblab.training.randomness import generator

CHUNK = 2**22  # pixel values that are read or corrupted at once. Noise is drawn by the chunk, whatever the batch size
KEPT = 2**29  # bytes of a test set that stay in memory from one run to the next


@dataclass(frozen=True)
class Inputs:
    """`chunks` gives the images. Each of `columns` has an entry for each, and `image` is its row in its data set."""

    chunks: Callable[[], Iterator[Tensor]]
    columns: dict[str, NDArray[Any]]


def inputs_of(study: Study, test_set: TestSet, dataset: str, fold: int | None, device: torch.device) -> Inputs:
    """For the models of `dataset`, and of that fold."""
    own, folder = read_info(study.data(dataset)), study.data(test_set.dataset)
    if test_set.kind == "ood":
        images = read_array(array_file(folder, HELD_OUT if test_set.dataset == dataset else "test", "images"))
        found = _plain(images, own, image=np.arange(len(images)))
    elif test_set.kind == "shift":
        found = _corrupted(read_fold(folder, fold).test, test_set.copies, device)
    else:
        data = read_fold(folder, fold if test_set.kind == "clean" else None)
        numbers = {name: label for label, name in enumerate(own.classes)}
        labels = np.array([numbers.get(name, -1) for name in data.info.classes])[data.test.labels]
        if not len(known := np.flatnonzero(labels >= 0)):
            raise UserError(
                f"evaluate.shifted: all of {test_set.dataset}'s images are of classes that {dataset} holds out."
            )
        found = _plain(data.test.images, own, image=known, labels=labels[known])
    if len(found.columns["image"]) * math.prod(own.shape) > KEPT:
        return found
    return Inputs([chunk.cpu() for chunk in found.chunks()].__iter__, found.columns)


def _plain(images: NDArray[np.uint8], own: DataInfo, **columns: NDArray[Any]) -> Inputs:
    """Images of another size or colour are fitted as `ensemblab predict` fits a file."""

    def fitted(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return fit(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image), own.shape, own.fit)

    def chunks() -> Iterator[Tensor]:
        for rows in _chunked(columns["image"], own.shape):
            alike = images.shape[1:] == own.shape
            yield torch.from_numpy(images[rows] if alike else np.stack([fitted(images[row]) for row in rows]))

    return Inputs(chunks, columns)


def _corrupted(test: Split, copies: int, device: torch.device) -> Inputs:
    """The images take the corruptions in turn, so at each severity every corruption has as many images."""
    turns, kinds = torch.randperm(len(test), generator=generator(0, "corruptions")).numpy(), len(CORRUPTIONS)
    groups = [
        (severity, kind, rows)
        for severity in SEVERITIES
        for kind in range(kinds)
        for rows in _chunked(np.flatnonzero((turns + severity * copies + kind) % kinds < copies), test.images.shape[1:])
    ]

    def chunks() -> Iterator[Tensor]:
        for severity, kind, rows in groups:
            draws = generator(severity, CORRUPTIONS[kind], int(rows[0]))
            yield corrupt(torch.from_numpy(test.images[rows]).to(device), CORRUPTIONS[kind], severity, draws)

    severities, corruptions, rows = zip(*groups, strict=True)
    counts, image = list(map(len, rows)), np.concatenate(rows)
    columns = {
        "severity": np.repeat(np.uint8(severities), counts),
        "corruption": np.repeat(np.uint8(corruptions), counts),
    }
    return Inputs(chunks, {"image": image, "labels": test.labels[image], **columns})


def _chunked(rows: NDArray[Any], shape: tuple[int, ...]) -> list[NDArray[Any]]:
    step = max(1, CHUNK // math.prod(shape))
    return [rows[start : start + step] for start in range(0, len(rows), step)]
