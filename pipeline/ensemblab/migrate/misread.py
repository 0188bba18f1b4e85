"""Prepared data that a version before 0.3 read wrongly. An upgrade prepares it again, and keeps all other data."""

from contextlib import redirect_stderr, suppress
from io import StringIO

import numpy as np

from ensemblab.config.specs import DataSpec
from ensemblab.data.store import read_info
from ensemblab.errors import UserError
from ensemblab.sources.listing import some
from ensemblab.sources.own import list_own
from ensemblab.study import Study


def misreading(study: Study, spec: DataSpec) -> str | None:
    """What was wrong, if anything. Only the source tells, so data whose source is not at hand is kept."""
    with suppress(UserError, OSError), redirect_stderr(StringIO()):
        info, path = read_info(study.data(spec.name)), study.root / str(spec.path)
        listing = list_own(path, spec.size, spec.fit, spec.intensity, spec.evaluation_only)
        if gone := [repr(name) for name in info.classes if name not in listing.classes]:
            return f"its labels were misread: {some(gone, 3)} should not have been a class"
        if not info.intensity and listing.calibrate(np.flatnonzero(spec.evaluation_only | (listing.splits == "train"))):
            return "its images of over 8 bits were stored with nearly no contrast"
    return None
