"""What Python holds that a step could read: attributes, containers, closures, globals and random generators.

A CUDA graph replays the kernels that it recorded, and runs no Python. This finds out whether that makes a difference.
"""

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
# These change as they are read, in ways that cannot be seen from outside.
OPAQUE = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_GONE = object()


class PythonState:
    """All that can be reached from `roots`, as it is now. `tensors` are the ones met on the way."""

    def __init__(self, roots: Mapping[str, object], without: Iterable[object] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.opaque: list[str] = []
        self._holders: list[tuple[str, Any, dict[Any, Any]]] = []
        self._seen = {id(value): value for value in without}
        self._random = random.getstate(), np.random.get_state()  # noqa: NPY002
        waiting = deque(roots.items())
        while waiting:
            path, value = waiting.popleft()
            if id(value) not in self._seen and not isinstance(value, (int, float, str, bytes, type(None))):
                self._seen[id(value)] = value
                waiting += self._visit(path, value)

    def change(self) -> str | None:
        """The name of the first thing that is no longer as it was."""
        if self._random[0] != random.getstate():
            return "the state of `random`"
        if not all(map(np.array_equal, self._random[1], np.random.get_state())):  # noqa: NPY002
            return "the state of `numpy.random`"
        for path, holder, before in self._holders:
            if keys := _differing(before, _contents(holder)):
                return f"`{path}.{keys[0]}`".replace("`.", "`")
        return None

    def restore(self) -> None:
        """Everything but the values in `tensors`."""
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])  # noqa: NPY002
        for _, holder, before in self._holders:
            if keys := _differing(before, _contents(holder)):
                _put_back(holder, before, keys)

    def _hold(self, path: str, holder: object) -> list[tuple[str, object]]:
        contents = _contents(holder)
        self._holders.append((path, holder, contents))
        return [(f"{path}.{key}".replace("._modules", ""), value) for key, value in contents.items()]

    def _visit(self, path: str, value: Any) -> Iterable[tuple[str, object]]:
        """Note `value`, and return what it leads to."""
        if isinstance(value, (Tensor, np.ndarray)):
            self.tensors += [value] if isinstance(value, Tensor) else []
            self._hold(path, value)
        elif isinstance(value, (dict, list, deque, set, CellType)):
            return self._hold(path, value)
        elif isinstance(value, (tuple, frozenset)):
            return [(f"{path}.{index}", item) for index, item in enumerate(value)]
        elif isinstance(value, OPAQUE):
            self.opaque.append(path)
        elif isinstance(value, (MethodType, staticmethod, classmethod, property, partial)):
            names = ("__self__", "__func__", "fget", "func", "args", "keywords")
            return [(path, getattr(value, name, None)) for name in names]
        elif isinstance(value, FunctionType):
            return self._function(value)
        elif isinstance(value, type):
            own = [kind for kind in value.__mro__ if _is_users(kind.__module__)]
            parts = [part for kind in own for part in self._hold(kind.__name__, kind)]
            return [(name, part) for name, part in parts if not name.rpartition(".")[2].startswith("__pydantic")]
        elif isinstance(value, ModuleType):
            parts = self._hold(value.__name__, vars(value)) if _is_users(value.__name__) else []
            return [(name, part) for name, part in parts if not name.endswith("__")]
        elif isinstance(value, (torch.nn.Module, SimpleNamespace)) or _is_plain(type(value).__module__):
            return [(path, getattr(value, "__dict__", None)), (path, type(value))]
        return ()

    def _function(self, function: FunctionType) -> Iterable[tuple[str, object]]:
        name, spaces = function.__name__, function.__globals__
        parts: list[tuple[str, object]] = [(name, cell) for cell in function.__closure__ or ()]
        if _is_users(function.__module__ or ""):
            if id(spaces) not in self._seen:
                self._seen[id(spaces)] = spaces
                self._hold("", spaces)
            parts += [(used, spaces.get(used)) for used in _names(function.__code__)]
            parts += [(name, function.__defaults__), (name, vars(function))]
        return parts


def _is_users(module: str) -> bool:
    """A library's own caches and counters are no part of a step's meaning, and there is no end to them."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and not file.startswith(LIBRARIES) and module.partition(".")[0] != "ensemblab"


def _is_plain(module: str) -> bool:
    return _is_users(module) or module.startswith("ensemblab.")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, Tensor):
        return {"data": holder.data_ptr(), "requires_grad": holder.requires_grad}
    if isinstance(holder, np.ndarray):
        return {"data": holder.tobytes() if holder.flags.writeable else b""}
    if isinstance(holder, CellType):
        with suppress(ValueError):  # an empty cell
            return {"closure": holder.cell_contents}
        return {}
    if isinstance(holder, (dict, type)):
        found = holder if isinstance(holder, dict) else vars(holder)
        return {key: value for key, value in found.items() if key not in ("__warningregistry__", "__slotnames__")}
    return dict(enumerate(holder))


def _differing(before: dict[Any, Any], now: dict[Any, Any]) -> list[Any]:
    def same(one: object, other: object) -> bool:
        return one is other or (isinstance(one, (int, float, str, bytes)) and type(one) is type(other) and one == other)

    return [key for key in before | now if not same(before.get(key, _GONE), now.get(key, _GONE))]


def _put_back(holder: Any, before: dict[Any, Any], keys: list[Any]) -> None:
    if isinstance(holder, Tensor):
        holder.requires_grad = before["requires_grad"]
    elif isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(before["data"], holder.dtype).reshape(holder.shape)
    elif isinstance(holder, CellType):
        holder.cell_contents = before.get("closure")
    elif isinstance(holder, dict):
        for key in keys:
            holder.update({key: before[key]}) if key in before else holder.pop(key)
    elif isinstance(holder, type):
        for key in keys:
            setattr(holder, key, before[key]) if key in before else delattr(holder, key)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(before.values())
