"""Classify image files with an exported model."""

import csv
from pathlib import Path
from typing import TextIO

import torch

from ensemblab.errors import UserError, warn
from ensemblab.export.predictor import load_export
from ensemblab.report.escape import spreadsheet
from ensemblab.sources.images import find_images, is_blank
from ensemblab.sources.listing import some
from ensemblab.training.device import set_up

BATCH = 64


def write_predictions(model: Path, inputs: list[Path], top: int, output: TextIO, calibrated: bool = False) -> None:
    """CSV of path, label and probability. An unreadable image stops no other: all are named at the end."""
    paths, device = _image_files(inputs), set_up("float32").device
    predictor = load_export(model, calibrated=calibrated).to(device)
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["path", "label", "probability"])
    classes, unreadable, blank = predictor.description.classes, [], []
    for start in range(0, len(paths), BATCH):
        images = {}
        for path in paths[start : start + BATCH]:
            try:
                images[path] = predictor.read(path)
            except UserError as error:
                unreadable.append(str(error))
        blank += [path for path, pixels in images.items() if is_blank(pixels[0].numpy())]
        if not images:
            continue
        probabilities = predictor(torch.cat(list(images.values())).to(device)).softmax(-1)
        best = probabilities.topk(min(top, len(classes)))
        for path, labels, values in zip(images, best.indices.tolist(), best.values.tolist(), strict=True):
            for label, value in zip(labels, values, strict=True):
                writer.writerow([_as_text(path), spreadsheet(classes[label]), f"{value:.6f}"])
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
