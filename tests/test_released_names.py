"""A program written for 0.1.0 keeps working. Never edit the list: add one for a new release.

Each of its lines is a module, then its public names and their classes' members. `=` marks an optional argument.
"""

import inspect
import json
import re
import zipfile
from collections import Counter
from importlib import import_module

import pytest

from ensemblab.config.specs import Job
from ensemblab.results.record import Record
from ensemblab.tracking.mirror import flatten, params_of
from studies import REPOSITORY

LINES = (REPOSITORY / "tests" / "fixtures" / "names-0.1.0.txt").read_text(encoding="utf-8").splitlines()
ON_INSTANCES = {"Job.swa", "Job.fge", "Job.ine", "Job.ste", "Job.l2sp", "Receipt.run", "Receipt.locked"}


def fault(module, entry):
    name, called, arguments = entry.removesuffix(")").partition("(")
    owner, _, member = name.partition(".")
    if not hasattr(module, owner):
        return "is gone"
    found = getattr(module, owner)
    if member:
        fields = [field for kind in found.__mro__ for field in inspect.get_annotations(kind)]
        if not hasattr(found, member):
            return None if member in fields or name in ON_INSTANCES else "is gone"
        method = inspect.isfunction(inspect.getattr_static(found, member))
        found = getattr(found, member).__get__(object()) if method else getattr(found, member)
    if not called:
        return None
    ordered, _, named = (list(filter(None, part.split(","))) for part in arguments.partition("*"))
    signature, given = inspect.signature(found), [each.rstrip("=") for each in ordered]
    try:
        signature.bind(*given, **{each.rstrip("="): None for each in named})
        signature.bind(**{each: None for each in ordered + named if not each.endswith("=")})
    except TypeError as error:
        return str(error)
    return None if list(signature.parameters)[: len(given)] == given else f"now takes {list(signature.parameters)}"


def test_every_released_name_is_there_and_takes_the_same_arguments():
    modules = {name: ["__name__", *entries] for name, *entries in map(str.split, LINES)}
    faults = {(name, entry): fault(import_module(name), entry) for name in modules for entry in modules[name]}
    assert {where: found for where, found in faults.items() if found} == {}


def test_no_two_classes_share_a_name():
    source = "\n".join(path.read_text(encoding="utf-8") for path in (REPOSITORY / "pipeline").rglob("*.py"))
    counts = Counter(re.findall(r"(?m)^class ([A-Z]\w*)", source))
    assert {name for name, count in counts.items() if count != 1} == set()


@pytest.fixture(scope="module")
def records():
    with zipfile.ZipFile(REPOSITORY / "tests" / "fixtures" / "format1.zip") as archive:
        found = [json.loads(archive.read(name)) for name in archive.namelist() if name.endswith("run.json")]
    return {record["job"]["method"]: record for record in found}


def test_a_jobs_settings_keep_their_names_in_python_and_in_mlflow(records):
    for stored in records.values():
        record = Record.model_validate_json(json.dumps(stored))
        expected = {key: str(value) for key, value in flatten(stored["job"], ".") if value is not None}
        assert (expected | {"code": record.job.code}).items() <= params_of(record).items()
        for name in ("swa", "fge", "ine", "ste", "l2sp"):
            assert dict(getattr(record.job, name) or {}) == (stored["job"][name] or {})


@pytest.mark.parametrize(("method", "key", "value"), [("ine", "heads", 4), ("swa", "lr", 0.3), ("fge", "lr_max", 0.3)])
def test_a_copy_of_a_job_with_another_section_trains_with_it(records, method, key, value):
    stored = records[method]["job"]
    job = Job.model_validate(stored)
    copy = job.model_copy(update={method: getattr(job, method).model_copy(update={key: value})})
    rate = {"recipe": stored["recipe"] | {"lr": value}} if key == "lr_max" else {}
    assert copy == Job.model_validate(stored | rate | {method: stored[method] | {key: value}}) != job
