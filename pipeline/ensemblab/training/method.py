"""What a method is: its settings, its teacher, its loss, its hooks and its way of predicting."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ensemblab.config import settings as config
from ensemblab.config.catalog import Architecture
from ensemblab.config.settings import Space
from ensemblab.config.specs import Job
from ensemblab.models.members import Members, pool
from ensemblab.models.surgery import fold
from ensemblab.runs.folder import Row
from ensemblab.training.context import JobContext
from ensemblab.training.metrics import scores
from ensemblab.training.optimizer import Optimizer, scheduled

Faults = Iterator[tuple[str, str]]  # a setting's name, or "" for the whole arm, and what is wrong
Count = Annotated[int, Field(ge=2, le=256)]  # of members, passes or samples


@dataclass
class Delivery:
    """`networks` names the saved weights that predict. `arrays` go into the run's logits file."""

    networks: list[str]
    parameters: int
    arrays: dict[str, Tensor] = field(default_factory=dict)
    selected_epoch: int | None = None


class Method:
    """Plain training. A method overrides what defines it, and docs/own-method.md says how.

    A built-in method keeps whatever must survive a restart in `state`, as a module or buffer.
    Steps count from 0 in each job.
    """

    id: ClassVar[str]  # a built-in method's name in params.yaml
    label: ClassVar[str]
    starts_from: ClassVar[str | None] = None  # the method of its teacher
    baselines: ClassVar[tuple[str, ...]] = ()  # what it is compared with, besides plain training
    recipe_defaults: ClassVar[Mapping[str, Any]] = {}  # in place of the model's
    search: ClassVar[Mapping[str, Space]] = {}  # at most two settings to tune, besides the rate
    tuned: ClassVar[bool] = True  # false for a method without a rate, which gets no trials
    budgeted: ClassVar[bool] = True  # false for a cheap reference, which the report says is far below the budget
    rate_settings: ClassVar[tuple[str, ...]] = ()  # settings that are rates too, and move with the tuned one
    can_teach: ClassVar[bool] = True  # whether it ends as the plain network, for a student to start from
    auto_schedule: ClassVar[str] = "plateau"  # what the recipe's `schedule: auto` stands for
    capturable: ClassVar[bool]

    class Settings(config.Settings):
        pass

    def __init__(self, bench: JobContext, model: nn.Module | None = None) -> None:
        self.bench = bench
        self._read_job(bench.job, len(bench.data.info.classes))
        self.steps = self.recipe.epochs * bench.steps_per_epoch
        self.steps_done = torch.zeros((), dtype=torch.int64, device=bench.runtime.device)
        if bench.job.teacher or self.starts_from:
            self.teacher = bench.teachers or copy.deepcopy(bench.network).eval().requires_grad_(False)
        self.model = (self.build(bench.network) if model is None else model).to(bench.runtime.device)
        self.state = nn.ModuleDict({"model": self.model})
        self.__post_init__()

    def _read_job(self, job: Job, classes: int) -> None:
        self.recipe, self.classes, self._keeps = job.recipe, classes, job.keeps
        self.settings: Any = self.Settings.model_validate(job.settings, strict=False)
        self.pretrained = bool(job.network.weights or job.teacher or "trained" in job.keeps)

    def __post_init__(self) -> None:
        """Whatever else the method needs, once `model` is built."""

    @classmethod
    def check(cls, job: Job, settings: Any, network: Architecture | None, validated: bool) -> Faults:
        """What cannot work, for the plan to refuse. `network` is a built-in one's facts."""
        yield from ()

    @classmethod
    def inert(cls, settings: Any, recipe: config.Recipe) -> set[str]:
        """The settings and keys of the recipe that the others leave without effect, so that tuning skips them."""
        return set()

    def build(self, network: nn.Module) -> nn.Module:
        """The model to train, from the network with its starting weights."""
        return network

    def rate(self, step: int) -> float:
        return self.schedule(step, self.steps)

    def schedule(self, step: int, steps: int, final: float | None = None) -> float:
        """The recipe's rate at `step` of a stretch of `steps`, warm-up included. It falls to `final`, if given."""
        shape = self.auto_schedule if self.recipe.schedule == "auto" else self.recipe.schedule
        return scheduled(shape, step, steps, self.recipe.lr, self.recipe.warmup, final)

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The recipe's cross-entropy, averaged over the batch. Under mixup or CutMix `labels` are (batch, classes)."""
        return F.cross_entropy(logits, labels, label_smoothing=self.recipe.label_smoothing)

    def arrange_images(self, shuffled: Tensor) -> Tensor:
        """The indices of an epoch's images, in order. Their number is the budget, and stays."""
        return shuffled

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The float32 loss, and the (batch, classes) logits. This runs under autocast."""
        logits = self.model(images).float()
        return self.criterion(logits, labels), logits

    def bring_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
        """An optimiser in place of the recipe's. It is stepped with a closure, at the rate times each `lr_share`."""

    def end_step(self) -> None:
        """After each update, without gradients. It is part of the step, so count with the tensor `steps_done`."""

    def between_steps(self, done: int, optimizer: Optimizer) -> None:
        """After each step and outside its graph, so any Python goes. Change tensors in place."""

    def end_epoch(self, epoch: int) -> None:
        """Work that is part of training, and so on its clock."""

    def evaluate(self, epoch: int) -> Row:
        """The epoch's held-out metrics. The clock is stopped, so weights are saved here too."""
        return self.heldout_scores(self.model)

    def heldout_scores(self, model: nn.Module, prefix: str = "heldout") -> Row:
        return scores(prefix, pool(self.bench.heldout_logits(model)), self.bench.heldout_labels)

    def batchnorm_passes(self) -> int:
        """How often the result needs BatchNorm's statistics recomputed, which counts among the training FLOPs."""
        return 0

    def finish(self) -> Delivery:
        return self.deliver(self.model)

    def predictor(self, names: list[str]) -> nn.Module:
        """What predicts with these saved weights, for the run's scores and again for its export.

        It returns (batch, classes) logits, or (members, batch, classes) ones whose probabilities are averaged.
        """
        networks = [self.bench.shelf.load(name, fold(self.model)) for name in names]
        return networks[0] if len(networks) == 1 else Members(networks)

    def deliver(self, model: nn.Module) -> Delivery:
        """The end of a method with one network, which is saved in its folded form."""
        self.bench.shelf.put("final", fold(model))
        return self.score(["final"])

    def score(self, names: list[str]) -> Delivery:
        """What is scored is what was saved."""
        predictor = self.predictor(names).to(self.bench.runtime.device)
        logits = self.bench.final_logits(predictor)
        members = {name.replace("logits", "members"): each for name, each in logits.items() if each.ndim == 3}
        pooled = {name: pool(each) for name, each in logits.items()}
        return Delivery(names, count_parameters(predictor), pooled | members)

    def why_not_capturable(self) -> str | None:
        """A subclass does not inherit the declaration, since it may add Python that a graph would leave out."""
        kind, built_in = type(self), type(self).__module__.startswith("ensemblab.")
        if not vars(kind).get("capturable", built_in):
            return f"{kind.__name__} does not declare `capturable = True`"
        # By name, or each method's revision would take in all of Method, even what it replaces.
        if not built_in and kind.between_steps.__qualname__ != "Method.between_steps":
            return "its `between_steps` could change what a graph would freeze. `end_step` is replayed with the step"
        return None

    @classmethod
    def surgery(cls, job: Job, classes: int) -> Callable[[nn.Module], nn.Module]:
        """`build`, without data or a device, for trying it on a network before anything trains."""
        sketch = cls.__new__(cls)
        sketch._read_job(job, classes)
        return sketch.build


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
