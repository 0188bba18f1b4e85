"""What an earlier release had and nothing here uses any more. Its modules still answer to these names."""

from typing import TypeVar

from ensemblab.errors import TRACEBACK
from ensemblab.study import Study

T = TypeVar("T")
INE_PLUS_PLUS, DEEP_ENSEMBLE = "ine_plus_plus", "deep_ensemble"
NOISE = {"ste_dropout": "dropout", "ste_dropconnect": "dropconnect"}
NEED_NO_STUDY = (None, "init", "predict")
FORWARDED = ("ENSEMBLAB_DEVICE", TRACEBACK)
READ_BY_DVC: list[str] = []  # the keys that params.yaml could not leave out


def required(settings: T | None) -> T:
    if settings is None:
        raise ValueError("the job's spec lacks its method's settings")
    return settings


def code_digest(study: Study, method: str) -> str:
    """What a run that trained now would record as `inputs.code`."""
    from ensemblab.training.provenance import source_digest

    return source_digest()
