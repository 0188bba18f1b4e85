"""A frozen backbone's features. Each image's are computed once, and stored by its pixels for all jobs."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ensemblab.config.catalog import TIMM
from ensemblab.config.keys import digest
from ensemblab.config.specs import Job, fold_of
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import Data
from ensemblab.data.transforms import Transform
from ensemblab.files import atomic
from ensemblab.models.backbones import pretrained_cfg
from ensemblab.models.frozen import Backbone
from ensemblab.models.weights import described
from ensemblab.runs.folder import Frozen
from ensemblab.study import Study
from ensemblab.training.context import sized
from ensemblab.training.flops import inference_flops
from ensemblab.training.method import count_parameters

CHUNK = 128  # images in a file. Jobs that need the same features share the chunks out among them
BATCH = 16  # always full, so that an image's features do not depend on which others are new
Arrays = dict[str, NDArray[Any]]


def with_features(study: Study, job: Job, data: Data, device: torch.device) -> tuple[Data, Preprocessing, Frozen]:
    """`data` with features in place of images, how those images were prepared, and what the backbone costs."""
    spec = job.network.backbone
    timm = spec.weights and spec.arch.startswith(TIMM)
    cfg = pretrained_cfg(*described(spec.arch, study.networks)).to_dict() if timm else {}
    preprocessing = sized(job, data.info).for_backbone(spec, cfg)
    code = f"{job.network_hash} {job.revisions['loop']} {job.revisions['network']}"
    key = digest(spec.model_dump_json(exclude_defaults=True), preprocessing.model_dump_json(), code)
    folder, digests = study.state / "features" / key, _digests(study, job, data)
    images = {name: x for s, split in data.splits.items() for name, x in zip(digests[s], split.images, strict=True)}
    stored = {path: arrays for path in sorted(folder.glob("*.safetensors")) if (arrays := _read(path))}
    known = {name for arrays in stored.values() for name in _names(arrays["digests"])}
    missing = [name for name in images if name not in known]

    @cache
    def backbone() -> Backbone:
        built = Backbone(spec, preprocessing.channels, preprocessing.size, study.networks)
        return built.to(device, memory_format=torch.channels_last if device.type != "mps" else None)  # type: ignore[call-overload,no-any-return]

    transform, computed = Transform(preprocessing).to(device), 0
    for patience in (0, -1):  # first the chunks that no other job is at
        for chunk in (missing[at : at + CHUNK] for at in range(0, len(missing), CHUNK)):
            path = folder / f"{hashlib.sha256(b''.join(chunk)).hexdigest()[:16]}.safetensors"
            with suppress(Timeout), FileLock(study.state / "locks" / f"{key}.{path.stem}", timeout=patience):
                if not (arrays := stored.get(path) or _read(path)):
                    pixels = torch.from_numpy(np.stack([images[name] for name in chunk])).to(device)
                    _write(path, arrays := _computed(backbone(), transform, pixels) | {"digests": _array(chunk)})
                    computed += len(chunk)
                stored[path] = arrays
    if computed:
        print(f"{job.name}: computed the features of {computed:,} images")
    rows = {
        name: row
        for each in stored.values()
        for name, row in zip(_names(each["digests"]), each["features"], strict=True)
    }
    splits: dict[str, Any] = {
        name: replace(split, images=np.stack([rows[each] for each in digests[name]])[:, None, None])
        for name, split in data.splits.items()
    }
    flops, parameters = next(iter(stored.values()))["cost"].tolist()
    info = data.info.model_copy(update={"shape": splits["train"].images.shape[1:], "mean": [0.0], "std": [1 / 255]})
    frozen = Frozen(key=key, flops=flops, parameters=parameters, images=len(data.train))
    return replace(data, info=info, **splits), preprocessing, frozen


@torch.no_grad()
def _computed(backbone: Backbone, transform: Transform, pixels: torch.Tensor) -> Arrays:
    filled = pixels[torch.arange(-(-len(pixels) // BATCH) * BATCH).clamp(max=len(pixels) - 1)]
    features = torch.cat([backbone(transform(batch)) for batch in filled.split(BATCH)])[: len(pixels)]
    cost = [inference_flops(backbone, transform(pixels[:1])), count_parameters(backbone)]
    return {"features": features.flatten(1).cpu().numpy(), "cost": np.array(cost)}


def _digests(study: Study, job: Job, data: Data) -> dict[str, list[bytes]]:
    """Of each split's images. They are kept, since reading the images would take longer than training a head."""
    view = digest(data.info.fingerprint, repr((fold_of(job.model), bool(job.trial_name), job.sample)))
    with FileLock(study.state / "locks" / view):
        if not (found := _read(path := study.state / "features" / f"{view}.safetensors")):
            found = {s: _array([hashlib.sha256(x).digest() for x in split.images]) for s, split in data.splits.items()}
            _write(path, found)
    return {name: _names(array) for name, array in found.items()}


def _array(digests: list[bytes]) -> NDArray[np.uint8]:
    return np.frombuffer(b"".join(digests), np.uint8).reshape(len(digests), -1)


def _names(digests: NDArray[np.uint8]) -> list[bytes]:
    return [row.tobytes() for row in digests]


def _read(path: Path) -> Arrays:
    """Empty if the file is missing or damaged."""
    with suppress(FileNotFoundError, SafetensorError):
        return dict(load_file(path))
    return {}


def _write(path: Path, arrays: Arrays) -> None:
    with atomic(path) as scratch:
        save_file(arrays, scratch)
