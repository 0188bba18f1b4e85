"""Where one run goes wrong: its confusion matrix, and its most confident mistakes."""

import math
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ensemblab.analysis.choice import Choice
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.metrics import confident_mistakes, confusion, most_confused
from ensemblab.data.about import About
from ensemblab.data.folds import tested_images
from ensemblab.report.figures.canvas import DPI, GREY, Chart, fitted
from ensemblab.study import Study

MISTAKES, ACROSS = 16, 8
NAMED_CLASSES, COUNTED_CLASSES = 110, 15  # the most that leave room for names, and for a count in each square
CONFUSED_CLASSES = 40  # shown where there are too many to name


def error_charts(study: Study, findings: Findings, abouts: Mapping[str, About]) -> Iterator[Chart]:
    for choice in findings.choices:
        dataset = choice.arm.setting.dataset
        yield _confusion(choice)
        if not choice.result.predictions.correct.all():
            names = abouts[dataset].test_names if dataset in abouts else []
            yield _mistakes(choice, tested_images(study.data(dataset)), names)


def _whose(choice: Choice) -> str:
    why = "the run to export" if choice.chosen else "the first run, since none could be chosen on validation data"
    return f"For {choice.run}: {why}." + " Its seed's other folds are included." * bool(choice.result.folds)


def _confusion(choice: Choice) -> Chart:
    setting, classes = choice.arm.setting, choice.result.runs[0].record.classes
    predictions, among, caption = choice.result.predictions, np.arange(len(classes)), "Test images."
    if len(classes) > NAMED_CLASSES:
        among = most_confused(predictions, CONFUSED_CLASSES)
        caption = f"Test images of {len(among)} of the {len(classes):,} classes: those in the commonest mistakes."
    counts = confusion(predictions, among)
    shares = 100 * counts / np.maximum(np.bincount(predictions.labels, minlength=len(classes))[among, None], 1)
    side = max(4.8, 2 + 0.085 * len(among))
    figure = Figure((side + 0.8, side), DPI, layout="constrained")
    axes = figure.add_subplot(xlabel="Predicted class", ylabel="True class")
    # On a linear scale the diagonal would leave no colour for the mistakes.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100), interpolation="none", aspect="auto")
    figure.colorbar(image, label="Share of the true class (%)", shrink=0.7, ticks=[0, 1, 5, 10, 25, 50, 100])
    axes.set_title(fitted(f"{choice.arm.label}, {setting.label}", 55))
    axes.grid(False)
    names, size = [fitted(classes[index], 22, 1) for index in among], 8 if len(among) <= 25 else 5.5
    axes.set_xticks(range(len(among)), names, rotation=90, fontsize=size)
    axes.set_yticks(range(len(among)), names, fontsize=size)
    if len(among) <= COUNTED_CLASSES:
        for true, predicted in np.argwhere(counts):
            ink = "white" if shares[true, predicted] > 35 else "black"
            count = str(counts[true, predicted])
            axes.text(predicted, true, count, color=ink, fontsize=7, ha="center", va="center", in_layout=False)
    title = f"Confusion matrix: {setting.dataset_label}"
    return Chart(f"confusion.{setting.dataset}", title, f"{caption} {_whose(choice)}", figure, [choice.arm])


def _mistakes(choice: Choice, images: NDArray[np.uint8], names: list[str]) -> Chart:
    setting, predictions = choice.arm.setting, choice.result.predictions
    classes = choice.result.runs[0].record.classes
    wrong = confident_mistakes(predictions, MISTAKES).tolist()
    across = max(4, min(ACROSS, len(wrong)))
    down = math.ceil(len(wrong) / across)
    # Placed by hand, in inches: a layout engine takes longer over these axes than drawing them does.
    width, height = 1.25 * across, 1.7 * down + 0.45
    figure = Figure((width, height), DPI)
    for place, index in enumerate(wrong):
        left, top = 1.25 * (place % across) + 0.075, height - 1.7 * (place // across) - 0.08
        axes = figure.add_axes((left / width, (top - 1.1) / height, 1.1 / width, 1.1 / height))
        picture = images[index] if images.shape[-1] == 3 else images[index, :, :, 0]
        axes.imshow(picture, cmap="gray", vmin=0, vmax=255)
        axes.set_axis_off()
        name = PureWindowsPath(names[index]).name if names else f"test #{index}"  # that class splits at / and \
        lines = [
            (f"Label: {classes[predictions.labels[index]]}", "black"),
            (f"Model: {classes[predictions.predicted[index]]}", "#B04A00"),
            (f"{predictions.confidence[index]:.1%}, {name}", GREY),
        ]
        for row, (text, ink) in enumerate(lines):
            text = text if len(text) <= 21 else f"{text[:20]}…"
            figure.text(left / width, (top - 1.23 - 0.13 * row) / height, fitted(text, 21, 1), color=ink, fontsize=6.5)
    caption = (
        "Under each test image: its label, the model's answer, and the model's confidence. Look here for wrong labels. "
        + _whose(choice)
    )
    title = f"The most confident mistakes: {setting.dataset_label}"
    return Chart(f"mistakes.{setting.dataset}", title, caption, figure, [choice.arm], photographs=images.shape[-1] == 3)
