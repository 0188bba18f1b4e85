"""Each image's prediction by a model that did not train on it, and the labels that those predictions doubt."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ensemblab.analysis.findings import Findings
from ensemblab.analysis.logits import of_members, pooled, stored
from ensemblab.analysis.metrics import Predictions
from ensemblab.analysis.recommendation import Recommendation
from ensemblab.analysis.results import required_array
from ensemblab.config.specs import PROBE
from ensemblab.data.store import CALIBRATION

COLUMNS = ["dataset", "path", "split", "label", "predicted", "confidence", "label_probability", "suggested", "row"]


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
    jobs = {
        job.model: job for job in findings.plan.jobs if job.code == PROBE and job.dataset == first.record.job.dataset
    }
    probes = [run for job in jobs.values() if (run := findings.runs[job.name]).array("train_logits") is not None]
    if probes and not findings.plan.folds:
        each, labels = [stored(run, "train_logits") for run in probes], required_array(probes[0], "train_labels")
        yield "train", Predictions.read(pooled(each, [1 / len(each)] * len(each)), labels)
    for split in ("val", CALIBRATION):
        if (held := first.array(f"{split}_labels")) is not None:
            yield split, Predictions.read(of_members(model.members, model.runs, split), held)
    yield "test", model.test
