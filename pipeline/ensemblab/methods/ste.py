"""The four arms of the STE paper (Labach et al., 2019): dense, dropout, and STE layers with Eq. 5 or Eq. 6."""

import copy
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from ensemblab.config.catalog import ARCHITECTURES, Architecture
from ensemblab.config.settings import Range, Rate, Recipe, Weight
from ensemblab.config.specs import Job
from ensemblab.errors import UserError
from ensemblab.models.ste import Noise, STELinear
from ensemblab.models.surgery import Body, dense_layers, hidden_layers, replace_dropout, use_ste
from ensemblab.runs.folder import Row
from ensemblab.training.method import Delivery, Faults, Method
from ensemblab.training.optimizer import inverse_time


class Dense(Method):
    """The paper's protocol. A seed's arms start from the same weights, which are each STE layer's first member.

    Dense layers start Glorot-uniform, unless the network has trained or frozen weights.
    """

    id = "dense"
    label = "No regularisation"
    auto_schedule = "constant"

    class Settings(Method.Settings):
        decay: Weight = 3e-4
        restore_best: bool = True

    @classmethod
    def check(cls, job: Job, settings: Settings, network: Architecture | None, validated: bool) -> Faults:
        if network and not network.hidden_dense:
            usable = ", ".join(name for name, other in ARCHITECTURES.items() if other.hidden_dense)
            yield "", f"{job.model} ({job.network.arch}) has no hidden dense layer for STE. These have: {usable}"
        if network and network.linear_classifier and not job.recipe.body_lr and issubclass(cls, Ste):
            yield "", f"`body_lr: 0` freezes every hidden dense layer of {job.model}, which leaves none for STE"
        if settings.restore_best and not validated:
            yield "restore_best", f"needs validation images, and datasets.{job.dataset}.validation is 0"

    @classmethod
    def inert(cls, settings: Settings, recipe: Recipe) -> set[str]:
        return set() if recipe.schedule == "auto" else {"decay"}

    def __post_init__(self) -> None:
        if self.settings.restore_best and self.bench.heldout != "val":
            raise UserError(f"restore_best needs validation images, and {self.bench.job.dataset} has none.")
        self.state["best"] = self.best = copy.deepcopy(self.model) if self.settings.restore_best else self.model
        self.best_nll_and_epoch = torch.tensor([torch.inf, 0], dtype=torch.float64)
        self.state.register_buffer("best_nll_and_epoch", self.best_nll_and_epoch)

    def build(self, network: nn.Module) -> nn.Module:
        hidden_layers(network)  # refuses the baselines too, where their STE arms could not run
        for parameter in () if self.recipe.body_lr else Body(network).within(network):
            parameter.requires_grad_(False)
        for layer in () if self.pretrained or self._keeps else dense_layers(network).values():
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        replace_dropout(network, 0.0)
        return network

    def rate(self, step: int) -> float:
        return inverse_time(step, super().rate(step), self.settings.decay if self.recipe.schedule == "auto" else 0.0)

    def evaluate(self, epoch: int) -> Row:
        row = super().evaluate(epoch)
        if self.settings.restore_best and row["heldout_nll"] < self.best_nll_and_epoch[0]:
            self.best.load_state_dict(self.model.state_dict())
            self.best_nll_and_epoch.copy_(torch.tensor([row["heldout_nll"], epoch], dtype=torch.float64))
        return row

    def finish(self) -> Delivery:
        delivery = self.deliver(self.best)
        delivery.selected_epoch = int(self.best_nll_and_epoch[1]) or None
        return delivery


class Dropout(Dense):
    id = "dropout"
    label = "Dropout"
    search = {"dropout": Range(0.05, 0.7)}

    class Settings(Dense.Settings):
        dropout: Rate = 0.5

    def build(self, network: nn.Module) -> nn.Module:
        replace_dropout(super().build(network), self.settings.dropout)
        return network


class Ste(Dense):
    id = "ste_dropout"
    label = "STE (dropout)"
    baselines = ("dropout",)
    search = {**Dropout.search, "p": Range(0.05, 0.7)}
    noise: Noise = "dropout"

    class Settings(Dropout.Settings):
        members: Annotated[int, Field(ge=1, le=256)] = 8
        p: Rate = 0.5

    def build(self, network: nn.Module) -> nn.Module:
        model = use_ste(
            super().build(network),
            self.settings.members,
            self.settings.p,
            self.noise,
            member_init="copy" if self.pretrained else "random",
            keep_frozen="frozen" in self._keeps,
        )
        replace_dropout(model, self.settings.dropout)
        return model

    def finish(self) -> Delivery:
        delivery = super().finish()
        delivery.arrays["activations"] = self._member_activations()
        return delivery

    @torch.no_grad()
    def _member_activations(self, images: int = 16, units: int = 128) -> Tensor:
        """For the paper's Fig. 2: (members, images, units) of the first STE layer, before they are averaged."""
        layer = next(module for module in self.best.modules() if isinstance(module, STELinear))
        seen: list[Tensor] = []
        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.best.eval()(next(self.bench.feeds[self.bench.heldout].in_order())[:images])
        return layer.member_outputs(seen[0].flatten(0, -2)[:images]).transpose(0, 1)[..., :units]


class SteDropconnect(Ste):
    id = "ste_dropconnect"
    label = "STE (dropconnect)"
    noise = "dropconnect"
