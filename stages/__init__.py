"""One script for each kind of DVC stage, run as `python -m stages.NAME` from the study's folder."""

import sys
from importlib.util import find_spec
from pathlib import Path

# ensemblab's own repository runs the code that DVC hashed: in a queued experiment, the installed one is another copy.
SOURCE = Path(__file__).resolve().parent.parent / "pipeline"
if (SOURCE / "ensemblab" / "stages").is_dir():
    sys.path.insert(0, str(SOURCE))

if not all(map(find_spec, ("ensemblab", "torch", "pydantic"))):
    sys.exit(f"error: {sys.executable} lacks ensemblab or its libraries. Activate the environment that has them.")
