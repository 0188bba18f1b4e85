"""Find the device and set it up. Where a job runs comes from the environment, never from the parameters."""

import ctypes
import os
import platform
from dataclasses import dataclass
from typing import Literal

import torch

from ensemblab.config.settings import Precision
from ensemblab.errors import UserError, warn
from ensemblab.training.gpus import unusable_gpu


@dataclass(frozen=True)
class Runtime:
    """`compiled` is None where a job that is captured decides for itself."""

    device: torch.device
    precision: Literal["float32", "bf16"]
    compiled: bool | None = False

    def autocast(self, cached: bool = True) -> torch.autocast:
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(kind, torch.bfloat16, self.precision == "bf16", cache_enabled=cached)

    @property
    def captures(self) -> bool:
        return self.device.type == "cuda" and _switch("ENSEMBLAB_CAPTURE") is not False

    @property
    def name(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else f"{platform.machine()} CPU"
        return name + ", compiled" * bool(self.compiled)

    @property
    def room(self) -> int:
        """The bytes that one split may keep on the device. A CPU's "resident" split is a memory map too."""
        return torch.cuda.mem_get_info(self.device)[0] // 5 if self.device.type == "cuda" else 1 << 30

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def set_up(precision: Precision = "auto", deterministic: bool = False) -> Runtime:
    device = find_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # float32 means float32, in saved logits above all
        torch.backends.cudnn.benchmark = _switch("ENSEMBLAB_AUTOTUNE") is not False and not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
    else:
        _keep_freed_memory()
    if precision == "auto":
        precision = "bf16" if has_native_bf16(device) else "float32"
    return Runtime(device, precision, compiled=_switch("ENSEMBLAB_COMPILE"))


def _switch(variable: str) -> bool | None:
    if (value := os.environ.get(variable, "")) not in ("", "0", "1"):
        raise UserError(f"{variable} is `{value}`; it takes 1 or 0. Unset, it leaves the choice to ensemblab.")
    return value == "1" if value else None


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _keep_freed_memory() -> None:
    """glibc returns each large tensor's memory to the kernel, and the next step faults every page in again."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    tune_malloc(trim_threshold, 2**31 - 1)
    tune_malloc(mmap_max, 0)


def tune_malloc(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def find_device() -> torch.device:
    asked = os.environ.get("ENSEMBLAB_DEVICE") or "auto"
    kind, _, index = asked.partition(":")
    if asked == "cpu":
        return torch.device("cpu")
    if kind not in ("auto", "cuda") or not (index or "0").isdecimal():
        raise UserError(f"ENSEMBLAB_DEVICE is `{asked}`; it takes auto, cpu, cuda or cuda:N.")
    number, count = int(index or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    fault = unusable_gpu(number) if number < count or not count else None
    if asked == "auto" and not count:
        if fault:
            warn(f"Running on the CPU. {fault}")
        return torch.device("cpu")
    if fault or number >= count:
        raise UserError(fault or f"ENSEMBLAB_DEVICE is `{asked}`, but torch sees {count} GPUs.")
    return torch.device("cuda", number)
