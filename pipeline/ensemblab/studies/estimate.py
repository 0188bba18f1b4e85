"""Estimate how long jobs take on this machine, by timing a few real steps on random images."""

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ensemblab.config.specs import DataSpec, Job, Plan
from ensemblab.data.store import Data, DataInfo, Split
from ensemblab.methods import method_class
from ensemblab.plan.trying import outline
from ensemblab.study import Study
from ensemblab.training.device import Runtime, set_up
from ensemblab.training.loop import Trainer
from ensemblab.training.shelf import Shelf
from ensemblab.training.workbench import Workbench

ENOUGH = 0.5  # seconds of steps to time for each kind of job


def estimate_seconds(study: Study, plan: Plan, jobs: Iterable[Job]) -> dict[str, float]:
    """By job name: its steps and its held-out passes. Start-up, BatchNorm passes and saving come on top."""
    outlines = {spec.name: _outline(study, spec) for spec in plan.datasets}
    speeds: dict[str, tuple[float, float]] = {}
    seconds = {}
    for job in jobs:
        shape, classes, train, heldout = outlines[job.dataset]
        kind = repr((job.network, job.recipe.batch_size, shape, job.code, job.settings))
        if kind not in speeds:
            speeds[kind] = _seconds_an_image(study, job, random_data(shape, classes, 2 * job.recipe.batch_size))
        seconds[job.name] = job.recipe.epochs * (speeds[kind][0] * train + speeds[kind][1] * heldout)
    return seconds


def random_data(shape: tuple[int, int, int], classes: int, count: int) -> Data:
    """One split of `count` random images, serving as all three."""
    rng = np.random.default_rng(0)
    split = Split(rng.integers(256, size=(count, *shape), dtype=np.uint8), rng.integers(classes, size=count))
    info = DataInfo(
        classes=[str(label) for label in range(classes)],
        shape=shape,
        counts=dict.fromkeys(("train", "val", "test"), count),
        mean=[0.5] * shape[2],
        std=[0.29] * shape[2],
        fingerprint="random",
    )
    return Data(info, split, split, split)


def untrained(job: Job, data: Data, runtime: Runtime, scratch: Path, networks: Path) -> Trainer:
    """The job's real trainer, with random weights in place of a teacher's or a download."""
    job = job.model_copy(update={"network": job.network.model_copy(update={"weights": None})})
    return Trainer(method_class(job, networks.parent)(Workbench(job, data, runtime, Shelf(scratch), networks)))


def _seconds_an_image(study: Study, job: Job, data: Data) -> tuple[float, float]:
    """In training, and in evaluation."""
    runtime = set_up(job.precision, job.deterministic)
    # A rate of almost nothing keeps the weights ordinary: steps on NaN or denormals run at another speed.
    job = job.model_copy(update={"recipe": job.recipe.model_copy(update={"lr": 1e-6})})
    with tempfile.TemporaryDirectory() as scratch:
        trainer = untrained(job, data, runtime, Path(scratch), study.networks)
        speeds = []
        for work in (lambda: trainer.train_epoch(1), lambda: trainer.method.bench.heldout_logits(trainer.method.model)):
            work()
            runtime.wait()
            started, rounds = time.perf_counter(), 0
            while time.perf_counter() - started < ENOUGH:
                work()
                runtime.wait()
                rounds += 1
            speeds.append((time.perf_counter() - started) / rounds / len(data.train))
    return speeds[0], speeds[1]


def _outline(study: Study, spec: DataSpec) -> tuple[tuple[int, int, int], int, int, int]:
    """A data set's shape, classes, and roughly its training and held-out images, without preparing it."""
    shape, classes, images = outline(study, spec)
    counts = (images * (1 - spec.validation), images * (spec.validation or 0.2))
    train, heldout = (round(min(count, spec.limit or count)) for count in counts)
    return shape, classes, train, heldout
