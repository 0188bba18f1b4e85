"""In-Network Ensemble (Li et al., 2021): split a teacher's classifier into M heads, and fine-tune on Eq. 5-7."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from ensemblab.config.catalog import Architecture
from ensemblab.config.settings import Positive, Range, Recipe, Weight
from ensemblab.config.specs import Job
from ensemblab.methods.objectives import ine_loss
from ensemblab.models.members import Members
from ensemblab.models.surgery import split_classifier
from ensemblab.runs.folder import Row
from ensemblab.training.method import Delivery, Faults, Method
from ensemblab.training.metrics import accuracy, kl_between_students, kl_teacher_student, scores

OBJECTIVES = {"l2": {"noise", "strength", "reduction"}, "kl": {"noise", "temperature", "mix", "scale"}, "none": set()}
LOSS_SETTINGS: set[str] = OBJECTIVES["l2"] | OBJECTIVES["kl"]


class Ine(Method):
    id = "ine"
    label = "INE"
    starts_from = "plain"
    search = {"strength": Range(0.03, 3.0, log=True)}

    class Settings(Method.Settings):
        heads: Annotated[int, Field(ge=1, le=4096)] = 2
        split: bool = True
        head_init: Literal["random", "teacher"] = "random"
        objective: Literal["l2", "kl", "none"] = "l2"
        noise: Weight = 0.01
        strength: Weight = 1.0
        reduction: Literal["mean", "sum"] = "mean"
        temperature: Positive = 10.0
        mix: Annotated[float, Field(ge=0, le=1)] = 0.5
        scale: Positive = 1.0

    @classmethod
    def check(cls, job: Job, settings: Settings, network: Architecture | None, *_: object) -> Faults:
        if network and settings.split and settings.heads > (features := network.features_with(job.network.args)):
            yield "heads", f"{settings.heads} is more than the {features} features of {job.model} ({job.network.arch})"
        if network and settings.head_init == "teacher" and not network.linear_classifier:
            yield "head_init", f"`teacher` needs a classifier of one linear layer, and {job.network.arch}'s has three"

    @classmethod
    def inert(cls, settings: Settings, recipe: Recipe) -> set[str]:
        return LOSS_SETTINGS - OBJECTIVES[settings.objective]

    def __post_init__(self) -> None:
        self.loss_settings = self.settings.model_dump(include={"objective", *LOSS_SETTINGS})
        self.teacher_heldout: Tensor | None = None

    def build(self, network: nn.Module) -> nn.Module:
        settings = self.settings
        return split_classifier(network, settings.heads, settings.split, settings.head_init, keep_frozen=True)

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            teacher = None if self.settings.objective == "none" else self.teacher(images)
        heads = self.model(images).float()
        return ine_loss(heads, teacher, labels, criterion=self.criterion, **self.loss_settings), heads.mean(0)

    def evaluate(self, epoch: int) -> Row:
        if self.teacher_heldout is None:
            self.teacher_heldout = self.bench.heldout_logits(self.teacher)
        heads, labels = self.bench.heldout_logits(self.model), self.bench.heldout_labels
        row = scores("heldout", heads.mean(0), labels)
        row["kl_teacher_student"] = kl_teacher_student(self.teacher_heldout, heads)
        if len(heads) > 1:
            row["kl_between_students"] = kl_between_students(heads)
        return row | {f"head_{j}_accuracy": accuracy(head, labels) for j, head in enumerate(heads, start=1)}

    def finish(self) -> Delivery:
        delivery = super().finish()
        delivery.arrays |= self.bench.final_logits(self.model, "members")
        delivery.arrays |= self.bench.final_logits(self.teacher, "teacher")
        return delivery


class InePlus(Ine):
    id = "ine_plus"
    label = "INE+"
    starts_from = "swa"
    baselines = ("swa",)


class InePlusPlus(Ine):
    """The mean of the probabilities of INE+ and its teacher."""

    id = "ine_plus_plus"
    label = "INE++"
    starts_from = "swa"
    baselines = ("fge",)

    def finish(self) -> Delivery:
        self.deliver(self.model)
        self.bench.shelf.put("teacher", self.teacher)
        return self.score(["final", "teacher"])

    def predictor(self, names: list[str]) -> nn.Module:
        student = super().predictor(names[:1])
        return Members([student, self.bench.shelf.load("teacher", self.teacher)]) if names[1:] else student
