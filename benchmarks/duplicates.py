"""How often near-duplicate detection misses a copy, how often it joins distinct images, and how its time grows.

    python benchmarks/duplicates.py GROCERY/dataset/train ELPV/src/elpv_dataset/data/images cifar10.npz
    python benchmarks/duplicates.py --scale 10000 100000 1000000

A source is a folder of images, labelled by their folders, or an .npz. Each edit is applied to its own `--copies`
images, which join the source under names that say nothing. An original that is related to another original counts as
joined. Some of those are true copies: `--sheets` draws them, to be judged by eye.
"""

import argparse
import io
import resource
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from ensemblab.data.splits import members_of
from ensemblab.sources.images import find_images, fit
from ensemblab.sources.listing import Listing
from ensemblab.sources.own import PHOTO_SIZE
from ensemblab.sources.related import Relations


def jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def noisy(image: Image.Image) -> Image.Image:
    noise = np.random.default_rng(0).normal(0, 5, np.shape(image))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG of quality 60": lambda image: jpeg(image, 60),
    "half the size, JPEG 75": lambda image: jpeg(image.resize((image.width // 2, image.height // 2)), 75),
    "mirrored, JPEG 85": lambda image: jpeg(ImageOps.mirror(image), 85),
    "a quarter turn": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "25% brighter, JPEG 85": lambda image: jpeg(ImageEnhance.Brightness(image).enhance(1.25), 85),
    "noise of 5 levels": noisy,
    "2% cut off two sides": lambda image: image.crop((image.width * 0.02, image.height * 0.02, *image.size)),
    "10% cut off two sides": lambda image: image.crop((image.width * 0.1, image.height * 0.1, *image.size)),
}


def groups_of(pixels: Sequence[np.ndarray], labels: Sequence[int], names: Sequence[str]) -> np.ndarray:
    count = len(labels)
    listing = Listing([], np.array(labels), np.full(count, "train"), pixels[0].shape, iter, names.__getitem__, True)
    return Relations(listing, np.arange(count), pixels).groups(np.ones(count, bool))


def measure(source: Path, copies: int, sheets: Path | None) -> None:
    if source.is_dir():
        files = find_images(source)
        names, labels = list(map(str, files)), np.unique([str(file.parent) for file in files], return_inverse=True)[1]
        shape, load = (PHOTO_SIZE, PHOTO_SIZE, 3), lambda index: Image.open(files[index]).convert("RGB")
    else:
        arrays = np.load(source)
        images, labels = (np.concatenate([arrays[f"train_{x}"], arrays[f"test_{x}"]]) for x in ("images", "labels"))
        names, shape = [""] * len(labels), np.atleast_3d(images[0]).shape
        load = lambda index: Image.fromarray(images[index])  # noqa: E731
    count, pixels = len(labels), [fit(load(index), shape) for index in range(len(labels))]
    joined = [each for each in members_of(groups_of(pixels, labels, names)) if len(each) > 1]
    total, largest = sum(map(len, joined)), max(map(len, joined), default=1)
    print(
        f"{source}: {total:,} of {count:,} images joined ({total / count:.2%}), "
        f"in {len(joined)} groups of up to {largest}"
    )
    if sheets and joined:
        shown = [joined[index] for index in np.random.default_rng(0).permutation(len(joined))[:60]]
        sheet = Image.new("RGB", (6 * 204, -(-len(shown) // 6) * 100), "white")
        for place, members in enumerate(shown):
            for side, index in enumerate(members[[0, -1]]):
                sheet.paste(load(index).resize((96, 96)), (place % 6 * 204 + 97 * side, place // 6 * 100))
        sheet.save(sheets / f"{source.stem}.png")
    originals = np.random.default_rng(1).permutation(count)[: copies * len(EDITS)].reshape(len(EDITS), copies)
    pixels += [fit(edit(load(i)), shape) for edit, each in zip(EDITS.values(), originals, strict=True) for i in each]
    groups = groups_of(pixels, [*labels, *labels[originals.ravel()]], names + [""] * originals.size)
    for name, missed in zip(EDITS, groups[originals] != groups[count:].reshape(originals.shape), strict=True):
        print(f"  {name:24} {missed.sum():4} of {copies} missed")


def scale(count: int) -> None:
    """Images of random pixels, of which one in a hundred has a noisy, mirrored copy."""
    rng, copies = np.random.default_rng(count), count // 100
    pixels = rng.integers(10, 246, (count, 16, 16, 1), np.uint8)
    pixels[-copies:] = pixels[:copies, :, ::-1] + rng.integers(-10, 11, (copies, 16, 16, 1))
    start = time.process_time()
    groups = groups_of(pixels, np.arange(count) % 10, [""] * count)
    seconds, missed = time.process_time() - start, (groups[:copies] != groups[-copies:]).sum()
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{count:>9,} images: {seconds:.1f} CPU seconds, {memory:.1f} GB, {missed} of {copies:,} copies missed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="*", type=Path)
    parser.add_argument("--copies", type=int, default=200, help="for each edit")
    parser.add_argument("--sheets", type=Path, help="a folder for pictures of the joined images")
    parser.add_argument("--scale", nargs="*", type=int, default=[], help="numbers of images to time")
    options = parser.parse_args()
    for source in options.sources:
        measure(source, options.copies, options.sheets)
    for count in options.scale:
        scale(count)


if __name__ == "__main__":
    main()
