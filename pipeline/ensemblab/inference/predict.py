"""Classify image files with an exported model."""

import csv
from pathlib import Path
from typing import TextIO

import numpy as np
import torch

from ensemblab.errors import UserError, warn
from ensemblab.inference.predictor import Predictor, read_description
from ensemblab.report.escape import spreadsheet
from ensemblab.sources.images import find_images, is_blank, load_image
from ensemblab.sources.listing import some
from ensemblab.training.device import set_up

BATCH = 64


def write_predictions(model: Path, inputs: list[Path], top: int, output: TextIO) -> None:
    """CSV of path, label and probability. An unreadable image stops no other: all are named at the end.

    The network is rebuilt from its safetensors weights, because loading a .pt2 program can unpickle.
    """
    description, paths = read_description(model), _image_files(inputs)
    device = set_up("float32").device
    predictor = Predictor(description, model).to(device)
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["path", "label", "probability"])
    stored, unreadable, blank = description.preprocessing, [], []
    for start in range(0, len(paths), BATCH):
        images = {}
        for path in paths[start : start + BATCH]:
            try:
                images[path] = load_image(path, stored.shape, how=stored.fit, intensity=stored.intensity)
            except UserError as error:
                unreadable.append(str(error))
        blank += [path for path, pixels in images.items() if is_blank(pixels)]
        if not images:
            continue
        with torch.no_grad():
            probabilities = predictor(torch.from_numpy(np.stack(list(images.values()))).to(device)).softmax(-1)
        best = probabilities.topk(min(top, len(description.classes)))
        for path, labels, values in zip(images, best.indices.tolist(), best.values.tolist(), strict=True):
            for label, value in zip(labels, values, strict=True):
                writer.writerow([_as_text(path), spreadsheet(description.classes[label]), f"{value:.6f}"])
    if blank:
        warn(f"the model sees these as blank or nearly so: {some(blank, 3)}")
    if unreadable:
        raise UserError("\n  ".join([f"{len(unreadable)} of {len(paths)} images have no prediction:", *unreadable]))


def _as_text(path: Path) -> str:
    """The same file, spelt so that no spreadsheet takes it for a formula."""
    return str(path) if path.is_absolute() or str(path)[0].isalnum() else f"./{path}"


def _image_files(inputs: list[Path]) -> list[Path]:
    paths = []
    for given in inputs:
        if not given.exists():
            raise UserError(f"{given} does not exist.")
        if not (found := find_images(given) if given.is_dir() else [given]):
            raise UserError(f"{given} holds no images.")
        paths += found
    return list(dict.fromkeys(paths))
