"""The names that modules and classes had in earlier releases, which programs may still import them by."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

_NOW = {
    **{f"config.{name}": f"plan.{name}" for name in ("cell", "checks", "load", "params")},
    "execution.pipeline": "runner.dvc_internals",
    "execution.repository": "runner.dvc_internals",
    "execution.sweep_report": "sweeps.report",
    **{f"deploy.{name}": f"inference.{name}" for name in ("export", "predict", "predictor", "served")},
    **{f"execution.{name}": f"sweeps.{name}" for name in ("experiments", "grid", "ranking", "sweep")},
    **{f"execution.{name}": f"studies.{name}" for name in ("estimate", "recipe", "scaffold")},
    **{f"execution.{name}": f"runner.{name}" for name in ("cluster", "display", "driver", "git", "run")},
    **{f"execution.{name}": f"runner.{name}" for name in ("placement", "staleness", "warm", "worker")},
}
MOVED = {f"ensemblab.{old}": f"ensemblab.{new}" for old, new in _NOW.items()}
DISSOLVED = ("ensemblab.deploy", "ensemblab.execution")


class _Finder:
    """Answers an old name with the very module that has the new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        known = name in MOVED or name in DISSOLVED
        return ModuleSpec(name, self, is_package=name in DISSOLVED) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def names(**homes: str) -> Callable[[str], object]:
    """A module's `__getattr__`, for the names that have left it. Each home is a dotted name within ensemblab."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(name)
        return resolve_name(f"ensemblab.{homes[name]}")

    return find


def keep_importable() -> None:
    sys.meta_path.insert(0, _Finder())
