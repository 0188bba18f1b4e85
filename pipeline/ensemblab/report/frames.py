"""A study's results as DataFrames. docs/python.md describes them."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from ensemblab.analysis.findings import Findings, analyse
from ensemblab.analysis.metrics import Predictions, of_members, pooled, stored
from ensemblab.analysis.recommendation import Recommendation
from ensemblab.analysis.results import as_frame, diverged_rows, required_array
from ensemblab.analysis.tuning import trials_frame
from ensemblab.config.plan import read_plan
from ensemblab.config.specs import PROBE
from ensemblab.data.store import CALIBRATION
from ensemblab.errors import UserError
from ensemblab.report.tables.differences import comparisons_frame
from ensemblab.study import Study

COLUMNS = ["dataset", "path", "split", "label", "predicted", "confidence", "label_probability", "suggested", "row"]


class StudyResults:
    """Each table is made from the run folders when it is first used."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @cached_property
    def runs(self) -> pd.DataFrame:
        return as_frame(self._findings.results, diverged_rows(self._findings.plan, self._findings.runs))

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        return comparisons_frame(self._findings)

    @cached_property
    def tuning(self) -> pd.DataFrame:
        return trials_frame(self._findings.tuning)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each run and epoch, teachers included."""
        jobs = {name: run.record.job for name, run in self._findings.runs.items()}
        rows = [
            {"run": name, "dataset": job.dataset, "model": job.model, "arm": name.split("/")[2], "seed": job.seed} | row
            for name, job in jobs.items()
            for row in self._findings.histories[name]
        ]
        return pd.DataFrame(rows).astype({"epoch": int} if rows else {})

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """A row for each result and test image."""
        frames = [
            frame_of(self._findings, result.dataset, "test", result.predictions, result.runs[0].record.classes).assign(
                run=result.run, model=result.model, arm=result.arm, seed=result.seed
            )
            for arm in self._findings.arms
            for result in arm.results
        ]
        return pd.concat(frames, ignore_index=True).astype({"seed": "Int64"}) if frames else pd.DataFrame()

    @cached_property
    def images(self) -> pd.DataFrame:
        """A row for each image, with its out-of-sample prediction."""
        return out_of_sample(self._findings).drop(columns="row")


def load_study(path: str | Path = ".") -> StudyResults:
    """The results of the finished study in that folder. It needs neither torch, DVC nor MLflow, and writes nothing."""
    if not (study := Study.at(Path(path).expanduser())).params.is_file():
        raise UserError(f"{path} is not a study: it has no params.yaml.")
    return StudyResults(analyse(study, read_plan(study)))


def out_of_sample(findings: Findings) -> pd.DataFrame:
    """Within each split, the most doubtful label comes first. `row` is the image's place in its stored split.

    Only training and validation images get a `suggested` label, or the test set would come to agree with the model.
    """
    frames = []
    for each in findings.recommendations:
        for split, found in _by_split(findings, each):
            frame = frame_of(findings, each.single.arm.setting.dataset, split, found, each.classes)
            frame["suggested"] = frame.predicted.where(~found.correct & (split in ("train", "val")), "")
            frames.append(frame.iloc[np.argsort(-found.nll, kind="stable")].rename_axis("row").reset_index())
    return pd.concat(frames, ignore_index=True)[COLUMNS] if frames else pd.DataFrame(columns=COLUMNS)


def frame_of(findings: Findings, dataset: str, split: str, found: Predictions, classes: list[str]) -> pd.DataFrame:
    paths, names = findings.names[dataset].get(split, []), np.array(classes, object)
    if len(paths) != len(found.labels):
        paths = [f"{split} #{row}" for row in range(len(found.labels))]
    columns = {"dataset": dataset, "path": paths, "split": split, "label": names[found.labels]}
    scores = {"confidence": found.confidence, "label_probability": np.exp(-found.nll)}
    return pd.DataFrame(columns | {"predicted": names[found.predicted]} | scores)


def _by_split(findings: Findings, model: Recommendation) -> Iterator[tuple[str, Predictions]]:
    """`best` trained on the training images, so theirs come from the probes' cross-validation."""
    first = model.runs[model.members[0].job.name]
    jobs = {job.model: job for job in findings.plan.jobs if (job.code, job.dataset) == (PROBE, first.record.data.name)}
    probes = [run for job in jobs.values() if (run := findings.runs[job.name]).array("train_logits") is not None]
    if probes and not findings.plan.folds:
        each, labels = [stored(run, "train_logits") for run in probes], required_array(probes[0], "train_labels")
        yield "train", Predictions.read(pooled(each, [1 / len(each)] * len(each)), labels)
    for split in ("val", CALIBRATION):
        if (held := first.array(f"{split}_labels")) is not None:
            yield split, Predictions.read(of_members(model.members, model.runs, split), held)
    yield "test", model.test
