"""What the recommended model gets wrong, and where a network looks (Fig. 5 of the INE paper)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from ensemblab.analysis.arms import by_setting
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.metrics import confusion, most_confused
from ensemblab.analysis.recommendation import Recommendation, choose
from ensemblab.analysis.results import required_array
from ensemblab.report.figures.canvas import DPI, WIDTH, Chart, Sheet, cells, fitted

MAPPED_IMAGES, MAPPED_HEADS, MAP_ARRAYS = 4, 7, ("images", "labels", "teacher", "heads")
NAMED_CLASSES, COUNTED_CLASSES = 110, 15  # the most that leave room for names, and for a count in each square
CONFUSED_CLASSES = 40  # shown where there are too many to name


def error_charts(findings: Findings) -> Iterator[Chart]:
    for model in findings.recommendations:
        why = "the first run, since none is recommended" if model.val_score is None else "the recommended model"
        yield _confusion(model, f"For {why}: {model.folders}.")


def map_charts(findings: Findings) -> Iterator[Chart]:
    """Only INE's transfer runs store maps. Each setting shows those of its best such run on validation data."""
    mapped = [a for a in findings.arms if not a.info.pools and a.results[0].runs[0].array("map_labels") is not None]
    for setting, arms in by_setting(mapped).items():
        [best] = choose(arms, findings.plan)
        run, pictures = findings.runs[best.run], []
        images, labels, teacher, heads = (required_array(run, f"map_{name}") for name in MAP_ARRAYS)
        maps = {"Teacher": teacher} | {f"Head {index}": head for index, head in enumerate(heads[:MAPPED_HEADS], 1)}
        for row, image in enumerate(images[:MAPPED_IMAGES]):
            pictures += [(image, [run.record.classes[labels[row]]])]
            pictures += [(_overlay(image, each[row]), [name]) for name, each in maps.items()]
        caption = f"For the true class, from runs/{best.run}. Brighter is stronger. As in the INE paper's Fig. 5."
        name, title = f"maps.{setting.dataset}.{setting.model}", f"Class activation maps: {setting.label}"
        yield Chart(name, title, caption, _gallery(pictures, len(maps) + 1), [best.arm])


def _confusion(model: Recommendation, whose: str) -> Chart:
    setting, classes = model.single.arm.setting, model.classes
    predictions, among, caption = model.test, np.arange(len(classes)), "Test images."
    if len(classes) > NAMED_CLASSES:
        among = most_confused(predictions, CONFUSED_CLASSES)
        caption = f"Test images of {len(among)} of the {len(classes):,} classes: those in the commonest mistakes."
    counts = confusion(predictions, among)
    shares = 100 * counts / np.maximum(np.bincount(predictions.labels, minlength=len(classes))[among, None], 1)
    side, size = max(WIDTH, 1.8 + 0.12 * len(among)), 7.5 if len(among) <= COUNTED_CLASSES else 6.5
    figure = Figure((side, side), DPI, layout="constrained")
    axes = figure.add_subplot(xlabel="Predicted class", ylabel="True class")
    # On a linear scale the diagonal would leave no colour for the mistakes.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100), interpolation="none", aspect="auto")
    names = [fitted(classes[index], 18) for index in among]
    axes.set_xticks(range(len(among)), names, rotation=90, fontsize=size)
    axes.set_yticks(range(len(among)), names, fontsize=size)
    if len(among) > COUNTED_CLASSES:
        figure.colorbar(image, label="Share of the true class (%)", shrink=0.6, ticks=[0, 1, 5, 10, 25, 50, 100])
    for true, said in np.argwhere(counts) if len(among) <= COUNTED_CLASSES else ():
        ink, size = "white" if shares[true, said] > 35 else "black", min(8, 260 / len(among) / len(str(counts.max())))
        axes.text(said, true, str(counts[true, said]), color=ink, size=size, ha="center", va="center", in_layout=False)
    title = f"Confusion matrix: {setting.dataset_label}"
    return Chart(f"confusion.{setting.dataset}", title, f"{caption} {whose}", Sheet(figure), [model.single.arm])


def _gallery(pictures: Sequence[tuple[NDArray[Any], list[str]]], across: int) -> Sheet:
    """Each picture with its lines of text beneath."""
    foot = 0.1 + 0.13 * len(pictures[0][1])
    sheet, every = cells(len(pictures), across, (1.2, 1.15 + foot), (0.05, foot, 1.1, 1.1))
    for axes, (picture, lines) in zip(every, pictures, strict=True):
        axes.imshow(picture, cmap="gray", vmin=0, vmax=255)
        axes.set_axis_off()
        text = "\n".join(fitted(line if len(line) <= 20 else f"{line[:19]}…", 30) for line in lines)
        axes.text(0, -0.04, text, transform=axes.transAxes, fontsize=7, va="top")
    return sheet


def _overlay(image: NDArray[np.uint8], heat: NDArray[Any]) -> NDArray[np.uint8]:
    scaled = ((heat - heat.min()) / (np.ptp(heat) or 1)).astype(np.float32)
    enlarged = np.asarray(Image.fromarray(scaled).resize(image.shape[1::-1], Image.Resampling.BILINEAR))
    tint = colormaps["inferno"](enlarged, bytes=True)[:, :, :3]
    return np.asarray(0.45 * image.mean(axis=2, keepdims=True) + 0.55 * tint, np.uint8)
