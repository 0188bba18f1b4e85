"""Time the preparation of a folder of photos, and of ten times as many. The target is at most twelve times as long.

    python benchmarks/preparation.py [--images 1000] [--side 480] [--repeats 3]

The photos are synthetic JPEGs. Start-up is not timed, since a fixed cost would flatter the ratio.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
import time
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from ensemblab.config.specs import DataSpec
from ensemblab.sources.prepare import prepare
from ensemblab.study import Study

CLASSES = 10
TARGET = 12


def write_photos(folder: Path, count: int, side: int) -> None:
    rng = np.random.default_rng(count)
    for index in range(count):
        path = folder / f"class{index % CLASSES}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(rng.integers(0, 256, (side // 8, side // 6, 3), np.uint8))
        blotches.resize((side * 4 // 3, side), Image.Resampling.BILINEAR).save(path, quality=85)


def seconds(photos: Path) -> float:
    with TemporaryDirectory() as study, contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        prepare(DataSpec(name="photos", path=str(photos)), Study.at(Path(study)))
        return time.perf_counter() - start


def peak_megabytes(photos: Path) -> float:
    """Of Python and NumPy, which leaves out the page cache behind the store. A run of its own: tracing is slow."""
    tracemalloc.start()
    seconds(photos)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=1000, help="the smaller count")
    parser.add_argument("--side", type=int, default=480, help="the photos' shorter side")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores; JPEGs of {options.side * 4 // 3} × {options.side}; median of {options.repeats}")
    medians = []
    for count in (options.images, 10 * options.images):
        with TemporaryDirectory() as folder:
            write_photos(Path(folder), count, options.side)
            peak = peak_megabytes(Path(folder))  # also warms the page cache
            medians.append(statistics.median(seconds(Path(folder)) for _ in range(options.repeats)))
        print(f"{count:>9,} images  {medians[-1]:7.2f} s  {count / medians[-1]:7,.0f} a second  {peak:5.0f} MB")
    ratio = medians[1] / medians[0]
    print(f"Ten times the images took {ratio:.1f} times as long; the target is at most {TARGET}.")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
