"""A job of format 1 had a field for each of the papers' methods, where it now has `settings`."""

import json
from pathlib import Path
from typing import Any

from ensemblab.config.catalog import METHODS

# The digests of the files that format 1 copied into a study, and of the source of each of its training stages.
FILES, CODE = map(json.loads(Path(__file__).with_suffix(".json").read_bytes()).get, ("files", "code"))
_INE = "heads split head_init objective noise strength reduction temperature mix scale"
SECTIONS = {  # each field's keys, and the setting that each has become
    "ine": {name: name for name in _INE.split()},
    "l2sp": {"sp_body": "sp_body", "sp_head": "sp_head"},
    "swa": {"start": "start", "lr": "swa_lr", "keep": "keep", "evaluate_every": "evaluate_every"},
    "fge": {"cycle": "cycle", "lr_min": "lr_min"},
    "ste": {name: name for name in ("decay", "restore_best", "dropout", "members", "p")},
}
_UNUSED = {"dense": ("dropout", "members", "p"), "dropout": ("members", "p")}


def migrated(job: dict[str, Any]) -> dict[str, Any]:
    if not SECTIONS.keys() & job.keys():
        return job
    method, settings = job.get("method", ""), dict[str, Any]()
    for field, names in SECTIONS.items():
        settings |= {names.get(key, key): value for key, value in dict(job.get(field) or {}).items()}
    for name in (*_UNUSED.get(method, ()), "lr_max"):  # that is the recipe's rate
        settings.pop(name, None)
    code = {"code": METHODS[method].code} if method in METHODS else {}
    return {key: value for key, value in job.items() if key not in SECTIONS} | code | {"settings": settings}
