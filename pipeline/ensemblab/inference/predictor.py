"""An exported model: its description, and the module that takes stored images to logits."""

import math
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ensemblab.config.settings import Network
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.transforms import Transform
from ensemblab.errors import UserError
from ensemblab.models.build import build_network
from ensemblab.models.surgery import shape_as_folded


class Description(BaseModel, frozen=True):
    """model.json. `weights` has a file for each network; `folded_heads` says that INE replaced the classifier."""

    format: Literal[1] = 1
    run: str
    network: Network
    folded_heads: list[bool]
    weights: list[str]
    classes: list[str]
    preprocessing: Preprocessing


class Predictor(nn.Module):
    """uint8 (batch, height, width, channels) to float32 logits. Several networks' probabilities are averaged."""

    def __init__(self, description: Description, folder: Path) -> None:
        super().__init__()
        self.transform = Transform(description.preprocessing)
        parts = zip(description.weights, description.folded_heads, strict=True)
        self.networks = nn.ModuleList(_load(description, folder, file, folded) for file, folded in parts)
        self.eval()

    def inputs(self, images: Tensor) -> Tensor:
        """In the plain layout, which every network can take."""
        return self.transform.forward(images).clone(memory_format=torch.contiguous_format)

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.inputs(images)
        logits: list[Tensor] = [network(inputs) for network in self.networks]
        if len(logits) == 1:
            return logits[0]
        return torch.stack(logits).log_softmax(-1).logsumexp(0) - math.log(len(logits))


def read_description(folder: Path) -> Description:
    try:
        return Description.model_validate_json((folder / "model.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} has no readable model.json. Make one with `ensemblab export RUN DIR`.") from error


def _load(description: Description, folder: Path, file: str, folded: bool) -> nn.Module:
    shape = description.preprocessing
    network = build_network(description.network, len(description.classes), shape.channels, shape.size, folder / "code")
    if folded:
        shape_as_folded(network)
    try:
        network.load_state_dict(load_file(folder / file))
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{file} is damaged, or no longer fits {description.network.arch}: {error}") from error
    return network
