"""A result's predictor, rebuilt from its weights by its methods: the module that takes stored images to logits."""

from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from ensemblab.config.settings import Network
from ensemblab.config.specs import Job
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import blank_data
from ensemblab.data.transforms import Transform
from ensemblab.errors import UserError
from ensemblab.methods import method_class
from ensemblab.models.build import build_network
from ensemblab.models.members import pool
from ensemblab.models.surgery import shape_as_folded
from ensemblab.training.device import Runtime
from ensemblab.training.shelf import Shelf
from ensemblab.training.workbench import Workbench


class Part(BaseModel, frozen=True):
    """One job's share of a predictor. `files` has a file for each name that the job gave its weights."""

    job: Job
    files: dict[str, str]


class Description(BaseModel, frozen=True):
    """model.json. Format 1 has no `parts`: each of `weights` is the plain network, but for its `folded_heads`."""

    format: Literal[1, 2] = 2
    run: str
    network: Network
    folded_heads: list[bool]
    weights: list[str]
    classes: list[str]
    preprocessing: Preprocessing
    parts: list[Part] = []


class Predictor(nn.Module):
    """uint8 (batch, height, width, channels) to float32 logits. The probabilities of `networks` are averaged.

    The description's files are in `folder`. `study` holds the user's methods/ and networks/; an export has copies.
    """

    def __init__(self, description: Description, folder: Path, study: Path | None = None) -> None:
        super().__init__()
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
        return logits[0] if len(logits) == 1 else pool(torch.stack(logits))


def read_description(folder: Path) -> Description:
    try:
        return Description.model_validate_json((folder / "model.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} has no readable model.json. Make one with `ensemblab export RUN DIR`.") from error


def _rebuild(description: Description, part: Part, folder: Path, networks: Path, methods: Path) -> nn.Module:
    """The method is set up as for training, so whatever it did to the network it does again."""
    job = part.job.model_copy(update={"network": part.job.network.model_copy(update={"weights": None})})
    data = blank_data(description.preprocessing, description.classes)
    with torch.random.fork_rng([]):
        bench = Workbench(job, data, Runtime(torch.device("cpu"), "float32"), Shelf(folder, part.files), networks)
        predictor = method_class(job, methods)(bench).predictor(list(part.files))
    return predictor.to(memory_format=torch.contiguous_format)


def _plain(description: Description, index: int, folder: Path, networks: Path) -> nn.Module:
    shape = description.preprocessing
    network = build_network(description.network, len(description.classes), shape.channels, shape.size, networks)
    if description.folded_heads[index]:
        shape_as_folded(network)
    return Shelf(folder, {"final": description.weights[index]}).load("final", network)
