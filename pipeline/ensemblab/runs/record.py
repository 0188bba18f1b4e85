"""run.json: what was run, on what, and how it ended. docs/formats.md describes the whole run folder."""

from typing import Literal

from pydantic import BaseModel, Field

from ensemblab.config.specs import DataSpec, Job
from ensemblab.data.preprocessing import Preprocessing

FORMAT = 2

Status = Literal["running", "finished", "diverged", "failed", "killed"]
SplitName = Literal["train", "val", "test"]
UsedPrecision = Literal["float32", "bf16", "fp16"]
Row = dict[str, float]  # one epoch's metrics, `epoch` among them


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
