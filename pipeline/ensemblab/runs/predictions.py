"""evaluation/: the test sets that each result is evaluated on, and its predictions for them."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ensemblab.config.specs import Plan
from ensemblab.data.store import read_info
from ensemblab.errors import UserError
from ensemblab.files import atomic
from ensemblab.runs.planned import Member
from ensemblab.study import Study

FORMAT = 1


@dataclass(frozen=True)
class TestSet:
    """The test images of `dataset`: as they are, with `copies` corruptions a severity, or for another set's models.

    A data set's own `ood` images are those of its held-out classes.
    """

    kind: Literal["clean", "shift", "shifted", "ood"]
    dataset: str
    fingerprint: str
    copies: int = 0

    def file(self, study: Study, result: str) -> Path:
        name = f"{self.kind}.{self.dataset}" if self.kind in ("shifted", "ood") else self.kind
        return study.evaluation / result / f"{name}.safetensors"

    def key(self, uid: str) -> str:
        """All that a result's predictions depend on, but for the code."""
        return hashlib.sha256(f"{FORMAT} {uid} {self.kind} {self.fingerprint} {self.copies}".encode()).hexdigest()


@dataclass(frozen=True)
class StoredPredictions:
    """`arrays` have an entry for each image shown. docs/formats.md lists them."""

    arrays: Mapping[str, NDArray[Any]]
    notes: Mapping[str, Any]


@dataclass(frozen=True)
class Evaluation:
    """The test sets that a result lacks predictions for. `code` is the digest of what makes them."""

    run: str
    uid: str
    members: list[Member]
    test_sets: list[TestSet]
    code: str


def planned_test_sets(study: Study, plan: Plan) -> dict[str, list[TestSet]]:
    """For each data set that is trained on. Empty where the plan evaluates nothing."""
    if not plan.evaluates:
        return {}
    asked, trained = plan.evaluate, list(dict.fromkeys(job.dataset for job in plan.jobs))
    infos = {name: read_info(study.data(name)) for name in {*trained, *asked.shifted, *asked.ood}}
    held_out = {spec.name: spec.unfamiliar for spec in plan.datasets}
    test_sets = {}
    for name in trained:
        info, others = infos[name], [other for other in infos if other != name]
        known = {*info.classes, *held_out[name]}
        shifted = [other for other in asked.shifted if other in others and known.issuperset(infos[other].classes)]
        unfamiliar = [name] * bool(held_out[name]) + [other for other in asked.ood if other in others]
        test_sets[name] = [
            TestSet("clean", name, info.fingerprint),
            *[TestSet("shift", name, info.fingerprint, asked.copies(info.counts["test"]))] * asked.shift,
            *(TestSet("shifted", other, infos[other].fingerprint) for other in shifted),
            *(TestSet("ood", other, infos[other].fingerprint) for other in unfamiliar),
        ]
    used = {test_set.dataset for found in test_sets.values() for test_set in found if test_set.kind == "shifted"}
    for name in (name for name in asked.shifted if name not in used):
        shared = {other: len({*infos[name].classes} & {*infos[other].classes}) for other in trained if other != name}
        nearest = max(shared, key=shared.__getitem__)
        strange = [f"`{label}`" for label in infos[name].classes if label not in infos[nearest].classes]
        raise UserError(
            f"evaluate.shifted: {name} has classes that {nearest} lacks: {', '.join(strange[:10])}. They are "
            f"matched by name, such as `{infos[nearest].classes[0]}`. Rename them, or list {name} under evaluate.ood."
        )
    return test_sets


def write_predictions(path: Path, key: str, predictions: StoredPredictions) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in predictions.arrays.items()}
    with atomic(path) as scratch:
        save_file(arrays, scratch, {"notes": json.dumps({"format": FORMAT, "key": key, **predictions.notes})})


def read_predictions(path: Path, key: str) -> StoredPredictions | None:
    """None where they are missing, damaged, or were made for something else."""
    with suppress(FileNotFoundError, SafetensorError, KeyError, TypeError, ValueError), safe_open(path, "np") as file:
        if (notes := json.loads(file.metadata()["notes"]))["key"] == key:
            return StoredPredictions({name: file.get_tensor(name) for name in file.keys()}, notes)  # noqa: SIM118
    return None
