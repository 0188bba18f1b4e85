"""The four arms of the STE paper (Labach et al., 2019): dense, dropout, and STE layers with Eq. 5 or Eq. 6."""

import copy
from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from ensemblab.config.catalog import ARCHITECTURES, Architecture
from ensemblab.config.search import Range
from ensemblab.config.settings import Rate, Weight
from ensemblab.config.specs import Job
from ensemblab.errors import UserError
from ensemblab.models.classifier import dense_layers
from ensemblab.models.ste import Noise, STELinear
from ensemblab.models.surgery import hidden_layers, replace_dropout, use_ste
from ensemblab.runs.record import Row
from ensemblab.training.context import JobContext
from ensemblab.training.method import Delivery, Fault, Method
from ensemblab.training.schedules import inverse_time


class Dense(Method):
    """The paper's protocol. A seed's arms start from the same weights, which are each STE layer's first member."""

    id = "dense"
    label = "No regularisation"
    auto_schedule = "constant"

    class Settings(Method.Settings):
        decay: Weight = 3e-4
        restore_best: bool = True

    @classmethod
    def check(cls, job: Job, settings: Settings, network: Architecture | None, validated: bool) -> Iterator[Fault]:
        if network and not network.hidden_dense:
            usable = ", ".join(name for name, other in ARCHITECTURES.items() if other.hidden_dense)
            yield (
                "",
                f"{job.model} ({job.network.arch}) has no hidden dense layer for STE to replace. These do: {usable}",
            )
        if settings.restore_best and not validated:
            yield "restore_best", f"needs validation images, and datasets.{job.dataset}.validation is 0"

    def __init__(self, bench: JobContext) -> None:
        super().__init__(bench)
        if self.settings.restore_best and bench.heldout != "val":
            raise UserError(f"restore_best needs validation images, and {bench.job.dataset} has none.")
        self.state["best"] = self.best = copy.deepcopy(self.model) if self.settings.restore_best else self.model
        self.best_nll_and_epoch = torch.tensor([torch.inf, 0], dtype=torch.float64)
        self.state.register_buffer("best_nll_and_epoch", self.best_nll_and_epoch)

    def build(self, network: nn.Module) -> nn.Module:
        hidden_layers(network)  # refuses the baselines too, where their STE arms could not run
        for layer in dense_layers(network).values():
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
        model = use_ste(super().build(network), self.settings.members, self.settings.p, self.noise)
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
