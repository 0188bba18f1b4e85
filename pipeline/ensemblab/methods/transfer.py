"""Fine-tuning baselines of the INE paper's Table 5: L², L² with SWA, and L²-SP (Li, Grandvalet and Davoine, 2018)."""

import torch
from torch import Tensor, nn

from ensemblab.config.settings import Range, Recipe, Weight
from ensemblab.methods.swa import Swa
from ensemblab.models.surgery import classifier_names
from ensemblab.training.method import Method


class StartingPoint:
    """(a/2) ‖w - w⁰‖² + (b/2) ‖head‖², with w the body's convolution and linear weights, and w⁰ what they are now."""

    def __init__(self, model: nn.Module, head: nn.Module, penalty: "L2Sp.Settings") -> None:
        in_head = set(head.modules())
        layers = [m for m in model.modules() if isinstance(m, (nn.Conv2d, nn.Linear)) and m not in in_head]
        self.body = [(layer.weight, layer.weight.detach().clone()) for layer in layers]
        self.head, self.a, self.b = list(head.parameters()), penalty.sp_body, penalty.sp_head

    def __call__(self) -> Tensor:
        body = [self.a * nn.functional.mse_loss(weight, start, reduction="sum") for weight, start in self.body]
        return torch.stack(body + [self.b * parameter.square().sum() for parameter in self.head]).sum() / 2


class L2(Method):
    """Ordinary fine-tuning, with the optimiser's weight decay."""

    id = "l2"
    label = "L²"
    auto_schedule = "step"


class L2Swa(Swa):
    id = "l2_swa"
    label = "L² + SWA"
    baselines = ("l2",)
    auto_schedule = "constant"


class L2Sp(L2):
    id = "l2sp"
    label = "L²-SP"
    baselines = ("l2",)
    recipe_defaults = {"weight_decay": 0.0}
    search = {"sp_body": Range(1e-4, 0.3, log=True), "sp_head": Range(1e-4, 0.1, log=True)}

    class Settings(Method.Settings):
        sp_body: Weight = 0.01
        sp_head: Weight = 0.01

    @classmethod
    def inert(cls, settings: object, recipe: Recipe) -> set[str]:
        return set() if recipe.body_lr else {"sp_body"}

    def __post_init__(self) -> None:
        head = nn.ModuleList(map(self.model.get_submodule, classifier_names(self.model)))
        self.penalty = StartingPoint(self.model, head, self.settings)

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        loss, logits = super().loss(images, labels)
        return loss + self.penalty(), logits
