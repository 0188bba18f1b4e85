"""Fig. 5 of the INE paper: class activation maps of the teacher and of each head."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from ensemblab.analysis.arms import Arm, by_setting
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.results import required_array
from ensemblab.report.figures.canvas import DPI, Chart, fitted

IMAGES, HEADS = 4, 8
TILE, GAP = 112, 4  # pixels


def map_charts(findings: Findings) -> Iterator[Chart]:
    """One for each setting, from its arm with the most heads."""
    students = [arm for arm in findings.arms if arm.trained and arm.job.is_ine]
    for arms in by_setting(arm for arm in students if arm.results[0].runs[0].array("map_labels") is not None).values():
        yield _maps(max(arms, key=lambda arm: int(str(arm.job.settings["heads"]))))


def _maps(arm: Arm) -> Chart:
    run = arm.results[0].runs[0]
    images, labels, teacher = (required_array(run, f"map_{name}")[:IMAGES] for name in ("images", "labels", "teacher"))
    heads = required_array(run, "map_heads")
    titles = ["Image", "Teacher", *(f"Head {head + 1}" for head in range(min(HEADS, len(heads))))]
    pitch = TILE + GAP
    sheet = np.full((len(images) * pitch - GAP, len(titles) * pitch - GAP, 3), 255, np.uint8)
    for row, image in enumerate(images):
        picture = Image.fromarray(image if image.shape[-1] == 3 else image[:, :, 0]).convert("RGB").resize((TILE, TILE))
        tiles = [np.asarray(picture), *(_overlay(picture, heat) for heat in (teacher[row], *heads[:HEADS, row]))]
        for column, tile in enumerate(tiles):
            sheet[row * pitch : row * pitch + TILE, column * pitch : column * pitch + TILE] = tile
    figure = Figure((0.9 * len(titles) + 1.2, 0.9 * len(images) + 0.8), DPI, layout="constrained")
    axes = figure.add_subplot(frame_on=False)
    axes.imshow(sheet, interpolation="none")
    axes.set_xticks(np.arange(len(titles)) * pitch + TILE / 2, titles)
    axes.set_yticks(np.arange(len(images)) * pitch + TILE / 2, [fitted(run.record.classes[c], 16, 3) for c in labels])
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.grid(False)
    caption = (
        f"For the true class, from {run.record.job.name} (M = {len(heads)}). Each map is scaled to its own range, and "
        "brighter is stronger. As in the INE paper's Fig. 5."
    )
    name, title = f"maps.{arm.setting.dataset}.{arm.setting.model}", f"Class activation maps: {arm.setting.label}"
    return Chart(name, title, caption, figure, [arm], photographs=True)


def _overlay(picture: Image.Image, heat: NDArray[Any]) -> NDArray[np.uint8]:
    scaled = ((heat - heat.min()) / (np.ptp(heat) or 1)).astype(np.float32)
    enlarged = np.asarray(Image.fromarray(scaled).resize(picture.size, Image.Resampling.BILINEAR))
    tint = colormaps["inferno"](enlarged, bytes=True)[:, :, :3]
    return np.asarray(0.45 * np.asarray(picture.convert("L"))[:, :, None] + 0.55 * tint, np.uint8)
