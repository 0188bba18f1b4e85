"""How cores and GPUs are shared among the jobs."""

import json
import os
import platform
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from itertools import takewhile

from ensemblab.errors import UserError

MAX_JOBS = 256
OPTIONS = "ENSEMBLAB_RUN_OPTIONS"  # how `ensemblab run` reaches the stages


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

    def environment(self, inherited: dict[str, str]) -> dict[str, str]:
        # MKL_NUM_THREADS outranks OMP_NUM_THREADS in torch, and Dask's workers set it to 1.
        own = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(self.threads))
        if self.gpu not in (None, "mps"):
            own["CUDA_VISIBLE_DEVICES"] = str(self.gpu)
            if inherited.get("ENSEMBLAB_DEVICE", "").startswith("cuda:"):
                own["ENSEMBLAB_DEVICE"] = "cuda"  # it sees only that one
        return inherited | own


@dataclass(frozen=True)
class Resources:
    """What the user asked for. None leaves the choice to ensemblab."""

    jobs: int | None = None
    per_gpu: int | None = None
    threads: int | None = None
    scheduler: str | None = None
    deadline: float | None = None  # in Unix seconds

    def __post_init__(self) -> None:
        if self.per_gpu and (self.jobs or self.scheduler):
            raise UserError("--per-gpu sets the number of local jobs, so it goes with neither --jobs nor --scheduler.")
        if self.scheduler and self.scheduler.partition("://")[0] not in (self.scheduler, "tcp", "tls"):
            raise UserError(f"--scheduler takes tls://HOST:PORT or tcp://HOST:PORT, not {self.scheduler}")

    @classmethod
    def inherited(cls) -> "Resources":
        return cls(**json.loads(os.environ.get(OPTIONS, "{}")))

    def variables(self) -> dict[str, str]:
        return {OPTIONS: json.dumps(asdict(self))}

    @property
    def automatic(self) -> bool:
        """Whether the pool chooses how many jobs share a GPU."""
        return not (self.jobs or self.per_gpu or self.scheduler)

    @property
    def chosen_threads(self) -> int | None:
        text = os.environ.get("OMP_NUM_THREADS", "")
        return self.threads or (int(text) if text.isdecimal() else None) or None


def this_machine(device: str | None) -> Machine:
    from joblib import cpu_count  # it knows of affinity and of a container's quota

    affinity = tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()
    cores = cpu_count(only_physical_cores=True)  # torch gains nothing from hyperthreads
    return Machine(os.uname().nodename, cores, affinity, _gpus_for(device))


def wait_politely() -> None:
    """Have torch's CPU threads spin briefly, to bridge the gap between two operations, and then sleep.

    Sleeping at once costs a wake-up for each operation. OpenMP's own 300,000 spins starve the thread that has work
    whenever another process is busy. OpenMP reads this once, so it has to be set before torch is imported.
    """
    if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="10000")


def check_device(device: str | None) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device or "auto"):
        raise UserError(f"ENSEMBLAB_DEVICE is `{device}`; it takes auto, cpu, mps, cuda or cuda:N.")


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
    if kind == "mps" or (kind, platform.system(), platform.machine()) == ("auto", "Darwin", "arm64"):
        return ("mps",)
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


def memory_share(gpu: str) -> float:
    """How much of its memory is in use: all of it, where nvidia-smi cannot tell."""
    query = ("--query-gpu=memory.used,memory.total", "--format=csv,noheader,nounits")
    found = re.fullmatch(r"(\d+),(\d+)", "".join(_output("nvidia-smi", f"--id={gpu}", *query)))
    return int(found[1]) / int(found[2]) if found else 1.0


def _output(*command: str) -> tuple[str, ...]:
    try:
        return tuple(subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.split())
    except (OSError, subprocess.SubprocessError):
        return ()


def local_jobs(asked: Resources, machine: Machine) -> int:
    """By default a job for each GPU, or with none, as many as the cores can hold."""
    if asked.per_gpu and not machine.gpus:
        raise UserError("--per-gpu needs a GPU, and none is visible. Use --jobs.")
    threads = asked.chosen_threads or 1
    jobs = asked.jobs or len(machine.gpus) * (asked.per_gpu or 1) or min(max(1, machine.cores // threads), MAX_JOBS)
    if jobs > MAX_JOBS:
        raise UserError(f"{jobs} jobs at once are more than the limit of {MAX_JOBS} for one machine.")
    return jobs
