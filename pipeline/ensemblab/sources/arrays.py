"""A listing of images that are already pixels: an .npz, or a built-in set such as CIFAR."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ensemblab.config.pixels import Fit
from ensemblab.sources.images import fit_with_flaws, is_blank
from ensemblab.sources.listing import Flaw, Indices, Listing, Pixels, Shape


@dataclass(frozen=True)
class Stack:
    """One split. `images` goes through them in order, so a file need not fit in memory."""

    labels: NDArray[np.int64]
    images: Callable[[], Iterable[Pixels]]


def list_arrays(
    classes: list[str], stacks: Mapping[str, Stack], shape: Shape, size: int | None, fit: Fit = "crop"
) -> Listing:
    """Every image of `stacks` has `shape`, and is stored as it is unless `size` is given."""
    counts = [len(stack.labels) for stack in stacks.values()]
    starts = dict(zip(stacks, np.cumsum([0, *counts[:-1]]).tolist(), strict=True))
    splits = np.repeat(list(stacks), counts)
    stored = (size, size, shape[2]) if size else shape
    flaws: dict[int, list[Flaw]] = {}

    def read(indices: Indices) -> Iterator[Pixels]:
        wanted = np.zeros(len(splits), bool)
        wanted[indices] = True
        for split, stack in stacks.items():
            for index, pixels in enumerate(stack.images(), starts[split]):
                if wanted[index]:
                    fitted, found = _resized(pixels.reshape(shape), stored, fit)
                    if found:
                        flaws[index] = found
                    yield fitted

    return Listing(
        classes=classes,
        labels=np.concatenate([stack.labels for stack in stacks.values()]),
        splits=splits,
        shape=stored,
        read=read,
        name=lambda index: f"{splits[index]} #{index - starts[splits[index]]}",
        named=False,
        flaws=flaws,
    )


def _resized(pixels: Pixels, shape: Shape, fit: Fit) -> tuple[Pixels, list[Flaw]]:
    if pixels.shape == shape:
        return pixels, ["blank"] if is_blank(pixels) else []
    return fit_with_flaws(Image.fromarray(pixels[..., 0] if shape[2] == 1 else pixels), shape, fit)
