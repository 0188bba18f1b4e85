"""A run folder, written and read. Its run.json says what was run, on what, and how it ended."""

import csv
import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ensemblab.config.specs import DataSpec, Job
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.errors import UserError, damaged
from ensemblab.files import atomic, file_digest

FORMAT = 2

Status = Literal["running", "finished", "diverged", "failed", "killed"]
SplitName = Literal["train", "val", "test"]
UsedPrecision = Literal["float32", "bf16", "fp16"]
Row = dict[str, float]  # one epoch's metrics, `epoch` among them
CHECKSUMS = "checksums.json"


class Inputs(BaseModel, frozen=True):
    """Digests of the prepared data, the teacher's weights file and all of ensemblab's source."""

    data: str
    teacher: str | None = None
    code: str


class Environment(BaseModel, frozen=True):
    """`precision` is the one that training began in, never "auto"."""

    device: str
    precision: UsedPrecision
    threads: int
    versions: dict[str, str]
    git_commit: str | None = None
    dvc_experiment: str | None = None


class Frozen(BaseModel, frozen=True):
    """A frozen backbone: its features' key, its FLOPs for one image, its parameters, and the training images."""

    key: str
    flops: int
    parameters: int
    images: int


class Outcome(BaseModel, frozen=True):
    """`seconds` (the training clock) and `steps` are the job's own, without its teacher's.

    `metrics` has test_accuracy (in percent) and test_nll, and the same for val where there is any.
    `weights` maps each file of weights/ to its digest; `networks` names those whose probabilities
    are averaged at inference, and `parameters_inference` counts all of them.
    A diverged run has no metrics, weights or networks.

    `flops_training` is the job's own too, with its teacher's forward passes, and `flops_inference` is for one image.
    Runs of format 1 have neither. `peak_memory` is the most bytes that torch held on a CUDA device.
    """

    finished: float
    seconds: float
    steps: int
    parameters_trained: int
    parameters_inference: int
    networks: list[str]
    weights: dict[str, str]
    metrics: dict[str, float]
    selected_epoch: int | None = None
    flops_training: int | None = None
    flops_inference: int | None = None
    peak_memory: int | None = None


class Divergence(BaseModel, frozen=True):
    """Where the loss stopped being finite. `run` is the job's own name, or its teacher's if it never started."""

    run: str
    step: int
    epoch: int

    def __str__(self) -> str:
        return f"{self.run}: the loss is no longer finite at step {self.step} (epoch {self.epoch})"


class Record(BaseModel, frozen=True):
    """`uid` names this training of the job, across resumes. `heldout` is the split that the history follows."""

    format: int = FORMAT
    uid: str
    status: Status
    started: float
    job: Job
    data: DataSpec
    classes: list[str]
    preprocessing: Preprocessing
    heldout: SplitName
    inputs: Inputs
    teacher_uid: str | None = None
    backbone: Frozen | None = None  # runs may share it, so `outcome` counts only the head
    environment: Environment
    outcome: Outcome | None = None
    divergence: Divergence | None = None


class Progress(BaseModel, frozen=True):
    """A record with its history so far: what a job publishes while it runs."""

    record: Record
    history: list[Row] = Field(default_factory=list)


@dataclass(frozen=True)
class Run:
    """A run that has ended. One with a `record.divergence` has the history before that epoch, and no arrays.

    Arrays are read when asked for; SPLIT is `test`, or `val` where there is one.

    SPLIT_logits (n, classes), SPLIT_labels (n,)   every run; float32 and int64
    SPLIT_members (k, n, classes)                  INE's heads, or FGE's members
    SPLIT_teacher (n, classes)                     INE's teacher
    activations (members, n, units)                STE: the first layer's members before averaging, without noise
    map_images (n, height, width, channels)        ine_l2sp on a convolutional network: uint8 test images,
    map_labels (n,)                                their classes,
    map_teacher (n, h, w), map_heads (k, n, h, w)  and the class activation maps for those classes
    """

    folder: Path
    record: Record
    outcome: Outcome

    def history(self) -> list[Row]:
        """A row for each epoch. A metric that was not measured in an epoch is absent from its row."""
        path, epochs, ended = self.folder / "history.csv", self.record.job.epochs, self.record.divergence
        try:
            text = path.read_text(encoding="utf-8-sig")
            lines = csv.DictReader(text.splitlines())
            rows = [{key: float(value) for key, value in line.items() if value} for line in lines]
        except (FileNotFoundError, ValueError, TypeError, csv.Error) as error:
            raise damaged(path) from error
        expected = [each for each in epochs if not ended or (ended.run == self.record.job.name and each < ended.epoch)]
        if [row.get("epoch") for row in rows] != expected or not text.endswith("\n"):
            raise damaged(path)
        return rows

    def array(self, name: str) -> NDArray[Any] | None:
        try:
            with safe_open(self.folder / "logits.safetensors", "numpy") as file:
                return np.asarray(file.get_tensor(name)) if name in file.keys() else None  # noqa: SIM118
        except (FileNotFoundError, SafetensorError) as error:
            raise damaged(self.folder / "logits.safetensors") from error


def weights_file(folder: Path, name: str) -> Path:
    return folder / "weights" / f"{name}.safetensors"


def write_run(
    folder: Path, record: Record, history: list[Row], arrays: Mapping[str, NDArray[Any]], weights: Mapping[str, Path]
) -> None:
    """run.json comes last: without it a folder is not a run."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "weights").mkdir(parents=True)
    for name, source in weights.items():
        shutil.copyfile(source, weights_file(folder, name))
    if record.divergence:  # DVC keeps no empty folder
        (folder / "weights" / "DIVERGED").write_bytes(f"{record.divergence}\n".encode())
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / "logits.safetensors")
    with (folder / "history.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({key: None for row in history for key in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows({**row, "epoch": int(row["epoch"])} for row in history)
    write_checksums(folder, content := record.model_dump_json(indent=1).encode())
    with atomic(folder / "run.json") as path:
        path.write_bytes(content)


def write_checksums(folder: Path, record: bytes | None = None) -> None:
    """`record` is the content of run.json, where that is still to be written."""
    files = [folder / "history.csv", folder / "logits.safetensors", *sorted(folder.glob("weights/*.safetensors"))]
    listed = {path.relative_to(folder).as_posix(): file_digest(path) for path in files}
    listed["run.json"] = hashlib.sha256(record or (folder / "run.json").read_bytes()).hexdigest()
    (folder / CHECKSUMS).write_bytes(json.dumps(listed, indent=1).encode())


def read_run(folder: Path) -> Run:
    path = folder / "run.json"
    if not path.is_file():
        raise UserError(f"{folder} holds no finished run. Run `dvc repro`, or `dvc pull`.")
    try:
        if (version := json.loads(path.read_bytes())["format"]) > FORMAT:
            raise UserError(f"{folder} has format {version}, from a later ensemblab. Upgrade to read it.")
        record = Record.model_validate_json(path.read_bytes())
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path) from error
    if record.outcome is None:
        raise UserError(f"{folder} holds no finished run. Run `dvc repro`.")
    return Run(folder, record, record.outcome)
