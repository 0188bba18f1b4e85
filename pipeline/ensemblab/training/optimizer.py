"""The recipes' optimisers. Each is torch's own fused update, through its functional form: making a
torch.optim.Optimizer imports the compiler, which takes longer than many of a small study's jobs train.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from ensemblab.config.settings import Recipe


class Optimizer(ABC):
    """`body` are the parameters that learn at the recipe's `body_lr` times the rate. At 0 they are frozen."""

    def __init__(self, model: nn.Module, recipe: Recipe, body: Iterable[Tensor] = ()) -> None:
        self.recipe, self.steps, shares = recipe, 0, dict.fromkeys(body, recipe.body_lr)
        for parameter in shares if recipe.body_lr == 0 else ():
            parameter.requires_grad_(False)
        named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.parameters = list(named.values())
        self.velocities = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.buffers = list(self.velocities)  # all that it keeps between steps, and zero at the start
        self.groups: dict[tuple[float, float], list[int]] = defaultdict(list)  # by share of the rate, and decay
        for index, (name, parameter) in enumerate(named.items()):
            decays = recipe.decay_all or (parameter.ndim > 1 and not name.endswith("bias"))
            self.groups[shares.get(parameter, 1.0), recipe.weight_decay * decays].append(index)

    def step(self, lr: float) -> None:
        self.update(lr)
        self.steps += 1

    @torch.no_grad()
    def update(self, lr: Tensor | float) -> None:
        """Apply the gradients, and clear them. A graph can replay this, so whoever takes the step counts it."""
        if self.recipe.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_norm)
        for (share, decay), group in self.groups.items():
            if used := {i: gradient for i in group if (gradient := self.parameters[i].grad) is not None}:
                self._apply(list(used), list(used.values()), lr if share == 1 else lr * share, decay)
        for parameter in self.parameters:
            parameter.grad = None

    def reset(self) -> None:
        """Forget every gradient so far, as a new optimiser would. `steps` goes on counting the job's."""
        for buffer in self.buffers:
            buffer.zero_()

    @abstractmethod
    def _apply(self, used: list[int], gradients: list[Tensor], lr: Tensor | float, decay: float) -> None: ...

    def state_dict(self) -> dict[str, Tensor]:
        return {"steps": torch.tensor(self.steps), **{str(i): buffer for i, buffer in enumerate(self.buffers)}}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.steps = int(state["steps"])
        for index, buffer in enumerate(self.buffers):
            buffer.copy_(state[str(index)])


class FusedSgd(Optimizer):
    def _apply(self, used: list[int], gradients: list[Tensor], lr: Tensor | float, decay: float) -> None:
        sgd(
            [self.parameters[i] for i in used],
            gradients,
            [self.velocities[i] for i in used],
            fused=True,
            lr=lr,
            momentum=self.recipe.momentum,
            nesterov=self.recipe.nesterov and self.recipe.momentum > 0,
            weight_decay=decay,
            dampening=0.0,
            maximize=False,
        )


class FusedAdamW(Optimizer):
    """The recipe's `momentum` is β₁."""

    def __init__(self, model: nn.Module, recipe: Recipe, body: Iterable[Tensor] = ()) -> None:
        super().__init__(model, recipe, body)
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.counts = [parameter.new_zeros((), dtype=torch.float32) for parameter in self.parameters]
        self.buffers += self.squares + self.counts

    def _apply(self, used: list[int], gradients: list[Tensor], lr: Tensor | float, decay: float) -> None:
        adamw(
            [self.parameters[i] for i in used],
            gradients,
            [self.velocities[i] for i in used],
            [self.squares[i] for i in used],
            [],
            [self.counts[i] for i in used],
            fused=True,
            capturable=True,
            lr=lr,
            beta1=self.recipe.momentum,
            beta2=0.999,
            eps=1e-8,
            weight_decay=decay,
            amsgrad=False,
            maximize=False,
        )


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": FusedSgd, "adamw": FusedAdamW}
