"""SGD and AdamW, and the schedules that set their rate anew for every step.

The updates are torch's own fused ones, in their functional form. Making a torch.optim.Optimizer imports the compiler,
which takes longer than many of a small study's jobs train.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from ensemblab.config.settings import Recipe
from ensemblab.errors import UserError


class LossScale:
    """Dynamic loss scaling for fp16, by GradScaler's kernels. It is all tensors, so a graph can replay it."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), 2.0**14, device=device)
        self.finite_steps = torch.zeros((), dtype=torch.int32, device=device)

    def unscale(self, gradients: list[Tensor]) -> Tensor:
        """Returns 1 if the step must be skipped. That halves the scale, and 2,000 steps without a skip double it."""
        overflow = torch.zeros_like(self.scale)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, overflow, self.scale.reciprocal())
        overflow *= self.scale > 2**-8  # no scale helps such a run, so let it diverge rather than skip every step
        torch._amp_update_scale_(self.scale, self.finite_steps, overflow, 2.0, 0.5, 2000)
        return overflow


class Optimizer:
    """`body` are the parameters that learn at the recipe's `body_lr` times the rate. At 0 they are frozen."""

    own: torch.optim.Optimizer | None = None  # a method's, which takes the steps in place of `update`

    def __init__(
        self, model: nn.Module, recipe: Recipe, body: Iterable[Tensor] = (), scaling: LossScale | None = None
    ) -> None:
        self.scaling = scaling
        self.recipe, self.steps, shares = recipe, 0, dict.fromkeys(body, recipe.body_lr)
        for parameter in shares if recipe.body_lr == 0 else ():
            parameter.requires_grad_(False)
        named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.parameters: list[Tensor] = list(named.values())
        adaptive = self.parameters if recipe.optimizer == "adamw" else []
        self.velocities = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in adaptive]
        self.counts = [parameter.new_zeros((), dtype=torch.float32) for parameter in adaptive]
        self.buffers = self.velocities + self.squares + self.counts
        self.groups: dict[tuple[float, float], list[int]] = defaultdict(list)  # by share of the rate, and decay
        for index, (name, parameter) in enumerate(named.items()):
            decays = recipe.decay_all or (parameter.ndim > 1 and not name.endswith("bias"))
            self.groups[shares.get(parameter, 1.0), recipe.weight_decay * decays].append(index)

    def adopt(self, make: Callable[[list[dict[str, Any]]], torch.optim.Optimizer | None]) -> None:
        groups: list[dict[str, Any]] = [
            {"params": [self.parameters[i] for i in at], "lr": self.recipe.lr * x, "lr_share": x, "weight_decay": decay}
            for (x, decay), at in self.groups.items()
        ]
        self.remake: Callable[[], Any] = lambda: make([each | {"params": [*each["params"]]} for each in groups])
        if (own := self.remake()) is not None:
            if not isinstance(own, torch.optim.Optimizer) or any("lr_share" not in each for each in own.param_groups):
                raise UserError("`bring_optimizer` must return a torch optimiser whose groups all have an `lr_share`.")
            if self.scaling:  # an overflow must skip the step, which such an optimiser has already begun
                raise UserError("A method's own optimiser cannot train in fp16. Set `precision: float32` or `bf16`.")
            self.own, self.buffers, self.velocities, self.squares = own, [], [], []

    def step(self, take_pass: Callable[[], Tensor], lr: Tensor) -> None:
        if not (own := self.own):
            take_pass()
            return self.update(lr)

        def closure() -> Any:
            own.zero_grad()
            loss = take_pass()
            if self.recipe.clip_norm:
                nn.utils.clip_grad_norm_((p for g in own.param_groups for p in g["params"]), self.recipe.clip_norm)
            return loss

        for group in own.param_groups:
            group["lr"] = float(lr) * group["lr_share"]
        own.step(closure)
        return own.zero_grad()

    def backward(self, loss: Tensor) -> None:
        (loss * self.scaling.scale if self.scaling else loss).backward()

    @torch.no_grad()
    def update(self, lr: Tensor | float) -> None:
        """Apply the gradients, and clear them. A graph can replay this, so whoever takes the step counts it."""
        skipped = self.scaling and self.scaling.unscale([p.grad for p in self.parameters if p.grad is not None])
        if self.recipe.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_norm)
        for (share, decay), group in self.groups.items():
            if used := {i: gradient for i in group if (gradient := self.parameters[i].grad) is not None}:
                self._apply(used, lr=lr if share == 1 else lr * share, weight_decay=decay, found_inf=skipped)
        for parameter in self.parameters:
            parameter.grad = None

    def _apply(self, gradients: dict[int, Tensor], **options: Any) -> None:
        def used(tensors: list[Tensor]) -> list[Any]:
            return [tensors[index] for index in gradients]

        lists, momentum = (used(self.parameters), list(gradients.values()), used(self.velocities)), self.recipe.momentum
        options |= {"fused": True, "maximize": False}
        if self.recipe.optimizer == "sgd":
            sgd(*lists, momentum=momentum, nesterov=self.recipe.nesterov and momentum > 0, dampening=0.0, **options)
        else:
            options |= {"beta1": momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "capturable": True}
            adamw(*lists, used(self.squares), [], used(self.counts), **options)

    def reset(self) -> None:
        """Forget every gradient so far, as a new optimiser would. `steps` goes on counting the job's."""
        for buffer in self.buffers:
            buffer.zero_()
        if self.own:
            vars(self.own).clear()  # in place, since a checkpoint knows it by its identity
            vars(self.own).update(vars(self.remake()))

    def state_dict(self) -> dict[str, Tensor]:
        buffers = {str(index): buffer for index, buffer in enumerate(self.buffers)}
        return {"steps": torch.tensor(self.steps), **buffers, **(vars(self.scaling) if self.scaling else {})}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
        self.steps = int(state["steps"])


def scheduled(shape: str, step: int, steps: int, lr: float, warmup: float = 0.0, final: float | None = None) -> float:
    """A linear rise to `lr` over the share `warmup` of the steps, and then `shape` down to `final`, or its own end."""
    warm = int(warmup * steps)
    if step < warm:
        return lr * (step + 1) / (warm + 1)
    done = (step - warm) / (steps - warm)
    if shape == "plateau":
        return plateau_decay(done, lr, final or lr / 100)
    if shape == "cosine":
        return lr + ((final or 0.0) - lr) * (1 - math.cos(math.pi * done)) / 2
    return step_decay(step, steps, lr, final) if shape == "step" else lr


def plateau_decay(done: float, lr: float, final: float) -> float:
    """`lr` for the first half of the schedule, falling linearly to `final` at nine tenths, then flat."""
    return lr + (final - lr) * min(max((done - 0.5) / 0.4, 0.0), 1.0)


def triangle(cycles: float, high: float, low: float) -> float:
    """`high` at each whole number of cycles, `low` halfway between."""
    return low + (high - low) * abs(2 * (cycles % 1) - 1)


def inverse_time(step: int, lr: float, decay: float) -> float:
    return lr / (1 + decay * step)


def step_decay(step: int, steps: int, lr: float, final: float | None = None) -> float:
    """`lr`, and from two thirds on `final`, by default a tenth of it."""
    return lr if 3 * step < 2 * steps else final or lr / 10
