"""Hand a command over to the copy of ensemblab that a study's stages run, if it has one.

Studies of format 1 have one until they are upgraded, and so has every checkout of this repository.
"""

import os
import re
import sys
from pathlib import Path

from ensemblab import __version__
from ensemblab.errors import UserError
from ensemblab.study import Study

PACKAGE = Path(__file__).resolve().parent.parent
ALWAYS_INSTALLED = (None, "doctor", "init", "predict", "upgrade")
START = """
import sys
sys.path.insert(0, sys.argv.pop(1))
sys.argv[0] = "ensemblab"
from ensemblab.cli.app import main
main()
"""


def _study() -> Study | None:
    try:
        return Study.here()
    except UserError:
        return None


def _other_copy(study: Study | None) -> Path | None:
    copy = study and study.root / "pipeline" / "ensemblab"
    return copy if copy and (copy / "cli" / "app.py").is_file() and copy.resolve() != PACKAGE else None


def defer_to_study(arguments: list[str]) -> None:
    """Returns only if this copy is the one to go on."""
    if next((word for word in arguments if not word.startswith("-")), None) in ALWAYS_INSTALLED:
        return
    if (study := _study()) and (copy := _other_copy(study)) and not study.upgrade_journal.exists():
        os.execv(sys.executable, [sys.executable, "-P", "-c", START, str(copy.parent), *arguments])


def version() -> str:
    """The installed version, and which code runs here if that is another."""
    study, installed = _study(), f"ensemblab {__version__}"
    if copy := _other_copy(study):
        theirs = "".join(re.findall(r'__version__ = "(.*)"', (copy / "__init__.py").read_text(encoding="utf-8")))
        return f"{installed} is installed. This study runs its own copy, {theirs}, in {copy}. See `ensemblab upgrade`."
    if study and study.pin.exists():
        from ensemblab.config.numerics import read_pin

        if (pin := read_pin(study)) and pin.version != __version__:
            return f"{installed} runs here. This study is pinned to {pin.version}. See `ensemblab upgrade`."
    return installed
