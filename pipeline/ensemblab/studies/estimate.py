"""Estimate how long jobs take on this machine, by timing a few real steps on random images."""

import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

from ensemblab.config.sections import Speed
from ensemblab.config.settings import Network
from ensemblab.config.specs import OWN, DataSpec, Job, Plan
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import Data, DataInfo, Split
from ensemblab.data.transforms import Transform
from ensemblab.errors import TRACEBACK, UserError, explain
from ensemblab.methods import method_class
from ensemblab.models.frozen import Backbone, freeze_blocks
from ensemblab.plan.dry_run import outline
from ensemblab.study import Study
from ensemblab.training.checkpoint import WeightStore
from ensemblab.training.context import JobContext
from ensemblab.training.device import Runtime, set_up
from ensemblab.training.features import BATCH
from ensemblab.training.loop import Trainer

ENOUGH = 0.5  # seconds of steps to time for each kind of job


@dataclass(frozen=True)
class Outline:
    """A data set's stored shape and classes, and the images in each split."""

    shape: tuple[int, int, int]
    classes: int
    train: int
    val: int
    test: int


class Stopwatch:
    """Times each kind of job once, when it is first asked about."""

    def __init__(self, study: Study, threads: int | None = None) -> None:
        torch.set_num_threads(threads or torch.get_num_threads())
        self.study, self.speeds = study, dict[str, tuple[float, float, int]]()

    def seconds(self, job: Job, data: Outline) -> tuple[float, float]:
        """Of an epoch with its held-out pass, and of the final BatchNorm passes and scoring."""
        kind = repr((job.network, job.recipe.batch_size, data.shape, job.code, job.settings))
        if kind not in self.speeds:
            with _own_errors(self.study, job):
                self.speeds[kind] = _seconds_an_image(self.study, job, data)
        step, look, passes = self.speeds[kind]
        return step * data.train + look * (data.val or data.test), look * (passes * data.train + data.val + data.test)


@contextmanager
def _own_errors(study: Study, job: Job) -> Iterator[None]:
    """A mistake in the user's method is named with its line."""
    try:
        yield
    except Exception as error:
        if not job.code.startswith(OWN) or explain(error):
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if study.methods in Path(f.filename).parents]
        where = f", at line {frames[-1].lineno} of {Path(frames[-1].filename).name}" if frames else ""
        raise UserError(
            f"{job.folder} fails on random images{where}: {error!r}. {TRACEBACK}=1 shows the traceback."
        ) from error


def estimate_seconds(study: Study, plan: Plan, jobs: Sequence[Job]) -> dict[str, float]:
    """By job name, without its start-up."""
    used, stopwatch = {job.dataset for job in jobs}, Stopwatch(study)
    outlines = {spec.name: outline_of(study, spec) for spec in plan.datasets if spec.name in used}
    timed = ((job, *stopwatch.seconds(job, outlines[job.dataset])) for job in jobs)
    seconds = {job.name: job.recipe.epochs * epoch + scoring for job, epoch, scoring in timed}
    for job in {(job.dataset, repr(job.network.backbone)): job for job in jobs if job.network.frozen}.values():
        data = outlines[job.dataset]  # its features, unless they are stored already
        seconds[job.name] += _backbone(study, job, data)[0].predict * (data.train + data.val + data.test)
    return seconds


def _backbone(study: Study, job: Job, data: Outline) -> tuple[Speed, int]:
    return _timed_once(job.network.backbone.model_dump_json(), data.shape, study.networks)


@cache
def _timed_once(spec: str, shape: tuple[int, int, int], networks: Path) -> tuple[Speed, int]:
    return time_network(Network.model_validate_json(spec), shape, networks)


def time_network(spec: Network, shape: tuple[int, int, int], networks: Path) -> tuple[Speed, int]:
    """With random weights, on stored images of that shape. Also returns the width of its features."""
    runtime, started = set_up("auto"), time.perf_counter()
    stated = Preprocessing(shape=shape, resize=spec.resize, crop=spec.crop, mean=[0.5] * 3, std=[0.3] * 3)
    stated = stated.for_backbone(spec, {"mean": stated.mean, "std": stated.std, "interpolation": "bicubic"})
    backbone = Backbone(spec.model_copy(update={"weights": None}), 3, stated.size, networks)
    start, transform = time.perf_counter() - started, Transform(stated).to(runtime.device)
    backbone.to(runtime.device, memory_format=None if runtime.device.type == "mps" else torch.channels_last)  # type: ignore[call-overload]
    pixels = torch.from_numpy(random_data(shape, 2, BATCH).train.images).to(runtime.device)

    def step() -> None:
        with runtime.autocast():
            backbone(transform(pixels)).float().square().mean().backward()

    predict = _seconds(lambda: backbone(transform(pixels)), runtime) / BATCH
    width = backbone(transform(pixels[:1])).shape[1]
    backbone.train().requires_grad_(True)
    if spec.frozen_share:
        freeze_blocks(backbone.network, spec.frozen_share)
    return Speed(start=start, predict=predict, train=predict if spec.frozen else _seconds(step, runtime) / BATCH), width


def _seconds(work: Callable[[], object], runtime: Runtime, clock: Callable[[], float] = time.perf_counter) -> float:
    """Of one call, after a first that sets things up."""
    work()
    runtime.wait()
    started, rounds = clock(), 0
    while clock() - started < ENOUGH:
        work()
        runtime.wait()
        rounds += 1
    return (clock() - started) / rounds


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
    return Trainer(method_class(job, networks.parent)(JobContext(job, data, runtime, WeightStore(scratch), networks)))


def _seconds_an_image(study: Study, job: Job, outline: Outline) -> tuple[float, float, int]:
    """In training and in evaluation, and the method's BatchNorm passes."""
    runtime = set_up(job.precision, job.deterministic)
    batches = 16 if runtime.device.type == "cuda" else 1  # a GPU would otherwise be timed on an epoch's set-up
    shape = (1, 1, _backbone(study, job, outline)[1]) if job.network.frozen else outline.shape
    data = random_data(shape, outline.classes, batches * job.recipe.batch_size)
    # A rate of almost nothing keeps the weights ordinary: steps on NaN or denormals run at another speed.
    recipe = {"lr": 1e-6, "epochs": max(job.recipe.epochs, 256 // batches)}  # steps enough for any method's members
    job = job.model_copy(update={"recipe": job.recipe.model_copy(update=recipe)})
    with tempfile.TemporaryDirectory() as scratch:
        trainer = untrained(job, data, runtime, Path(scratch), study.networks)

        def first_epoch() -> None:
            trainer.optimizer.steps = 0
            trainer.train_epoch(1)

        works = (first_epoch, lambda: trainer.method.bench.heldout_logits(trainer.method.model))
        step, look = (_seconds(work, runtime, trainer.clock) / len(data.train) for work in works)
    return step, look, trainer.method.batchnorm_passes()


def outline_of(study: Study, spec: DataSpec) -> Outline:
    """Roughly, without preparing it."""
    shape, classes, images = outline(study, spec)
    train = min(images * (1 - spec.validation), spec.train_images or images)
    counts = train, images * spec.validation, images * spec.test
    return Outline(shape, classes, *(round(min(count, spec.limit or count)) for count in counts))
