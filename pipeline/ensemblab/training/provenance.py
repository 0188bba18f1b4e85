"""What a run records of its inputs and of the place where it ran."""

import os
import platform
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from ensemblab import __version__
from ensemblab.commands import Git
from ensemblab.config.numerics import source_digest
from ensemblab.config.specs import Job
from ensemblab.data.store import DataInfo
from ensemblab.errors import UserError
from ensemblab.runs.files import file_digest
from ensemblab.runs.folder import read_run, weights_file
from ensemblab.runs.planned import teachers_digest
from ensemblab.runs.record import Environment, Inputs, UsedPrecision
from ensemblab.study import Study
from ensemblab.training.device import Runtime


def teacher_weights(study: Study, job: Job) -> Path | None:
    return weights_file(study.run(job.teacher.run), job.teacher.weights) if job.teacher else None


def inputs(study: Study, job: Job, data: DataInfo) -> Inputs:
    teachers = [read_run(study.run(name)) for name in job.taught_by]
    for run in teachers:
        for name in [job.teacher.weights] if job.teacher else run.outcome.networks:
            path = weights_file(run.folder, name)
            if not path.is_file() or file_digest(path) != run.outcome.weights.get(name):
                raise UserError(f"{job.name}: its teacher's weights, {path}, are missing or changed. Run `dvc repro`.")
    return Inputs(data=data.fingerprint, teacher=teachers_digest(job, teachers), code=source_digest())


def environment(study: Study, runtime: Runtime, begun_in: UsedPrecision) -> Environment:
    versions = {"ensemblab": __version__, "python": platform.python_version(), "numpy": np.__version__}
    return Environment(
        device=runtime.name,
        precision=begun_in,
        threads=torch.get_num_threads(),
        versions={**versions, "torch": str(torch.__version__)},
        git_commit=os.environ.get("DVC_EXP_BASELINE_REV") or _git_commit(study.home),
        dvc_experiment=os.environ.get("DVC_EXP_NAME"),
    )


def _git_commit(folder: Path) -> str | None:
    with suppress(OSError, UserError):
        return Git(folder, {})("rev-parse", "HEAD")
    return None
