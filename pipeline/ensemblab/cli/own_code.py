"""Hand a command over to the study's own copy of ensemblab, where that plans differently from the installed one.

The stages run that copy. A method or setting that a user has added to it is unknown to any other.
"""

import os
import sys
from pathlib import Path

from ensemblab.errors import UserError
from ensemblab.study import Study

PACKAGE = Path(__file__).resolve().parent.parent
NEED_NO_STUDY = (None, "init", "predict")
START = """
import sys
sys.path.insert(0, sys.argv.pop(1))
sys.argv[0] = "ensemblab"
from ensemblab.cli.app import main
main()
"""


def defer_to_study(arguments: list[str]) -> None:
    """Returns only if this copy is the one to go on."""
    if next((word for word in arguments if not word.startswith("-")), None) in NEED_NO_STUDY:
        return
    try:
        source = Study.here().root / "pipeline"
    except UserError:
        return
    theirs = _planning_code(source / "ensemblab")
    if theirs and theirs != _planning_code(PACKAGE):
        os.execv(sys.executable, [sys.executable, "-P", "-c", START, str(source), *arguments])


def _planning_code(package: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (package / "config").glob("[!.]*.py")}
