"""Find the device and set it up. Where a job runs comes from the environment, never from the parameters."""

import ctypes
import os
import platform
from dataclasses import dataclass

import torch

from ensemblab.config.settings import Precision
from ensemblab.errors import UserError, warn
from ensemblab.runs.folder import UsedPrecision
from ensemblab.training.gpus import unusable_gpu


@dataclass(frozen=True)
class Runtime:
    """`compiled` is None where a job that is captured decides for itself."""

    device: torch.device
    precision: UsedPrecision
    compiled: bool | None = False

    def autocast(self, cached: bool = True) -> torch.autocast:
        kind = "cpu" if self.device.type == "meta" else self.device.type
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(kind, dtype, self.precision != "float32", cache_enabled=cached)

    @property
    def captures(self) -> bool:
        return self.device.type == "cuda" and _switch("ENSEMBLAB_CAPTURE") is not False

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return "Apple GPU" if self.device.type == "mps" else f"{platform.machine()} CPU"

    @property
    def room(self) -> int:
        """The bytes that one split may keep on the device. A CPU's "resident" split is a memory map too."""
        return torch.cuda.mem_get_info(self.device)[0] // 5 if self.device.type == "cuda" else 1 << 30

    @property
    def peak_memory(self) -> int | None:
        """The most bytes that torch has held on a CUDA device since `set_up`."""
        return torch.cuda.max_memory_reserved(self.device) if self.device.type == "cuda" else None

    def wait(self) -> None:
        if self.device.type in ("cuda", "mps"):
            torch.accelerator.synchronize()

    def empty_cache(self) -> None:
        if self.device.type in ("cuda", "mps"):
            torch.get_device_module(self.device).empty_cache()


def set_up(
    precision: Precision = "auto", deterministic: bool = False, begun_in: UsedPrecision | None = None
) -> Runtime:
    """A resumed job keeps the precision that it was `begun_in` only on CUDA, where every precision is sound."""
    device = find_device()
    if device.type == "cuda":
        precision = begun_in or precision
        torch.cuda.set_device(device)
        torch.cuda.reset_peak_memory_stats(device)
        torch.backends.cudnn.allow_tf32 = False  # float32 means float32, in saved logits above all
        torch.backends.cudnn.benchmark = _switch("ENSEMBLAB_AUTOTUNE") is not False and not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if device.type == "cpu":
        _keep_freed_memory()
    elif deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic)
    return Runtime(device, _precision(precision, device), device.type != "mps" and _switch("ENSEMBLAB_COMPILE"))


def _precision(asked: Precision, device: torch.device) -> UsedPrecision:
    best: UsedPrecision = "float32"
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        best = "bf16"
    elif device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0):  # the first with tensor cores
        best = "fp16"
    if asked == "bf16" and device.type == "cpu":
        warn("On a CPU, torch computes some convolutions wrongly in bf16, and emulates it slowly where it is missing.")
    elif asked == "bf16" and best != "bf16":
        warn(f"This GPU may have to emulate bf16, which is slow. `precision: auto` would use {best}.")
    return best if asked == "auto" else asked


def _switch(variable: str) -> bool | None:
    if (value := os.environ.get(variable, "")) not in ("", "0", "1"):
        raise UserError(f"{variable} is `{value}`; it takes 1 or 0. Unset, it leaves the choice to ensemblab.")
    return value == "1" if value else None


def _keep_freed_memory() -> None:
    """glibc returns each large tensor's memory to the kernel, and the next step faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def find_device() -> torch.device:
    asked = os.environ.get("ENSEMBLAB_DEVICE") or "auto"
    kind, _, index = asked.partition(":")
    if asked == "cpu":
        return torch.device("cpu")
    if asked in ("auto", "mps") and torch.backends.mps.is_available():
        return torch.device("mps")
    if asked == "mps":
        raise UserError("ENSEMBLAB_DEVICE is `mps`, but torch sees no Apple GPU.")
    if kind not in ("auto", "cuda") or not (index or "0").isdecimal():
        raise UserError(f"ENSEMBLAB_DEVICE is `{asked}`; it takes auto, cpu, mps, cuda or cuda:N.")
    number, count = int(index or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    fault = unusable_gpu(number) if number < count or not count else None
    if asked == "auto" and not count:
        if fault:
            warn(f"Running on the CPU. {fault}")
        return torch.device("cpu")
    if fault or number >= count:
        raise UserError(fault or f"ENSEMBLAB_DEVICE is `{asked}`, but torch sees {count} GPUs.")
    return torch.device("cuda", number)
