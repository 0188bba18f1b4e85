"""Why torch cannot use a GPU that the machine has, and the command that mends it."""

import os
import re
import subprocess
from importlib import metadata

import torch

# torch's CUDA builds: the least driver, and the compute capabilities that they have kernels for.
BUILDS = {"cu130": (580, 7.5, 12.9), "cu126": (525, 5.0, 9.0)}


def unusable_gpu(index: int = 0) -> str | None:
    """None if torch can use that GPU, or if there is none, or if the user has hidden them all."""
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability(index)
        built = [int(digits) for digits in re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        if torch.version.hip or not built or min(built) <= 10 * major + minor <= max(built) // 10 * 10 + 9:
            return None
        name, capability = torch.cuda.get_device_name(index), major + minor / 10
        driver = next((found[2] for found in _seen_by_nvidia_smi()), "580")
    elif os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1") or not (seen := _seen_by_nvidia_smi()):
        return None
    else:
        name, capability, driver = seen[0]
    kind = f"compute capability {capability}, " * bool(capability)
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return (
        f"This machine has a GPU that torch cannot use: {name}, {kind}driver {driver}. "
        f"torch {torch.__version__} is built {build}. {_remedy(capability or 7.0, int(driver.partition('.')[0]))} "
        "To train on the CPU on purpose, set ENSEMBLAB_DEVICE=cpu."
    )


def _remedy(capability: float, driver: int) -> str:
    fitting = {tag: least for tag, (least, oldest, newest) in BUILDS.items() if oldest <= capability <= newest}
    if not fitting:
        return "No build of this torch has kernels for it."
    tag = next((tag for tag, least in fitting.items() if driver >= least), min(fitting, key=fitting.__getitem__))
    steps = [f"Update NVIDIA's driver to {fitting[tag]} or later."] * (driver < fitting[tag])
    if tag != f"cu{torch.version.cuda}".replace(".", ""):
        pins = " ".join(f"{name}=={metadata.version(name).partition('+')[0]}" for name in ("torch", "torchvision"))
        address = f"https://download.pytorch.org/whl/{tag}"
        steps.append(f"Install the build that fits: `pip install --force-reinstall {pins} --index-url {address}`.")
    return " ".join(steps) or "The build fits, so check CUDA_VISIBLE_DEVICES, and that this process may open the GPU."


def _seen_by_nvidia_smi() -> list[tuple[str, float, str]]:
    """Each GPU's name, compute capability and driver."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
        if done.returncode:  # before driver 510 it knows no compute_cap
            query[1] = "--query-gpu=name,driver_version"
            done = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = re.findall(r"(?m)^(.+?), (?:(\d+\.\d+), )?(\d[\d.]*)$", done.stdout)
    return [(name, float(capability or 0), driver) for name, capability, driver in rows]
