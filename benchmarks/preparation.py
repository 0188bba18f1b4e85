"""Prepare a folder of photos and train on it, and the same for ten times as many.

Preparation should take at most twelve times as long, and training's memory should stay flat.

    python benchmarks/preparation.py [--images 1000] [--side 480] [--repeats 3]

The photos are synthetic JPEGs. Start-up is not timed, since a fixed cost would flatter the ratio.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import statistics
import sys
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from PIL import Image

from ensemblab.config.settings import Network, Recipe
from ensemblab.config.specs import DataSpec, Job
from ensemblab.data.store import read_data
from ensemblab.sources.prepare import prepare
from ensemblab.studies.estimate import untrained
from ensemblab.study import Study
from ensemblab.training.device import set_up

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


def training_megabytes(photos: Path) -> float:
    """The most that an epoch holds, apart from the page cache. For a process of its own, on Linux."""
    with TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        study, samples = Study.at(Path(folder)), []
        prepare(DataSpec(name="photos", path=str(photos)), study)
        network, recipe = Network(resize=32), Recipe(epochs=1)
        job = Job(method="sgd", code="sgd:Sgd", dataset="photos", model="cnn", seed=1, network=network, recipe=recipe)
        trainer = untrained(job, read_data(study.data("photos")), set_up(), study.root, study.networks)
        trainer.method.between_steps = lambda *_: samples.append(psutil.Process().memory_info())
        list(trainer.epochs())
    return max(memory.rss - memory.shared for memory in samples) / 1e6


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
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                training = fresh.submit(training_megabytes, Path(folder)).result()
        print(f"{count:>9,} images: prepared in {medians[-1]:.2f} s and {peak:.0f} MB, trained in {training:.0f} MB")
    ratio = medians[1] / medians[0]
    print(f"Ten times the images took {ratio:.1f} times as long; the target is at most {TARGET}.")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
