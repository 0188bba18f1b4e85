"""Finished runs' predictors, rebuilt from their weights: for an export, an evaluation, or a student to learn from."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from ensemblab.config.specs import Job
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import blank_data
from ensemblab.data.transforms import Transform
from ensemblab.errors import UserError
from ensemblab.methods import method_class
from ensemblab.models.frozen import Backbone
from ensemblab.models.members import pool
from ensemblab.runs.folder import Run, read_run, weights_file
from ensemblab.runs.planned import Member
from ensemblab.study import Study
from ensemblab.training.checkpoint import WeightStore
from ensemblab.training.context import JobContext
from ensemblab.training.device import Runtime
from ensemblab.training.method import Method


class Part(BaseModel, frozen=True):
    """One job's share of a predictor. `files` has a file for each name that the job gave its weights.

    `preprocessing` is given where it is not that of the whole. A frozen `backbone` is a file too, or else published.
    """

    job: Job
    files: dict[str, str]
    preprocessing: Preprocessing | None = None
    backbone: str | None = None
    scale: PositiveFloat | None = None

    @classmethod
    def of(cls, run: Run, only: str | None = None) -> "Part":
        """The run's predictor, or `only` that one of its networks."""
        files = {name: str(weights_file(run.folder, name)) for name in ([only] if only else run.outcome.networks)}
        return cls(job=run.record.job, files=files, preprocessing=run.record.preprocessing)


class Predictors(nn.Module):
    """Pixels, (batch, height, width, channels), to each part's logits. Heads on one backbone share its pass.

    The parts' files are in `folder`. `networks` and `study` are where the user's networks and methods/ are.
    """

    def __init__(
        self, parts: Sequence[Part], whole: Preprocessing, classes: list[str], folder: Path, networks: Path, study: Path
    ) -> None:
        super().__init__()
        self.transforms, self.bodies, self.networks = (nn.ModuleList() for _ in range(3))
        self.places, backbones = list[int](), dict[str, nn.Module]()
        self.scales = [part.scale for part in parts if part.scale]
        for part in parts:
            spec, stated = part.job.network, part.preprocessing or whole
            body, inputs = None, stated
            if spec.frozen:
                key = repr((stated, spec.backbone))
                body = backbones[key] = backbones.get(key) or _backbone(part, stated, folder, networks)
                width = body(torch.zeros(1, stated.channels, *stated.size)).shape[1]
                inputs = Preprocessing(shape=(1, 1, width), mean=[0.0], std=[1.0])
            # The method is set up as for training, so whatever it did to the network it does again.
            job = part.job.model_copy(update={"network": spec.model_copy(update={"weights": None})})
            with torch.random.fork_rng([]):
                on_cpu, shelf = Runtime(torch.device("cpu"), "float32"), WeightStore(folder, part.files)
                bench = JobContext(job, blank_data(inputs, classes), on_cpu, shelf, networks)
                self.add(stated, method_class(job, study)(bench).predictor(list(part.files)), body)
        self.to(memory_format=torch.contiguous_format).eval().requires_grad_(False)

    def add(self, stated: Preprocessing, network: nn.Module, body: nn.Module | None = None) -> None:
        if body is None or body not in self.bodies:
            self.transforms.append(Transform(stated))
            self.bodies.append(body := body or nn.Identity())
        self.networks.append(network)
        self.places.append(list(self.bodies).index(body))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return self.on([transform(pixels) for transform in self.transforms])

    def on(self, inputs: list[Tensor]) -> list[Tensor]:
        """For the outputs of `transforms`. Every network can take the plain layout."""
        inputs = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
        inputs = [body(x) for body, x in zip(self.bodies, inputs, strict=True)]
        return [network(inputs[place]) for network, place in zip(self.networks, self.places, strict=True)]

    @torch.no_grad()
    def require_as_scored(self, pixels: Tensor, members: Sequence[Member], runs: Mapping[str, Run], gap: float) -> None:
        """On the first test images. Weights still load after many an edit to the code, but are then another model."""
        for member, logits in zip(members, self(pixels), strict=True):
            saved = np.asarray(runs[member.scored_in[0]].array(f"test_{member.scored_in[1]}"))[: len(pixels)]
            found = pool(logits).cpu().numpy()
            if found.shape != saved.shape or not np.allclose(found, saved, atol=gap * max(1, np.abs(saved).max())):
                raise UserError(
                    f"{member.job.name} no longer gives the logits that it was scored on: the code of "
                    f"{member.job.network.arch} or of its method has changed since it trained, or its predictor "
                    "depends on more than its saved weights. Undo that, or run `dvc repro`."
                )

    def together(self, each: list[Tensor]) -> Tensor:
        """The logits of their mean probabilities or, where the parts have scales, the sum of their scaled logits."""
        logits = [pool(own.float()) for own in each]
        if self.scales:
            return torch.stack([scale * own for scale, own in zip(self.scales, logits, strict=True)]).sum(0)
        return logits[0] if len(logits) == 1 else pool(torch.stack(logits))


def _backbone(part: Part, stated: Preprocessing, folder: Path, networks: Path) -> nn.Module:
    spec = part.job.network.model_copy(update={"weights": None} if part.backbone else {})
    body = Backbone(spec, stated.channels, stated.size, networks)
    if part.backbone:
        WeightStore(folder, {"backbone": part.backbone}).load("backbone", body.network)
    return body


class Teachers(nn.Module):
    """A student's inputs to its teachers' centred logits. Each sees the student's own view (Beyer et al., 2022)."""

    def __init__(self, predictors: Predictors, bench: JobContext) -> None:
        super().__init__()
        self.predictors, self.own = predictors, Transform(bench.preprocessing)
        self.on_features, self.channels = bench.job.network.frozen, bench.preprocessing.shape[2]
        if self.on_features:
            predictors.bodies = nn.ModuleList([nn.Identity()])

    def forward(self, inputs: Tensor) -> Tensor:
        views = [inputs] if self.on_features else [self._view(inputs, each) for each in self.predictors.transforms]  # type: ignore[arg-type]
        logits = self.predictors.together(self.predictors.on(views))
        return logits - logits.mean(-1, keepdim=True)

    def _view(self, inputs: Tensor, theirs: Transform) -> Tensor:
        if theirs.size != self.own.size:
            inputs = F.interpolate(inputs, theirs.size, mode="bilinear", antialias=True)
        return theirs.standardise((inputs.permute(0, 2, 3, 1) * self.own.std + self.own.mean)[..., : self.channels])


def method_of(study: Study, job: Job) -> Callable[[JobContext], Method]:
    """The job's method, which is given the runs that it learns from."""
    method = method_class(job, study.root)

    def taught(bench: JobContext) -> Method:
        parts, classes = [Part.of(read_run(study.run(name))) for name in job.taught_by], bench.data.info.classes
        predictors = Predictors(parts, bench.preprocessing, classes, study.root, study.networks, study.root)
        bench.teachers = Teachers(predictors, bench).to(bench.runtime.device).eval()
        return method(bench)

    return taught if job.teachers else method
