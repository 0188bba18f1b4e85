"""Fused SGD with momentum."""

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from ensemblab.config.settings import Recipe


class FusedSgd:
    """torch's own update, through its functional form: making a torch.optim.SGD imports the compiler,
    which takes longer than many of a small study's jobs train.
    """

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.recipe = recipe
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.velocities = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.steps = 0

    def step(self, lr: float) -> None:
        self.update(lr)
        self.steps += 1

    @torch.no_grad()
    def update(self, lr: Tensor | float) -> None:
        """Apply the gradients, and clear them. A graph can replay this, so whoever takes the step counts it."""
        used = [(p, p.grad, v) for p, v in zip(self.parameters, self.velocities, strict=True) if p.grad is not None]
        parameters, gradients, velocities = map(list, zip(*used, strict=True))
        sgd(
            parameters,
            gradients,
            velocities,
            fused=True,
            lr=lr,
            momentum=self.recipe.momentum,
            nesterov=self.recipe.nesterov and self.recipe.momentum > 0,
            weight_decay=self.recipe.weight_decay,
            dampening=0.0,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None

    def reset(self) -> None:
        """Forget every gradient so far, as a new optimiser would. `steps` goes on counting the job's."""
        for velocity in self.velocities:
            velocity.zero_()

    def state_dict(self) -> dict[str, Tensor]:
        return {"steps": torch.tensor(self.steps), **{str(i): velocity for i, velocity in enumerate(self.velocities)}}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.steps = int(state["steps"])
        for index, velocity in enumerate(self.velocities):
            velocity.copy_(state[str(index)])
