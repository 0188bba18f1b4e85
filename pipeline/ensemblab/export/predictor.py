"""A result's predictor, rebuilt from its weights by its methods: the module that takes stored images to logits."""

from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveFloat, field_serializer
from torch import Tensor, nn

from ensemblab.config.sections import Rule
from ensemblab.config.settings import Network
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.errors import UserError, warn
from ensemblab.export.classify import write_csv
from ensemblab.files import file_digest
from ensemblab.methods.predictors import Part, Predictors
from ensemblab.models.build import build_network
from ensemblab.models.surgery import shape_as_folded
from ensemblab.sources.images import load_image
from ensemblab.training.checkpoint import WeightStore
from ensemblab.training.device import set_up


class Description(BaseModel, frozen=True):
    """model.json. Format 1 has no `parts`: each of `weights` is the plain network, but for its `folded_heads`.

    Nor has it `sha256`, which is by file name, or `temperature`, which is fitted on validation images if there are any.
    Format 3 has parts with their own preprocessing, backbones or scales, or a `decision`.
    """

    format: Literal[1, 2, 3] = 3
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
    decision: Rule | None = None

    @field_serializer("preprocessing")
    def _in_full(self, stated: Preprocessing) -> dict[str, Any]:
        """With what goes without saying in a run's record."""
        return dict(stated) | {"fit_filter": "bicubic", "resize_filter": stated.interpolation, "antialias": True}


class Predictor(nn.Module):
    """uint8 (batch, height, width, channels) to float32 logits. Its parts predict together.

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
        networks, methods = (study / "networks", study) if study else (folder / "code", folder)
        self.parts = Predictors(
            description.parts, description.preprocessing, description.classes, folder, networks, methods
        )
        for index in () if description.parts else range(len(description.weights)):
            self.parts.add(description.preprocessing, _plain(description, index, folder, networks))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.outputs(images)[0]

    def outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        """The logits, and with a decision also `decide`'s answer, which no temperature changes."""
        logits = self.parts.together(self.parts(images))
        scaled = logits / self.temperature if self.temperature else logits
        if not (rule := self.description.decision):
            return (scaled,)
        classes = torch.arange(logits.shape[1], device=logits.device)
        likeliest, enough = classes == logits.argmax(1, keepdim=True), logits.log_softmax(1) >= rule.threshold
        if rule.label is None:
            return scaled, likeliest | enough
        asked = self.description.classes.index(rule.label)
        found = enough[:, asked : asked + 1]
        return scaled, (found & (classes == asked)) | (~found & likeliest)

    def decide(self, images: Tensor) -> Tensor:
        """(batch, classes), true for the label that the study's `decision` gives, or for each label of its set."""
        if not self.description.decision:
            raise UserError("This model has no decision. Add one to params.yaml, run the study, and export again.")
        return self.outputs(images)[1]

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

    def run(images: NDArray[np.uint8]) -> list[NDArray[Any]]:
        return [each.cpu().numpy() for each in predictor.outputs(torch.from_numpy(images).to(device))]

    write_csv(inputs, predictor.description.model_dump(), run, top, output)


def read_description(folder: Path) -> Description:
    try:
        return Description.model_validate_json((folder / "model.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} has no readable model.json. Make one with `ensemblab export RUN DIR`.") from error


def _check_weights(description: Description, folder: Path) -> None:
    for file in (*description.weights, *filter(None, {part.backbone for part in description.parts})):
        if not (path := folder / file).is_file():
            raise UserError(f"{path} is missing. Copy or export the model again.")
        if file in description.sha256 and file_digest(path) != description.sha256[file]:
            raise UserError(f"{path} is damaged: its SHA-256 is not the recorded one. Copy or export the model again.")


def _plain(description: Description, index: int, folder: Path, networks: Path) -> nn.Module:
    shape = description.preprocessing
    network = build_network(description.network, len(description.classes), shape.channels, shape.size, networks)
    if description.folded_heads[index]:
        shape_as_folded(network)
    return WeightStore(folder, {"final": description.weights[index]}).load("final", network)
