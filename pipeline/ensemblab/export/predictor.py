"""A result's predictor, rebuilt from its weights by its methods: the module that takes stored images to logits."""

from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np
import torch
from pydantic import BaseModel, PositiveFloat, field_serializer
from torch import Tensor, nn

from ensemblab.config.settings import Network
from ensemblab.config.specs import Job
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import blank_data
from ensemblab.data.transforms import Transform
from ensemblab.errors import UserError, warn
from ensemblab.export.classify import write_csv
from ensemblab.methods import method_class
from ensemblab.models.build import build_network
from ensemblab.models.members import pool
from ensemblab.models.surgery import shape_as_folded
from ensemblab.runs.files import file_digest
from ensemblab.sources.images import load_image
from ensemblab.training.context import JobContext
from ensemblab.training.device import Runtime, set_up
from ensemblab.training.weights import WeightStore


class Part(BaseModel, frozen=True):
    """One job's share of a predictor. `files` has a file for each name that the job gave its weights."""

    job: Job
    files: dict[str, str]


class Description(BaseModel, frozen=True):
    """model.json. Format 1 has no `parts`: each of `weights` is the plain network, but for its `folded_heads`.

    Nor has it `sha256`, which is by file name, or `temperature`, which is fitted on validation images if there are any.
    """

    format: Literal[1, 2] = 2
    run: str
    network: Network
    folded_heads: list[bool]
    weights: list[str]
    classes: list[str]
    preprocessing: Preprocessing
    parts: list[Part] = []
    sha256: dict[str, str] = {}
    temperature: PositiveFloat | None = None
    licence: str | None = None  # of the published weights that it started from

    @field_serializer("preprocessing")
    def _in_full(self, stated: Preprocessing) -> dict[str, Any]:
        """With what goes without saying in a run's record."""
        return dict(stated) | {"fit_filter": "bicubic", "resize_filter": stated.interpolation, "antialias": True}


class Predictor(nn.Module):
    """uint8 (batch, height, width, channels) to float32 logits. The probabilities of `networks` are averaged.

    The description's files are in `folder`. `study` holds the user's methods/ and networks/; an export has copies.
    With `calibrated`, the logits are divided by the description's temperature.
    """

    def __init__(
        self, description: Description, folder: Path, study: Path | None = None, *, calibrated: bool = False
    ) -> None:
        super().__init__()
        if calibrated and description.temperature is None:
            raise UserError(
                f"{folder} has no temperature: its data set had no validation images, or an earlier ensemblab "
                "exported it."
            )
        if calibrated and description.temperature == 1:
            warn("Calibration changes nothing: the model made too few mistakes on validation images to fit it.")
        _check_weights(description, folder)
        self.description, self.temperature = description, description.temperature if calibrated else None
        self.transform = Transform(description.preprocessing)
        networks, methods = (study / "networks", study) if study else (folder / "code", folder)
        if description.parts:
            found = [_rebuild(description, part, folder, networks, methods) for part in description.parts]
        else:
            found = [_plain(description, index, folder, networks) for index in range(len(description.weights))]
        self.networks = nn.ModuleList(found)
        self.eval()

    def inputs(self, images: Tensor) -> Tensor:
        """In the plain layout, which every network can take."""
        return self.transform.forward(images).clone(memory_format=torch.contiguous_format)

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.inputs(images)
        logits = [pool(network(inputs)) for network in self.networks]
        pooled = logits[0] if len(logits) == 1 else pool(torch.stack(logits))
        return pooled / self.temperature if self.temperature else pooled

    def read(self, *paths: str | Path) -> Tensor:
        """Image files as a batch for `forward`, read as the training images were."""
        stated = self.description.preprocessing
        images = [load_image(Path(path), stated.shape, stated.fit, stated.intensity) for path in paths]
        return torch.from_numpy(np.stack(images))


def load_export(folder: str | Path, *, calibrated: bool = False) -> Predictor:
    """The model that `ensemblab export` wrote, rebuilt from its safetensors weights: loading a .pt2 can unpickle."""
    return Predictor(read_description(Path(folder)), Path(folder), calibrated=calibrated).requires_grad_(False)


def write_predictions(model: Path, inputs: list[Path], top: int, output: TextIO, calibrated: bool = False) -> None:
    device = set_up("float32").device
    predictor = load_export(model, calibrated=calibrated).to(device)
    stated = predictor.description.model_dump()
    write_csv(inputs, stated, lambda images: predictor(torch.from_numpy(images).to(device)).cpu().numpy(), top, output)


def read_description(folder: Path) -> Description:
    try:
        return Description.model_validate_json((folder / "model.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} has no readable model.json. Make one with `ensemblab export RUN DIR`.") from error


def _check_weights(description: Description, folder: Path) -> None:
    for file in description.weights:
        if not (path := folder / file).is_file():
            raise UserError(f"{path} is missing. Copy or export the model again.")
        if file in description.sha256 and file_digest(path) != description.sha256[file]:
            raise UserError(f"{path} is damaged: its SHA-256 is not the recorded one. Copy or export the model again.")


def _rebuild(description: Description, part: Part, folder: Path, networks: Path, methods: Path) -> nn.Module:
    """The method is set up as for training, so whatever it did to the network it does again."""
    job = part.job.model_copy(update={"network": part.job.network.model_copy(update={"weights": None})})
    data = blank_data(description.preprocessing, description.classes)
    with torch.random.fork_rng([]):
        bench = JobContext(
            job, data, Runtime(torch.device("cpu"), "float32"), WeightStore(folder, part.files), networks
        )
        predictor = method_class(job, methods)(bench).predictor(list(part.files))
    return predictor.to(memory_format=torch.contiguous_format)


def _plain(description: Description, index: int, folder: Path, networks: Path) -> nn.Module:
    shape = description.preprocessing
    network = build_network(description.network, len(description.classes), shape.channels, shape.size, networks)
    if description.folded_heads[index]:
        shape_as_folded(network)
    return WeightStore(folder, {"final": description.weights[index]}).load("final", network)
