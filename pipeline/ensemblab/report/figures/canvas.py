"""What all figures share: the style, each method's colour, panels, bands over seeds, and saving."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.ticker import MaxNLocator
from PIL import Image

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.curves import Curve
from ensemblab.report.escape import one_line

DPI = 130
GREY = "#777777"
PALETTE_ARMS = 12  # with more, 256 colours would distort their tints
CROWD, HANDFUL = 8, 4  # the most banded lines in one panel; and beyond that, how many stand beside plain training's

# From the Okabe-Ito and Paul Tol palettes. Methods of one family share axes, so theirs are the furthest apart.
_assigned: dict[str, str] = {}
_COLOURS = {
    "plain": "#000000",
    "sgd": "#000000",
    "ine": "#D55E00",
    "swa": "#0072B2",
    "ine_plus": "#CC79A7",
    "fge": "#009E73",
    "ine_plus_plus": "#E69F00",
    "deep_ensemble": "#56B4E9",
    "dense": "#999933",
    "dropout": "#332288",
    "ste_dropout": "#CC6677",
    "ste_dropconnect": "#44AA99",
    "l2": "#555555",
    "l2_swa": "#33BBEE",
    "l2sp": "#117733",
    "ine_l2sp": "#EE7733",
}
_SPARE = ("#882255", "#DDCC77", "#AA4499", "#88CCEE", "#661100", "#6699CC", "#EE3377", "#225522", "#BBCC33", "#9970AB")

_STYLE: dict[str, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.w_pad": 0.08,
    "figure.constrained_layout.h_pad": 0.07,
    "grid.color": "#E8E8E8",
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "text.parse_math": False,  # a $ in a class name is a dollar
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


@dataclass(frozen=True)
class Chart:
    """A drawn figure, and what the page says about it.

    `photographs` need more than a palette of colours. One that `judges` shows verdicts.
    """

    name: str
    title: str
    caption: str
    figure: Figure
    arms: Sequence[Arm]
    photographs: bool = False
    judges: bool = False


@contextmanager
def house_style() -> Iterator[None]:
    """Draw and save inside this, so that nobody's matplotlibrc changes the report."""
    _assigned.clear()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def colour(method: str) -> str:
    """An arm that the papers lack gets the next spare one, and keeps it throughout a report."""
    method = method.removeprefix("compare-")
    return _COLOURS.get(method) or _assigned.setdefault(method, _SPARE[len(_assigned) % len(_SPARE)])


def fitted(text: str, width: int, lines: int = 2) -> str:
    """A user's label, wrapped and cut to a figure's room. A character that the font lacks becomes its code point."""
    font = get_font(findfont("DejaVu Sans"))
    drawable = "".join(char if font.get_char_index(ord(char)) else f"[U+{ord(char):04X}]" for char in one_line(text))
    return "\n".join(textwrap.wrap(drawable, width, max_lines=lines, placeholder="…"))


def panels(count: int, across: int = 3, size: tuple[float, float] = (3.3, 2.5)) -> tuple[Figure, list[Axes]]:
    """`count` axes of about `size` inches each, in reading order. One or two get more room."""
    across = min(across, count)
    down = math.ceil(count / across)
    width, height = (5.6, 3.3) if count == 1 else (4.4, 3.0) if count == 2 else size
    figure = Figure((width * across, height * down + 0.4), DPI, layout="constrained")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def handfuls(arms: Sequence[Arm]) -> list[Sequence[Arm]]:
    """The arms of each panel. A crowd is divided evenly, with plain training in every part."""
    if len(arms) <= CROWD:
        return [arms]
    plain, rest = [arm for arm in arms if arm.info.plain], [arm for arm in arms if not arm.info.plain]
    parts = np.array_split(np.arange(len(rest)), math.ceil(len(rest) / HANDFUL))
    return [[*plain, *(rest[index] for index in part)] for part in parts]


def name_in_margin(axes: Axes, heights: Mapping[Arm, float]) -> None:
    """To the right, evenly spaced in the order of their heights, each with a line to its own at the panel's edge."""
    for rank, arm in enumerate(sorted(heights, key=heights.__getitem__)):
        line = {"arrowstyle": "-", "relpos": (0, 0.5), "shrinkB": 0, "color": colour(arm.info.id), "linewidth": 0.9}
        axes.annotate(
            fitted(arm.label, 30, 1),
            (1, heights[arm]),
            (1.22, (rank + 0.5) / len(heights)),
            axes.get_yaxis_transform(),
            "axes fraction",
            {**line, "patchA": None, "shrinkA": 3, "connectionstyle": "arc,angleA=180,armA=26"},
            annotation_clip=False,
            va="center",
        )


def band(axes: Axes, curve: Curve, tint: str, label: str, **line: Any) -> None:
    """The mean over seeds, inside a band of one standard deviation."""
    if not curve:
        return
    axes.plot(curve.x, curve.mean, color=tint, label=label, **{"marker": "o" if len(curve.x) == 1 else "", **line})
    if curve.sd is not None:
        axes.fill_between(curve.x, curve.mean - curve.sd, curve.mean + curve.sd, color=tint, alpha=0.15, linewidth=0)


def over_epochs(axes: Axes, title: str, quantity: str) -> None:
    axes.set(title=fitted(title, 42), xlabel="Epoch of the budget", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def legend(figure: Figure) -> None:
    """One legend above all panels."""
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        room = int(figure.get_figwidth() / (0.55 + 0.062 * max(map(len, entries))))
        rows = math.ceil(len(entries) / max(1, room))
        figure.legend(entries.values(), entries, loc="outside upper center", ncols=math.ceil(len(entries) / rows))


def bands_caption(seeds: int) -> str:
    return "One seed." if seeds == 1 else f"Lines are means over {seeds} seeds, and bands one standard deviation."


def save(chart: Chart, folder: Path, notes: Sequence[str]) -> None:
    """As .png and .pdf, with `notes` along the foot, so that they travel with the figure."""
    figure = chart.figure
    if notes:
        footer = "\n".join(textwrap.fill(note, int(figure.get_figwidth() * 19)) for note in notes)
        figure.supxlabel(footer, fontsize=6.5, color=GREY)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]
    if not chart.photographs and len(set(chart.arms)) <= PALETTE_ARMS:
        image = image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    image.save(folder / f"{chart.name}.png")
    figure.set_layout_engine(None)  # the first drawing settled the layout, which is half of a drawing's cost
    figure.savefig(folder / f"{chart.name}.pdf", metadata={"CreationDate": None, "Creator": None, "Producer": None})
