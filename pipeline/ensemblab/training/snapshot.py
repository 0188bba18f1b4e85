"""Take a step and undo it, to see what it does."""

import copy
import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn, optim

from ensemblab.training.randomness import reseed
from ensemblab.training.step import Step

PLAIN = int | float | str | None
KINDS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, list, tuple)}
KINDS["defaultdict"] = lambda items: defaultdict(dict, items)  # an optimiser's `state`


class Snapshot:
    """The tensors and attributes of a method and its modules, the optimiser's state and Python's random generators.

    Leaving the block restores them in place, because a graph holds the tensors' addresses.
    """

    def __init__(self, step: Step) -> None:
        self.step, self.random = step, _random_states(step)
        own = [step.cursor, step.losses, step.correct, step.optimizer, step.optimizer.own]
        own += step.optimizer.state_dict().values()
        self.found = dict(_reachable([vars(step.method), step.method.bench.network, *own], "", set()))
        self.containers: Any = [(each, each.copy()) for each in self.found.values() if isinstance(each, (dict, list))]
        self.tensors = {each: each.detach().clone() for each in filter(_writable, self.found.values())}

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
            "gradient": optimizer.velocities
            if optimizer.recipe.momentum and not optimizer.own
            else optimizer.parameters,
            "update": optimizer.parameters,
        }
        counted = {self.step.losses, *optimizer.state_dict().values(), *optimizer.parameters}
        kinds["other state"] = [each for each in self.tensors if each.is_floating_point() and each not in counted]

        def change(tensor: Tensor) -> Tensor:
            return (tensor.detach() - self.tensors[tensor]).flatten().to(self.step.losses).nan_to_num(0, 0, 0)

        return {kind: torch.cat([change(each) for each in tensors]) for kind, tensors in kinds.items() if tensors}


class Start(Snapshot):
    """A job as it is built, which is the same in every process. So a checkpoint needs only what has changed since."""

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        for saved in (*step.method.state.state_dict(keep_vars=True).values(), *step.optimizer.state_dict().values()):
            self.tensors.pop(saved, None)

    def changes(self, tensors: dict[str, Tensor]) -> Any:
        """As JSON, whose tensors are added to `tensors`. What was there from the start is named by its path."""
        paths, known = {id(each): path for path, each in self.found.items()}, [*filter(_writable, self.found.values())]
        memory = {each.untyped_storage().data_ptr() for each in known}  # a copy would not stand in for a view of it

        def encode(value: Any) -> Any:
            kind = type(value).__name__
            if id(value) not in paths and kind in KINDS and getattr(value, "default_factory", dict) is dict:
                return [kind, *map(encode, value.items() if isinstance(value, dict) else value)]
            separate = _writable(value) and value.untyped_storage().data_ptr() not in memory
            if separate and not (value.is_leaf and value.requires_grad):
                tensors[name := f"changes/{id(value)}"] = value
                return ["tensor", name, value.is_cpu, torch.empty_like(value).stride()]
            return value if isinstance(value, PLAIN) else ["found", paths.get(id(value), f"a new {kind}")]

        changed = [each for each, before in self.containers if _changed_keys(each, before)]
        filled = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in changed]
        written = {each: each.detach().clone() for each, before in self.tensors.items() if not each.equal(before)}
        return encode([filled, written, [(each, each.grad) for each in known if each.is_leaf and each.requires_grad]])

    def apply(self, changes: Any, tensors: dict[str, Tensor]) -> None:
        """Raises KeyError, and changes nothing, if they hold an object that is new and no plain data."""

        def decode(code: Any) -> Any:
            match code:
                case ["tensor", name, on_cpu, stride]:
                    saved = tensors[name].to("cpu" if on_cpu else self.step.runtime.device)
                    return made.setdefault(name, saved.new_empty_strided(saved.shape, stride).copy_(saved))
                case [kind, *parts]:
                    return self.found[parts[0]] if kind == "found" else KINDS[kind](map(decode, parts))
            return code

        made: dict[str, Tensor] = {}
        later = copy.copy(self)
        later.containers, later.tensors, gradients = decode(changes)
        later.__exit__()
        for tensor, gradient in gradients:
            tensor.grad = gradient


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


def _reachable(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """`value` and the objects within it, each once, with the path to it."""
    if not isinstance(value, PLAIN) and id(value) not in seen:
        seen.add(id(value))
        yield path, value
        if isinstance(value, (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler)):
            yield from _reachable(vars(value), f"{path}/", seen)
        for index, key in enumerate(value if isinstance(value, (dict, list, tuple)) else ()):
            name = key if isinstance(key, str) else index
            yield from _reachable(value[key] if isinstance(value, dict) else key, f"{path}/{name}", seen)


def _writable(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and 0 not in value.stride()  # not expanded


def _changed_keys(*versions: Any) -> list[Any]:
    def identity(value: object) -> object:
        return repr(value) if isinstance(value, (int, float, str)) else id(value)

    now, before = (each if isinstance(each, dict) else dict(enumerate(each)) for each in versions)
    return [key for key in now | before if identity(now.get(key, ...)) != identity(before.get(key, ...))]
