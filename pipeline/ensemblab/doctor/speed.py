"""Time the papers' networks beside the papers' style of loop, and estimate each preset's hours."""

import os
import time
from collections.abc import Iterator
from itertools import islice

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from ensemblab.config.catalog import TIMM
from ensemblab.config.specs import Job
from ensemblab.doctor.checks import job_of
from ensemblab.models.build import build_model
from ensemblab.plan.load import parse_params, read_yaml
from ensemblab.plan.planner import make_plan
from ensemblab.schedule.display import duration
from ensemblab.studies.estimate import Outline, Stopwatch, outline_of, random_data
from ensemblab.studies.scaffold import presets
from ensemblab.training.device import Runtime

NETWORK_COLUMNS = ("Network", "Batch", "Papers' loop, images/s", "ensemblab, images/s", "Ratio")
PRESET_COLUMNS = ("Preset", "Jobs", "Training time")
NETWORKS = ("vgg16", "preresnet164", "wrn28x10", "lenet5")
CPU_BATCH = {"vgg16": 64, "preresnet164": 32, "wrn28x10": 8, TIMM: 4}  # so that a step takes a second or two
SECONDS = 2.0  # to time the papers' loop for


def time_networks(stopwatch: Stopwatch, runtime: Runtime) -> Iterator[tuple[str, ...]]:
    for arch in NETWORKS:
        job = _stand_in(job_of("plain", arch, batch_size=128), runtime)
        ours = 1 / stopwatch.seconds(job, Outline((32, 32, 3), 10, train=1, val=0, test=0))[0]
        theirs = papers_loop(job, runtime)
        yield arch, str(job.recipe.batch_size), f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:.1f}"


def time_presets(stopwatch: Stopwatch, runtime: Runtime) -> Iterator[tuple[str, ...]]:
    for name, path in presets().items():
        plan = make_plan(parse_params(read_yaml(path), stopwatch.study), stopwatch.study)
        data = {spec.name: outline_of(stopwatch.study, spec) for spec in plan.datasets}
        epochs = ((j.recipe.epochs, stopwatch.seconds(_stand_in(j, runtime), data[j.dataset])) for j in plan.jobs)
        yield name, str(len(plan.jobs)), duration(sum(count * epoch + scoring for count, (epoch, scoring) in epochs))


def _stand_in(job: Job, runtime: Runtime) -> Job:
    """Plain training of its network, or with STE layers, which cost far more. Timing every method takes too long."""
    caps = [n for arch, n in CPU_BATCH.items() if runtime.device.type == "cpu" and job.network.arch.startswith(arch)]
    method = "ste_dropout" if job.code.startswith("ste:Ste") else "plain"
    timed = job_of(method, batch_size=min([job.recipe.batch_size, *caps]))
    return timed.model_copy(update={"network": job.network, "precision": runtime.precision})


class Pictures(Dataset[tuple[torch.Tensor, int]]):
    """As torchvision's CIFAR, with the papers' augmentation of one image at a time."""

    def __init__(self) -> None:
        self.split = random_data((32, 32, 3), 10, 1000).train
        steps = transforms.ToPILImage(), transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.29)])

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.split.images[index % 1000]), int(self.split.labels[index % 1000])


def papers_loop(job: Job, runtime: Runtime) -> float:
    """Images a second with a DataLoader, eager float32, torch's default TF32, and the loss read back at every step."""
    device, size = runtime.device, job.recipe.batch_size
    workers = min(12, os.cpu_count() or 1) if device.type == "cuda" else 0
    batches = iter(DataLoader(Pictures(), size, sampler=range(10**9), num_workers=workers, pin_memory=workers > 0))
    model = build_model(job.network.arch, 10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, weight_decay=5e-4)

    def train(steps: int) -> None:
        for images, labels in islice(batches, steps):
            loss = F.cross_entropy(model(images.to(device, non_blocking=True)), labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()

    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        train(1 + 2 * workers)  # which uses up the batches that were read ahead
        started, steps = time.perf_counter(), 0
        while time.perf_counter() - started < SECONDS:
            train(1)
            steps += 1
    return steps * size / (time.perf_counter() - started)
