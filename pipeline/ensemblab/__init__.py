"""An ensemble's accuracy from one network? In-Network Ensemble and STE layers, put to the test."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from ensemblab.export.predictor import load_export as load_export
    from ensemblab.methods.objectives import ine_loss as ine_loss
    from ensemblab.models.build import build_model as build_model
    from ensemblab.models.heads import SplitHeads as SplitHeads
    from ensemblab.models.ste import STELinear as STELinear
    from ensemblab.models.surgery import fold as fold
    from ensemblab.models.surgery import split_classifier as split_classifier
    from ensemblab.models.surgery import use_ste as use_ste
    from ensemblab.report.frames import load_study as load_study
    from ensemblab.training.method import Method as Method

_HOMES = {
    "Method": "training.method",
    "STELinear": "models.ste",
    "SplitHeads": "models.heads",
    "build_model": "models.build",
    "fold": "models.surgery",
    "ine_loss": "methods.objectives",
    "load_export": "export.predictor",
    "load_study": "report.frames",
    "split_classifier": "models.surgery",
    "use_ste": "models.surgery",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    # Loaded on first use, so that planning and `--help` never wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
