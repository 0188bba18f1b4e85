"""The models that `init` offers a user's images: the largest that this machine's speeds and the hours allow."""

import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from ensemblab.config.catalog import TIMM
from ensemblab.config.sections import Speed
from ensemblab.config.settings import Network
from ensemblab.errors import UserError, warn
from ensemblab.models.weights import pin_published
from ensemblab.plan.params import Params
from ensemblab.plan.planner import make_plan
from ensemblab.schedule.budget import FEATURES, HEADS, SCALING, TOGETHER, Counts, Spending
from ensemblab.schedule.display import duration
from ensemblab.schedule.placement import Resources, local_jobs, this_machine
from ensemblab.sources.own import Survey
from ensemblab.studies.estimate import time_network
from ensemblab.studies.recipe import FINE_TUNING, HEAD, HIDDEN, own_params, own_text
from ensemblab.study import Study

PHOTO = 64  # pixels. Smaller images also get a network that trains from scratch
PIXELS = (96, 112, 128, 160, 192, 224)
START_UPS = 7  # the stages, MLflow and the report take about as long as so many imports of torch and timm
BUSY = 1.1  # a study took 1.06 and 1.16 times as long as one thread on an idle machine foretold
DECODING = 0.004  # seconds to prepare a photo
FINE_TUNING_SHARE, EPOCHS = 0.6, (2, 30)  # of the hours, for the first fine-tunings; and their fewest and most epochs
SCOUTING = 0.04  # of the hours, for the sample's features. Its validation images and probes take as much again
ENOUGH = 3  # epochs, for two fine-tunings to be worth more than one
UNEVEN = "The classes are uneven, so training draws them equally often, and the score is balanced accuracy."


@dataclass(frozen=True)
class Candidate:
    """It sees a multiple of `patch` pixels. One with a `body_lr` is fine-tuned too."""

    name: str
    arch: str
    patch: int = 16
    body_lr: float | None = None
    frozen_share: float = 0.0

    def side(self, pixels: int) -> int:
        return round(pixels / self.patch) * self.patch


# All under Apache 2.0. docs/budget.md says how they were chosen.
SMALL = (
    Candidate("convnext", f"{TIMM}convnext_tiny.fb_in22k", 16, 0.3, 0.7),
    Candidate("dinov2", f"{TIMM}vit_small_patch14_dinov2.lvd142m", 14, 0.05, 0.64),
    Candidate("mobilenet", f"{TIMM}mobilenetv4_conv_small.e2400_r224_in1k"),
)
LARGE = (
    Candidate("convnext_base", f"{TIMM}convnext_base.fb_in22k", 16, 0.1, 0.3),
    Candidate("dinov2_base", f"{TIMM}vit_base_patch14_dinov2.lvd142m", 14, 0.02, 0.3),
)
ROOM_FOR_LARGE = 24  # epochs of the small ones, which cost about a quarter as much


class Sizing:
    """Each candidate is timed once, at `self.timed_at` pixels. Its cost at other sizes goes by their area."""

    def __init__(self, data: Survey, hours: float, gpu: bool, networks: Path) -> None:
        self.data, self.gpu, self.networks, self.timed_at = data, gpu, networks, 224 if gpu else 128
        machine = this_machine(os.environ.get("ENSEMBLAB_DEVICE"))
        self.workers = max(1, len(machine.gpus)) if gpu else local_jobs(Resources(), machine)
        self.share_cores = not gpu and not Resources().chosen_threads
        torch.set_num_threads(Resources().chosen_threads or max(1, machine.cores // self.workers))
        test = data.test_images or round(0.2 * data.train_images)
        left = data.train_images - test * (not data.test_images)
        val = data.val_images or round(0.1 * left)
        self.counts = Counts(left - val * (not data.val_images), val, test)
        self.images = self.counts.train + val + test
        import timm  # noqa: F401  # part of every stage's start

        self.overhead = START_UPS * _own_seconds()[0] + DECODING * self.images * (data.kind != "npz")
        self.seconds = max(3600 * hours - self.overhead, 1)
        self.timed: dict[Candidate, tuple[Speed, int]] = {}

    def add(self, candidates: tuple[Candidate, ...], required: bool) -> None:
        """Those whose weights can be had, or else all that are `required`."""
        for each in candidates:
            try:
                pin_published(each.arch)
            except UserError as error:
                warn(str(error) + " The study goes without it." * (not required))
                if not required:
                    continue
            spec = Network(
                arch=each.arch, resize=each.side(self.timed_at), frozen=not each.body_lr, frozen_share=each.frozen_share
            )
            self.timed[each] = time_network(spec, (self.timed_at, self.timed_at, 3), self.networks)

    def speed(self, candidate: Candidate, pixels: int) -> Speed:
        own, area = self.timed[candidate][0], (candidate.side(pixels) / candidate.side(self.timed_at)) ** 2
        return Speed(start=own.start, predict=BUSY * own.predict * area, train=BUSY * own.train * area)

    def share(self, seconds: float, jobs: int) -> float:
        """Of the hours, for so many jobs of `seconds` each, side by side."""
        speed_up = max(1, self.workers // jobs) ** (SCALING * self.share_cores) * min(1, self.workers / jobs)
        return float(seconds / speed_up / self.seconds)

    def pixels(self) -> int:
        """Up to 128, as many as leave time for the features. Beyond that, fine-tuning must get its epochs too."""

        def fits(pixels: int) -> bool:
            speeds = {each: self.speed(each, pixels) for each in self.timed}
            features = [self.share(speed.predict * self.images, 1) for speed in speeds.values()]
            if pixels <= 128:
                return max(features, default=0) <= FEATURES
            epochs = [self.fitting(speed, TOGETHER) for each, speed in speeds.items() if each.body_lr]
            return sum(features) <= FEATURES / 2 and all(count > ENOUGH for count in epochs)

        return max((size for size in PIXELS if size <= max(self.data.side, 160) and fits(size)), default=PIXELS[0])

    def fitting(self, speed: Speed, jobs: int) -> int:
        """The epochs that fine-tuning's share of the hours gives each of so many jobs side by side."""
        left = 1 - 2 * SCOUTING - HEADS - self.share(speed.predict * self.images, 1)
        seconds = min(FINE_TUNING_SHARE, left) / self.share(1, jobs) - speed.predict * self.counts.other
        return int(seconds / (speed.train * self.counts.train + speed.predict * self.counts.val))

    def epochs(self, speed: Speed) -> int:
        """For two fine-tunings side by side or, if those would be too short, for one with all the workers."""
        pair, alone = self.fitting(speed, TOGETHER), min(self.fitting(speed, 1), ENOUGH + 1)
        return min(max(pair if pair >= ENOUGH else alone, EPOCHS[0]), EPOCHS[1])

    def models(self, pixels: int) -> dict[str, tuple[dict[str, Any], Speed]]:
        found, flop = {}, _product_seconds(self.gpu)
        for each, (_, width) in self.timed.items():
            weights = (width + self.data.classes) * HIDDEN
            head = {"train": 6 * weights * flop + 1e-5, "probe": 2500 * width * self.data.classes * flop + 1e-3}
            network, speed = {"arch": each.arch, "resize": each.side(pixels)}, self.speed(each, pixels)
            found[each.name] = network | HEAD, speed.model_copy(update=head)
            if each.body_lr:
                own = {"frozen_share": each.frozen_share, "epochs": self.epochs(speed), "body_lr": each.body_lr}
                found[f"{each.name}_tuned"] = network | own | FINE_TUNING, speed
        if self.data.side < PHOTO:
            network = {"arch": "small-cnn", "args": {"width": 64 if self.gpu else 16}}
            speed = time_network(Network.model_validate(network), (*self.data.sides, 3), self.networks)[0]
            recipe = {"lr": 0.1, "batch_size": 128 if self.counts.train > 2000 else 32, "pad": self.data.side // 16}
            found["cnn"] = network | {"epochs": self.epochs(speed), **recipe, "flip": True}, speed
        return found


def _own_seconds() -> tuple[float, float]:
    """This process's so far: of the CPU, and on the clock."""
    return time.process_time(), time.time() - psutil.Process().create_time()


def _product_seconds(gpu: bool) -> float:
    """For each FLOP of a head's products. On a GPU they cost nothing beside the launches."""
    inputs, started = torch.ones(512, 512), time.perf_counter()
    for _ in range(20):
        inputs @ inputs
    return (time.perf_counter() - started) / (20 * 2 * 512**3) * (not gpu)


def sized_study(
    path: Path, data: Survey, gpu: bool, hours: float, pixels: int | None, decision: dict[str, Any] | None
) -> tuple[str, list[str]]:
    """The text of its params.yaml, and the study in words."""
    with tempfile.TemporaryDirectory() as scratch:
        sizing = Sizing(data, hours, gpu, (study := Study.at(Path(scratch))).networks)
        sizing.add(SMALL, required=False)
        if not sizing.timed and data.side >= PHOTO:
            sizing.add(SMALL[:1], required=True)
        side = pixels or sizing.pixels()
        speeds = [sizing.speed(each, side) for each in sizing.timed if each.body_lr]
        if speeds and min(map(sizing.epochs, speeds)) >= ROOM_FOR_LARGE:
            sizing.add(LARGE, required=False)
        found = sizing.models(side)
        seen = max((own.get("resize", 0) for own, _ in found.values()), default=0)
        stored = 0 if data.kind == "npz" else max(8, data.side if data.side < PHOTO else min(data.side, seen))
        each_image = sizing.share(sum(speed.predict for own, speed in found.values() if own.get("frozen")), 1)
        budget = {
            "hours": hours,
            "planned": hours,
            "overhead": round(sizing.overhead + _own_seconds()[1]),
            "workers": sizing.workers,
            "share_cores": sizing.share_cores,
            "sample": min(max(int(round(SCOUTING / (each_image or 1), -2)), 200, min(5 * data.classes, 500)), 5000),
            "seconds": {name: {k: float(f"{v:.3g}") for k, v in speed if v} for name, (_, speed) in found.items()},
        }
        params = own_params(path, data, stored, {name: own for name, (own, _) in found.items()}, budget)
        params |= {"decision": decision} if decision else {}
        spending = Spending(make_plan(Params.model_validate(params), study), sizing.counts, {})
    steps = [f"  {step.title} ({duration(step.seconds)})" for step in spending.steps()]
    words = [
        f"{data.train_images:,} images of about {data.side} pixels in {data.classes} classes; "
        f"{'a' if gpu else 'no'} GPU found.",
        *[UNEVEN] * data.uneven,
        "The hours are spent in this order. Results on validation images may change the later steps:",
        *steps,
        f"Estimate: about {duration(spending.spent)} on this machine, `init` included, of the {hours:g} h given.",
        *["No study of these images is smaller."] * (spending.spent > 3600 * hours),
        "Fine-tuning crops and mirrors images. Where that changes their meaning, set min_area: 1 or flip: false.",
    ]
    return own_text(params, words), words
