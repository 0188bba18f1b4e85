"""In-Network Ensemble (Li et al., 2021): split a teacher's classifier into M heads, and fine-tune on Eq. 5-7.

From the SGD teacher this is INE, and from the SWA average INE+.
"""

from functools import cached_property

import torch
from torch import Tensor

from ensemblab.methods.objectives import ine_loss
from ensemblab.models.surgery import split_classifier
from ensemblab.results.record import Row
from ensemblab.training.method import Method, Result, required
from ensemblab.training.metrics import accuracy, kl_between_students, kl_teacher_student, scores
from ensemblab.training.schedules import plateau_decay
from ensemblab.training.workbench import Workbench


class Ine(Method):
    def __init__(self, bench: Workbench) -> None:
        self.ine = ine = required(bench.job.ine)
        super().__init__(bench, split_classifier(bench.network, ine.heads, ine.split, ine.head_init))
        self.teacher = bench.network.eval().requires_grad_(False)
        self.loss_settings = ine.model_dump(exclude={"heads", "split", "head_init"})

    def rate(self, step: int) -> float:
        return plateau_decay(step / self.steps, self.recipe.lr, self.recipe.lr / 100)

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            teacher = None if self.ine.objective == "none" else self.teacher(images)
        heads = self.model(images).float()
        return ine_loss(heads, teacher, labels, **self.loss_settings), heads.mean(0)

    def evaluate(self, epoch: int) -> Row:
        heads, labels = self.bench.heldout_logits(self.model), self.bench.heldout_labels
        row = scores("heldout", heads.mean(0), labels)
        row["kl_teacher_student"] = kl_teacher_student(self._teacher_heldout, heads)
        if len(heads) > 1:
            row["kl_between_students"] = kl_between_students(heads)
        return row | {f"head_{j}_accuracy": accuracy(head, labels) for j, head in enumerate(heads, start=1)}

    def finish(self) -> Result:
        result = super().finish()
        result.arrays |= self.bench.final_logits(self.model, "members")
        result.arrays |= self.bench.final_logits(self.teacher, "teacher")
        return result

    @cached_property
    def _teacher_heldout(self) -> Tensor:
        return self.bench.heldout_logits(self.teacher)
