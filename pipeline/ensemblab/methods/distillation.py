"""Distillation (Hinton et al., 2015): a network learns its teacher's softened probabilities, beside the labels."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from ensemblab.config.settings import Positive
from ensemblab.training.method import Method


class Distillation(Method):
    """(1 - mix) · CE(z) + mix · T² · KL(σ(t/T) ‖ σ(z/T)), for its logits z and its teacher's t."""

    id = "distillation"
    label = "Distillation"
    starts_from = "plain"
    search = {"temperature": [1.0, 2.0, 4.0, 8.0], "mix": [0.5, 0.9, 1.0]}

    class Settings(Method.Settings):
        temperature: Positive = 2.0
        mix: Annotated[float, Field(ge=0, le=1)] = 0.9

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        temperature, mix = self.settings.temperature, self.settings.mix
        with torch.no_grad():
            targets = (self.teacher(images).float() / temperature).softmax(-1)
        logits = self.model(images).float()
        divergence = F.kl_div((logits / temperature).log_softmax(-1), targets, reduction="batchmean")
        return (1 - mix) * self.criterion(logits, labels) + mix * temperature**2 * divergence, logits
