"""A file for each method. Any class here with an `id` of its own can be named in params.yaml."""

import hashlib
import pkgutil
import sys
import traceback
from functools import cache
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType

from ensemblab.config.own_networks import python_files
from ensemblab.config.specs import OWN, Job
from ensemblab.errors import UserError
from ensemblab.training.method import Method


@cache
def built_in() -> dict[str, type[Method]]:
    modules = [import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {kind.id: kind for kind in classes if issubclass(kind, Method) and "id" in vars(kind)}


def method_class(job: Job, study: Path | None = None) -> type[Method]:
    """`study` is the folder that holds methods/, by default the working one."""
    return load(job.code, study or Path.cwd())


def load(code: str, study: Path) -> type[Method]:
    module, _, name = code.partition(":")
    home = _own(module.removeprefix(OWN), study) if module.startswith(OWN) else import_module(f"{__name__}.{module}")
    found = getattr(home, name, None)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise UserError(f"{module.replace('.', '/')}.py has no class {name} that derives from ensemblab.Method")
    return found


def _own(module: str, study: Path) -> ModuleType:
    """Under a package named after its content, so that it meets neither a network's module nor its own past."""
    folder = study / "methods"
    stem = folder.joinpath(*module.split("."))
    if not stem.with_suffix(".py").is_file() and not (stem / "__init__.py").is_file():
        raise UserError(f"there is no {module.replace('.', '/')}.py in the study's methods/ folder")
    content = b"".join(bytes(path) + path.read_bytes() for path in python_files(folder))
    package = f"study_methods_{hashlib.sha256(content).hexdigest()[:12]}"
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(folder)]
    sys.path += [path for path in map(str, (folder, study / "networks", study / "code")) if path not in sys.path]
    invalidate_caches()
    try:
        return import_module(f"{package}.{module}")
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(str(study))]
        where = "".join(f" in {Path(frame.filename).name}, line {frame.lineno}" for frame in frames[-1:])
        reason = str(error).partition("\n")[0]
        raise UserError(f"methods/{module}.py cannot be imported: {type(error).__name__}{where}: {reason}") from error
