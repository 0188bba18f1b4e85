"""SWA-Gaussian (Maddox et al., 2019, Algorithm 1): SWA's run, and networks drawn from a Gaussian around its mean."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ensemblab.config.settings import Range, Weight
from ensemblab.methods.swa import Swa
from ensemblab.training.method import Count, Delivery
from ensemblab.training.optimizer import Optimizer
from ensemblab.training.randomness import generator


class Swag(Swa):
    """`rank` is K and `scale` is s. The deviations are saved apart, so that no checkpoint has to carry them."""

    id = "swag"
    label = "SWAG"
    baselines = ("swa",)
    can_teach = False
    search = {**Swa.search, "scale": Range(0.05, 1.5, log=True)}

    class Settings(Swa.Settings):
        rank: Count = 20
        scale: Weight = 0.5
        samples: Count = 30

    def __post_init__(self) -> None:
        super().__post_init__()
        self.squares = torch.zeros_like(_flat(self.model))
        self.state.register_buffer("squares", self.squares)
        before, length = self.bench.job.epochs.start - 1, self.bench.steps_per_epoch
        last = sorted(self.collected)[-self.settings.rank :]
        self.deviations = {step: f"deviation{before + step / length:.12g}" for step in last}

    def between_steps(self, done: int, optimizer: Optimizer) -> None:
        super().between_steps(done, optimizer)
        if done in self.collected:
            self.squares.lerp_(_flat(self.model).square(), 1 / int(self.average.n_averaged))
        if done in self.deviations:
            self.bench.shelf.put(self.deviations[done], self._network(_flat(self.model) - _flat(self.average)))

    def draws(self) -> Iterator[Tensor]:
        """Eq. 1: w̄ + √s · (σ ⊙ z₁ + D z₂ / √(K − 1)), as flat vectors."""
        mean, random = _flat(self.average), generator(self.bench.job.random_seed, "swag")
        sigma = (self.squares - mean.square()).clamp(min=0).sqrt()
        d = torch.stack([_flat(self.predictor([name])) for name in self.deviations.values()])
        for _ in range(self.settings.samples):
            z1, z2 = (torch.randn(size, generator=random).to(mean.device) for size in (len(mean), len(d)))
            yield mean + math.sqrt(self.settings.scale) * (sigma * z1 + z2 @ d / math.sqrt(max(len(d) - 1, 1)))

    def batchnorm_passes(self) -> int:
        return int(self.settings.samples)

    def finish(self) -> Delivery:
        names = []
        for number, weights in enumerate(self.draws(), start=1):
            sample = self._network(weights)
            self.bench.refresh_batchnorm(sample, number)
            names.append(f"sample{number}")
            self.bench.shelf.put(names[-1], sample)
        for name in self.deviations.values():
            self.bench.shelf.forget(name)
        return self.score(names)

    def _network(self, weights: Tensor) -> nn.Module:
        network = copy.deepcopy(self.model)
        parameters = list(network.parameters())
        for parameter, values in zip(parameters, weights.split([p.numel() for p in parameters]), strict=True):
            parameter.detach().copy_(values.view_as(parameter))
        return network


def _flat(model: nn.Module) -> Tensor:
    """torch's `parameters_to_vector` cannot take channels-last weights."""
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
