"""Bring MLflow up to date from the run folders, the report and the sweeps."""

import os
from dataclasses import replace

from ensemblab.study import Study
from ensemblab.tracking.folders import mirror_folders
from ensemblab.tracking.mirror import mirror_live
from ensemblab.tracking.places import arrange
from ensemblab.tracking.reports import IDENTITY as IDENTITY
from ensemblab.tracking.reports import TEXT as TEXT
from ensemblab.tracking.reports import metric_name as metric_name
from ensemblab.tracking.reports import renew_reports
from ensemblab.tracking.store import Store, forgiving, open_store, with_remedies
from ensemblab.tracking.sweeps import mirror_sweeps

BUDGET = 120.0  # seconds that a slow server may add to the report stage


def sync(study: Study, store: Store, sweeps: bool = True) -> int:
    """Returns how many times a run had to be added to or created."""
    with with_remedies(study):
        changed = mirror_live(study, store, {}) + mirror_folders(study, store, os.environ.get("DVC_EXP_NAME"))
        changed += renew_reports(store)
        if sweeps:
            changed += mirror_sweeps(replace(study, root=study.home), store)
        return changed + arrange(study, store)


def sync_quietly(study: Study) -> None:
    """For the report stage. It leaves the sweeps, whose runs may have to be fetched, to `sync` and `ui`."""
    with forgiving():
        sync(study, open_store(study, total=BUDGET), sweeps=False)
