"""Logits, a block of images at a time.

A test set has images of every class, so its logits grow with the square of the classes: 400 MB a run at 10,000.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from ensemblab.errors import UserError
from ensemblab.runs import scores
from ensemblab.runs.ensembles import Member
from ensemblab.runs.folder import Run

BLOCK = 2**21  # numbers


@dataclass(frozen=True)
class Lazy:
    """An (n, classes) array whose rows are read or computed when they are sliced."""

    shape: tuple[int, ...]
    read: Callable[[slice], NDArray[Any]]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self.read(rows)


Logits = NDArray[Any] | Lazy


def blocks(logits: Logits) -> Iterator[slice]:
    images, classes = logits.shape
    step = max(1, BLOCK // classes)
    return (slice(start, min(start + step, images)) for start in range(0, images, step))


def stored(run: Run, name: str) -> Logits:
    if (shape := _shape(run, name)) is None:
        raise unusable(run, name, "missing")
    return _held_if_small(Lazy(shape, partial(_read, run, name)))


def stored_members(run: Run, name: str) -> list[Logits]:
    """Each member of a (members, n, classes) array; none if the run has no such array."""
    count, *shape = _shape(run, name) or (0,)
    return [Lazy(tuple(shape), partial(_read, run, name, index)) for index in range(count)]


def pooled(members: Sequence[Logits], scales: Sequence[float] = ()) -> Logits:
    """The logits of the members' mean probabilities or, with `scales`, the sum of their scaled logits."""

    def read(rows: slice) -> NDArray[np.float32]:
        each = np.stack([member[rows] for member in members])
        return np.tensordot(np.array(scales, np.float32), each, 1) if scales else scores.mean_of_probabilities(each)

    return _held_if_small(Lazy(members[0].shape, read))


def of_members(members: Sequence[Member], runs: Mapping[str, Run], split: str) -> Logits:
    """What they predict together for a split."""
    each = [stored(runs[run], f"{split}_{array}") for run, array in (member.scored_in for member in members)]
    return pooled(each, [member.scale for member in members if member.scale])


def votes(logits: Logits) -> NDArray[np.int64]:
    """The class that is predicted for each image."""
    return np.concatenate([logits[rows].argmax(axis=1) for rows in blocks(logits)])


def unusable(run: Run, name: str, fault: str) -> UserError:
    job = run.record.job
    return UserError(f"{job.name}: {name} is {fault}. Train it again: ensemblab run --force {job.name}")


def _held_if_small(logits: Lazy) -> Logits:
    images, classes = logits.shape
    return logits[0:images] if images * classes <= BLOCK else logits


def _shape(run: Run, name: str) -> tuple[int, ...] | None:
    run.array("test_labels")  # for its plain error, if the file is damaged
    with safe_open(run.folder / "logits.safetensors", "numpy") as file:
        return tuple(file.get_slice(name).get_shape()) if name in file.keys() else None  # noqa: SIM118


def _read(run: Run, name: str, *index: int | slice) -> NDArray[Any]:
    """The file is opened for each block, since the pages that a mapping has touched count as memory in use."""
    with safe_open(run.folder / "logits.safetensors", "numpy") as file:
        block = np.asarray(file.get_slice(name)[index])
    if not np.isfinite(block).all():
        raise unusable(run, name, "not finite")
    return block
