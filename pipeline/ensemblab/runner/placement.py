"""How cores and GPUs are shared among the jobs."""

import os
import re
import subprocess
from dataclasses import dataclass
from itertools import takewhile

import psutil
from dask.system import cpu_count

from ensemblab.errors import UserError

MAX_JOBS = 256


@dataclass(frozen=True)
class Machine:
    """What a worker may use. Workers with equal machines share it."""

    host: str
    cores: int
    affinity: tuple[int, ...]
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    threads: int
    gpu: str | None

    def variables(self) -> dict[str, str]:
        # MKL_NUM_THREADS outranks OMP_NUM_THREADS in torch, and Dask's workers set it to 1.
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(self.threads))
        return threads if self.gpu is None else {**threads, "CUDA_VISIBLE_DEVICES": self.gpu}


@dataclass(frozen=True)
class Resources:
    """What the user asked for. None leaves the choice to ensemblab."""

    jobs: int | None = None
    per_gpu: int | None = None
    threads: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.per_gpu and (self.jobs or self.scheduler):
            raise UserError("--per-gpu sets the number of local jobs, so it goes with neither --jobs nor --scheduler.")


def this_machine(device: str | None) -> Machine:
    affinity = tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()
    cores = min(cpu_count(), psutil.cpu_count(logical=False) or cpu_count())  # torch gains nothing from hyperthreads
    return Machine(os.uname().nodename, cores, affinity, () if device == "cpu" else visible_gpus())


def visible_gpus() -> tuple[str, ...]:
    """As CUDA_VISIBLE_DEVICES names them. Asking torch would cost seconds."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA stops at the first entry that names no device, such as -1.
        return tuple(takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, map(str.strip, listed.split(","))))
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return tuple(subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split())
    except (OSError, subprocess.SubprocessError):
        return ()


def local_jobs(asked: Resources, machine: Machine) -> int:
    """By default a job for each GPU, or with none, as many as the cores can hold."""
    if asked.per_gpu and not machine.gpus:
        raise UserError("--per-gpu needs a GPU, and none is visible. Use --jobs.")
    threads = chosen_threads(asked) or 1
    jobs = asked.jobs or len(machine.gpus) * (asked.per_gpu or 1) or min(max(1, machine.cores // threads), MAX_JOBS)
    if jobs > MAX_JOBS:
        raise UserError(f"{jobs} jobs at once are more than the limit of {MAX_JOBS} for one machine.")
    return jobs


def chosen_threads(asked: Resources) -> int | None:
    """--threads, else OMP_NUM_THREADS, which then means what it does under `dvc repro`."""
    text = os.environ.get("OMP_NUM_THREADS", "")
    return asked.threads or (int(text) if text.isdecimal() else None) or None


def next_gpu(machine: Machine, taken: list[str | None]) -> str | None:
    """The machine's GPU with the fewest workers so far."""
    return min(machine.gpus, key=taken.count, default=None)
