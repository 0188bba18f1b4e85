"""Monte Carlo dropout (Gal and Ghahramani, 2016, Eq. 6): the mean probabilities of T passes with dropout left on.

A pass has one seeded mask for all images, so an image's prediction does not depend on the others in its batch.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ensemblab.config.settings import Range, Share
from ensemblab.config.specs import Job
from ensemblab.models.members import pool
from ensemblab.models.surgery import classifier_names, output_layers
from ensemblab.runs.folder import Row
from ensemblab.training.method import Count, Method
from ensemblab.training.metrics import accuracy
from ensemblab.training.randomness import generator

ADDED_RATE = 0.2
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)


class DroppedHead(nn.Sequential):
    """An output layer, after the dropout that it was given."""


class Mask(nn.Module):
    """One draw of `dropout`, made when it first sees features of a shape."""

    def __init__(self, dropout: nn.Module, seed: int) -> None:
        super().__init__()
        self.draw: Callable[[Tensor], Tensor] = copy.deepcopy(dropout).train().forward
        self.seed = seed

    def forward(self, x: Tensor) -> Tensor:
        name = "_".join(["mask", *map(str, x.shape[1:])])
        if not hasattr(self, name):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(self.seed)
                self.register_buffer(name, self.draw(torch.ones(1, *x.shape[1:])).to(x.device))
        return x * self.get_buffer(name)


class Passes(nn.ModuleList):
    """Masked copies of `part` that share its weights. Their outputs follow one another along the batch."""

    def __init__(self, part: nn.Module, count: int, random: torch.Generator) -> None:
        shared: dict[int, Any] = {id(parameter): parameter for parameter in part.parameters()}
        super().__init__(copy.deepcopy(part, dict(shared)) for _ in range(count))
        for each in self:
            for name, dropout in _dropouts(each).items():
                each.set_submodule(name, Mask(dropout, int(torch.randint(2**62, (), generator=random))))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([each(x) for each in self])


class Thinned(nn.Module):
    """Images to (passes, batch, classes) logits."""

    def __init__(self, network: nn.Module, passes: int, seed: int) -> None:
        super().__init__()
        self.network, self.passes, random = copy.deepcopy(network), passes, generator(seed, "masks")
        for name in [f"network.{head}" for head in _heads(network)] or ["network"]:
            self.set_submodule(name, Passes(self.get_submodule(name), passes, random))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(images)
        return logits.reshape(self.passes, images.shape[0], logits.shape[-1])


class McDropout(Method):
    """`dropout` replaces the network's own rates. A network with none gets dropout before its classifier."""

    id = "mc_dropout"
    label = "MC dropout"
    can_teach = False
    search = {"dropout": Range(0.05, 0.6)}

    class Settings(Method.Settings):
        dropout: Share | None = None
        passes: Count = 30

    def build(self, network: nn.Module) -> nn.Module:
        if own := _dropouts(network):
            for dropout in own.values():
                dropout.p = self.settings.dropout or dropout.p
        else:
            for name in output_layers(network):
                dropout = nn.Dropout(self.settings.dropout or ADDED_RATE)
                network.set_submodule(name, DroppedHead(dropout, network.get_submodule(name)))
        return network

    def evaluate(self, epoch: int) -> Row:
        """The held-out curves are without dropout. Passes of the whole network are too dear for every epoch."""
        row = super().evaluate(epoch)
        if _heads(self.model) or epoch == self.bench.job.epochs[-1]:
            logits = self.bench.heldout_logits(self._thinned(self.model))
            row["ensemble_accuracy"] = accuracy(pool(logits), self.bench.heldout_labels)
        return row

    def predictor(self, names: list[str]) -> nn.Module:
        return self._thinned(super().predictor(names))

    @torch.no_grad()
    def _thinned(self, network: nn.Module) -> nn.Module:
        thinned = Thinned(network, self.settings.passes, self.bench.job.random_seed).eval()
        thinned(next(self.bench.feeds["train"].in_order(2)))  # draws the masks
        return thinned

    @classmethod
    def surgery(cls, job: Job, classes: int) -> Callable[[nn.Module], nn.Module]:
        build = super().surgery(job, classes)
        return lambda network: Thinned(build(network), 2, job.random_seed)


def _dropouts(model: nn.Module) -> dict[str, nn.Dropout | nn.Dropout1d | nn.Dropout2d]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, DROPOUTS) and module.p}


def _heads(model: nn.Module) -> list[str]:
    """The classifiers, if all the dropout is in them. The body then runs once."""
    heads = [name for name, module in model.named_modules() if isinstance(module, DroppedHead)]
    heads, inside = heads or classifier_names(model), _dropouts(model)
    return heads if all(name.startswith(tuple(f"{head}." for head in heads)) for name in inside) else []
