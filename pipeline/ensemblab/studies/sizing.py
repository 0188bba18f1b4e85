"""The largest study of a user's images that this machine can run in so many hours."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ruamel.yaml import YAML

from ensemblab.methods import method_class
from ensemblab.plan.params import Params
from ensemblab.plan.planner import make_plan
from ensemblab.schedule.placement import Resources, local_jobs, this_machine
from ensemblab.sources.own import Survey
from ensemblab.studies.estimate import Outline, Stopwatch, duration, start_up_seconds
from ensemblab.studies.recipe import PHOTO, Size, further_arms, pick_recipe, usual_size
from ensemblab.study import Study

JOB = 0.5  # seconds to build a job's network, and to save and store its run
START_UPS = 5  # the plan, the pool, MLflow and the report take about as long as so many imports of torch
DECODING = 0.005  # seconds to prepare a photo


class Costs:
    """The seconds that `dvc repro` would take. A method is timed when a size first has it."""

    def __init__(self, default: str, path: Path, data: Survey, gpu: bool, usual: Size, study: Study) -> None:
        text, _ = pick_recipe(default, path, data, gpu, replace(usual, seeds=1, trials=0, arms=further_arms(data)))
        self.plan = make_plan(Params.model_validate(YAML(typ="safe").load(text)), study)
        self.workers = local_jobs(Resources(), machine := this_machine(os.environ.get("ENSEMBLAB_DEVICE")))
        self.stopwatch = Stopwatch(study, Resources().chosen_threads or max(1, machine.cores // self.workers))
        self.epochs, self.further = usual.epochs, further_arms(data)
        spec = self.plan.datasets[0]
        test = data.test_images or round(spec.test * data.train_images)
        left = data.train_images - test * (not data.test_images)
        val = data.val_images or round(spec.validation * left)
        shape = (spec.size or data.sides[0], spec.size or data.sides[1], data.channels)
        self.data = Outline(shape, data.classes, left - val * (not data.val_images), val, test)
        self.start_up = START_UPS * start_up_seconds("timm" if data.side >= PHOTO else "torch")
        self.preparation = DECODING * (self.data.train + val + test) * (data.kind != "npz")

    def __call__(self, size: Size) -> float:
        seconds, jobs = 0.0, 0
        for job in (job for job in self.plan.jobs if job.arm not in self.further or job.arm in size.arms):
            info, (epoch, scoring) = self.plan.info(job), self.stopwatch.seconds(job, self.data)
            training = epoch * job.recipe.epochs * (size.epochs / self.epochs if info.budgeted else 1)
            tried = size.trials and size.trials + 1  # with one of the two spare trials
            trials = tried * method_class(job).tuned if info.compared else min(tried, 1)
            seconds += size.seeds * (training + scoring + JOB) + trials * (size.share * training + JOB)
            jobs += size.seeds * (job.teacher is None)
        return self.preparation + self.start_up + seconds / min(self.workers, jobs)


def first_looks(usual: Size) -> list[Size]:
    """One untuned seed, from the least that has a teacher and a student."""
    return [replace(usual, epochs=epochs, seeds=1, trials=0) for epochs in range(2, usual.epochs + 1)]


def verdicts(usual: Size, arms: tuple[str, ...]) -> Iterator[Size]:
    """In the order in which more hours are spent. Every arm weakens the others' verdicts, so most wait for seeds."""
    yield from (replace(usual, epochs=epochs) for epochs in range((usual.epochs + 1) // 2, usual.epochs + 1))
    yield from (replace(usual, arms=arms[:count]) for count in (1, 2))
    yield replace(usual, arms=arms[:2], trials=5)
    yield from (replace(usual, arms=arms[:count], trials=5, seeds=5) for count in range(2, len(arms) + 1))
    yield from (replace(usual, epochs=k * usual.epochs, arms=arms, trials=8, seeds=5, share=1.0) for k in (1, 2))


def largest(usual: Size, arms: tuple[str, ...], cost: Callable[[Size], float], seconds: float) -> Size | None:
    for sizes in (verdicts(usual, arms), first_looks(usual)):
        if fitting := list(takewhile(lambda size: cost(size) <= seconds, sizes)):
            return fitting[-1]
    return None


def sized_recipe(
    default: str, path: Path, data: Survey, gpu: bool, hours: float, pixels: int | None = None
) -> tuple[str, list[str]]:
    """As `pick_recipe`, with the estimate among its words. Pixels are given up if nothing else fits, unless named."""
    usual, arms = usual_size(data, gpu), further_arms(data)
    usual = replace(usual, crop=pixels or usual.crop)
    smaller = [replace(usual, crop=crop) for crop in (128, 96, PHOTO) if crop < (usual.crop or 0) and not pixels]
    with tempfile.TemporaryDirectory() as scratch:
        for shape in (usual, *smaller):
            cost = Costs(default, path, data, gpu, shape, Study.at(Path(scratch)))
            if shape is usual:
                verdict = cost(next(verdicts(usual, arms)))
            if size := largest(shape, arms, cost, 3600 * hours):
                break
        size = size or first_looks(shape)[0]
        seconds = cost(size)
    notes = [f"Estimate: `dvc repro` takes about {duration(seconds)} on this machine, of the {hours:g} h given."]
    if seconds > 3600 * hours:
        notes.append("No study of these images is smaller. To try the wiring on a few of them, set trial: true.")
    if size.seeds == 1:
        notes.append(
            "You get a model to export and a score for each method, but no verdicts. "
            f"For verdicts, use --hours {math.ceil(verdict / 360) / 10:g} or more."
            + " A smaller --pixels needs less."
            * ((usual.crop or 0) > PHOTO)
        )
    return pick_recipe(default, path, data, gpu, size, notes)
