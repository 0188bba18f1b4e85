"""How cores and GPUs are shared among the jobs."""

import os
import re
import subprocess
import sys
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
    return Machine(os.uname().nodename, cores, affinity, _gpus_for(device))


def check_device(device: str | None) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device or "auto"):
        raise UserError(f"ENSEMBLAB_DEVICE is `{device}`; it takes auto, cpu, cuda or cuda:N.")


def visible_gpus() -> tuple[str, ...]:
    """As CUDA_VISIBLE_DEVICES names them. Asking torch would cost seconds."""
    installed = _installed_gpus()
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return installed

    def exists(entry: str) -> bool:
        if entry.isdecimal():
            return not installed or int(entry) < len(installed)
        if entry.startswith("GPU-"):
            return not installed or any(uuid.startswith(entry) for uuid in installed)
        return entry.startswith("MIG-")

    # CUDA stops at the first entry that names no device, such as -1.
    return tuple(takewhile(exists, map(str.strip, listed.split(","))))


def _gpus_for(device: str | None) -> tuple[str, ...]:
    check_device(device)
    kind, _, index = (device or "auto").partition(":")
    if kind != "cuda":
        return () if kind == "cpu" else visible_gpus()
    gpus = visible_gpus()
    count = len(gpus)
    if not _installed_gpus():  # a container may have GPUs and no nvidia-smi
        count = int((_output(sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())") or "0")[-1])
    if int(index or 0) >= count:
        seen = {0: "no GPU is visible", 1: "only cuda:0 is visible"}.get(count, f"the last GPU is cuda:{count - 1}")
        raise UserError(f"ENSEMBLAB_DEVICE is `{device}`, but {seen} on {os.uname().nodename}.")
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        # nvidia-smi counts by bus and CUDA by CUDA_DEVICE_ORDER, so only a number means what it does to torch.
        gpus = tuple(map(str, range(count)))
    return gpus[int(index) : int(index) + 1] if index else gpus[:count]


def _installed_gpus() -> tuple[str, ...]:
    return _output("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")


def _output(*command: str) -> tuple[str, ...]:
    try:
        return tuple(subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.split())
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
