"""Take a step and undo it, to see what it does."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ensemblab.training.randomness import reseed
from ensemblab.training.step import Step


class Snapshot:
    """The tensors and attributes of a method and its modules, the optimiser's state and Python's random generators.

    Leaving the block restores them in place, because a graph holds the tensors' addresses.
    """

    def __init__(self, step: Step) -> None:
        self.step, self.random = step, _random_states(step)
        own = [step.cursor, step.losses, step.correct, *step.optimizer.state_dict().values()]
        found = list(_reachable([vars(step.method), step.method.bench.network, *own], set()))
        self.containers = [(each, each.copy()) for each in found if not isinstance(each, Tensor)]
        self.tensors = {each: each.detach().clone() for each in found if isinstance(each, Tensor)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        random.setstate(self.random[0])
        np.random.set_state(self.random[1])  # noqa: NPY002
        for container, before in self.containers:
            if _changed_keys(container, before):
                container.clear()
                container.update(before) if isinstance(container, dict) else container.extend(before)
        for tensor, before in self.tensors.items():
            if not (tensor.is_cpu and tensor.equal(before)):  # it may be a read-only map of a file
                tensor.detach().copy_(before)
        for parameter in self.step.optimizer.parameters:
            parameter.grad = None

    def python_change(self) -> str | None:
        """The first thing outside the tensors that has changed."""
        if self.random != _random_states(self.step):
            return "a random generator on the host"
        keys = (key for container, before in self.containers for key in _changed_keys(container, before))
        return next((f"`{key}`" if isinstance(key, str) else "a list" for key in keys), None)

    def tensor_changes(self) -> dict[str, Tensor]:
        """As one vector for each kind, so that a small kind cannot hide in a large one."""
        optimizer = self.step.optimizer
        kinds = {
            "loss": [self.step.losses],
            "gradient": optimizer.velocities if optimizer.recipe.momentum else optimizer.parameters,
            "update": optimizer.parameters,
        }
        counted = {self.step.losses, *optimizer.state_dict().values(), *optimizer.parameters}
        kinds["other state"] = [each for each in self.tensors if each.is_floating_point() and each not in counted]

        def change(tensor: Tensor) -> Tensor:
            return (tensor.detach() - self.tensors[tensor]).flatten().to(self.step.losses).nan_to_num(0, 0, 0)

        return {kind: torch.cat([change(each) for each in tensors]) for kind, tensors in kinds.items() if tensors}


@dataclass(frozen=True)
class Effect:
    """What one step changes."""

    tensors: dict[str, Tensor]
    python: str | None

    def errors(self, expected: "Effect") -> dict[str, float]:
        """For each kind of tensor, the distance between the two changes as a share of the expected one."""
        return {
            kind: float((self.tensors[kind].to(exact) - exact).norm() / exact.norm().clamp(min=1e-30))
            for kind, exact in expected.tensors.items()
        }


def effect(step: Step, index: int, take: Callable[[int], None] | None = None) -> Effect:
    """Of the epoch's step `index`, taken eagerly or by `take`, and undone. Its noise is the same in every call."""
    reseed(0, "check")
    with Snapshot(step) as before:
        (take or step)(step.seek(index))
        return Effect(before.tensor_changes(), before.python_change())


def _random_states(step: Step) -> tuple[Any, ...]:
    """Of the generators that a graph would not advance."""
    name, keys, *rest = np.random.get_state()  # noqa: NPY002
    on_host = None if step.cursor.is_cpu else torch.get_rng_state().tolist()
    return random.getstate(), (name, list(keys), *rest), on_host


def _reachable(value: object, seen: set[int]) -> Iterator[Any]:
    """The tensors, dicts and lists within `value`. An expanded tensor cannot be written to, and is left out."""
    value = vars(value) if isinstance(value, nn.Module) else value
    if isinstance(value, (Tensor, dict, list, tuple)) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, (dict, list)) or (isinstance(value, Tensor) and 0 not in value.stride()):
            yield value
        for item in () if isinstance(value, Tensor) else value.values() if isinstance(value, dict) else value:
            yield from _reachable(item, seen)


def _changed_keys(*versions: Any) -> list[Any]:
    def identity(value: object) -> object:
        return repr(value) if isinstance(value, (int, float, str)) else id(value)

    now, before = (each if isinstance(each, dict) else dict(enumerate(each)) for each in versions)
    return [key for key in now | before if identity(now.get(key, ...)) != identity(before.get(key, ...))]
