"""One script for each kind of DVC stage, run as `python -m stages.NAME` from the study's folder."""

import sys
from importlib.util import find_spec
from pathlib import Path

# Run the code that DVC hashed. In a queued experiment an installed ensemblab would be another copy.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "pipeline"))

if not (find_spec("torch") and find_spec("pydantic")):
    sys.exit(f"error: {sys.executable} lacks ensemblab's libraries. Activate the environment that has them.")
