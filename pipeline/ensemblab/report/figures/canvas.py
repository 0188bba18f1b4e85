"""How a figure is drawn from its description. Each panel stands alone, so that a narrow page can stack them."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox
from PIL import Image

from ensemblab.analysis.arms import Arm, Curve
from ensemblab.report.tables.formats import one_line

DPI = 150
WIDTH = 3.6  # of a panel in inches, which is a phone's screen at 100 pixels to the inch
GREY = "#777777"
# From the Okabe-Ito and Paul Tol palettes. Neighbours share axes, so theirs are the furthest apart.
COLOURS = ["#56B4E9", "#882255", "#D55E00", "#0072B2", "#CC79A7", "#009E73", "#E69F00", "#332288", "#999933", "#EE3377"]
_STYLE: dict[str, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 4),
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "legend.frameon": False,
    "text.parse_math": False,  # a $ in a class name is a dollar
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


@dataclass(frozen=True)
class Line:
    """Drawn as the mean of each point's values, in a band of one standard deviation. `style` is Matplotlib's."""

    label: str
    points: Curve
    colour: str
    style: str = "-"


@dataclass(frozen=True)
class Panel:
    """`options` are for Matplotlib's `Axes.set`."""

    title: str
    xlabel: str
    ylabel: str
    lines: Sequence[Line]
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sheet:
    """A figure of equal cells, `across` in a row and `count` in all."""

    figure: Figure
    count: int = 1
    across: int = 1


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    sheet: Sheet
    arms: Sequence[Arm] = ()
    notes: Sequence[str] = ()
    tiles: Sequence[bytes] = ()  # each cell as a PNG, once it is saved


@contextmanager
def house_style() -> Iterator[None]:
    """Draw and save inside this, so that nobody's matplotlibrc changes the report."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def colour(arm: Arm) -> str:
    return "black" if arm.info.plain else COLOURS[arm.order % len(COLOURS)]


def fitted(text: str, width: int, lines: int = 1) -> str:
    """A user's label, wrapped and cut to a figure's room. A character that the font lacks becomes its code point."""
    font = get_font(findfont("DejaVu Sans"))
    drawable = "".join(char if font.get_char_index(ord(char)) else f"[U+{ord(char):04X}]" for char in one_line(text))
    return "\n".join(textwrap.wrap(drawable, width, max_lines=lines, placeholder="…"))


def cells(count: int, across: int, size: tuple[float, float], box: Sequence[float]) -> tuple[Sheet, list[Axes]]:
    """Axes in reading order, each at `box` (left, bottom, width, height) in its cell. All are in inches."""
    across, down = min(across, count), math.ceil(count / across)
    figure = Figure((size[0] * across, size[1] * down), DPI)
    corners = [(index % across * size[0], (down - 1 - index // across) * size[1], 0, 0) for index in range(count)]
    places = np.add(corners, box) / np.tile(figure.get_size_inches(), 2)
    return Sheet(figure, count, across), [figure.add_axes(tuple(place)) for place in places]


def plot(panels: Sequence[Panel]) -> Sheet:
    drawn = [[line for line in panel.lines if line.points] for panel in panels]
    named = [[line.label for line in lines if line.label] for lines in drawn]
    columns = 1 if any(len(label) > 21 for labels in named for label in labels) else 2
    foot = 0.55 + 0.16 * math.ceil(max(map(len, named)) / columns)
    sheet, every = cells(len(panels), 2 if len(panels) == 4 else 3, (WIDTH, 2.3 + foot), (0.68, foot, 2.7, 1.8))
    for axes, panel, lines in zip(every, panels, drawn, strict=True):
        handles = {fitted(line.label, 50): _draw(axes, line) for line in lines}
        whole = all(float(x).is_integer() for line in lines for x in line.points)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=whole, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.set(title=fitted(panel.title, 42, 2), xlabel=panel.xlabel, ylabel=panel.ylabel, **panel.options)
        axes.minorticks_off()
        axes.grid(color="#E8E8E8")
        handles.pop("", None)
        place = {"bbox_to_anchor": (0.42, -0.22), "labelspacing": 0.3, "columnspacing": 1}
        axes.legend(handles.values(), handles, loc="upper center", ncols=columns, fontsize=8, **place)
    return sheet


def _draw(axes: Axes, line: Line) -> Any:
    x, mean = list(line.points), np.array([np.mean(values) for values in line.points.values()])
    sd = np.array([np.std(values, ddof=1) if len(values) > 1 else 0 for values in line.points.values()])
    if sd.any():
        axes.fill_between(x, mean - sd, mean + sd, color=line.colour, alpha=0.15, linewidth=0)
    return axes.plot(x, mean, line.style if len(x) > 1 else line.style.strip("-:") or "o", color=line.colour)[0]


def save(chart: Chart, folder: Path, notes: Sequence[str]) -> list[bytes]:
    """As .png and .pdf, with `notes` along the foot so that they travel with it. Returns each cell as a PNG."""
    sheet, figure = chart.sheet, chart.sheet.figure
    width, height = figure.get_size_inches()
    footer = [line for note in notes for line in textwrap.wrap(note, int(width * 18))]
    figure.text(0.02, 0, "\n".join(footer), fontsize=6.5, color=GREY, va="top", in_layout=False)
    area = Bbox([[0, -0.12 * len(footer)], [width, height]])
    figure.savefig(folder / f"{chart.name}.png", bbox_inches=area, metadata={"Software": None})
    figure.set_layout_engine("none")  # the first drawing settled it
    blank = {"CreationDate": None, "Creator": None, "Producer": None}
    figure.savefig(folder / f"{chart.name}.pdf", bbox_inches=area, metadata=blank)
    across, down, tiles = DPI * width / sheet.across, DPI * height / math.ceil(sheet.count / sheet.across), []
    with Image.open(folder / f"{chart.name}.png") as image:
        for row, column in (divmod(index, sheet.across) for index in range(sheet.count)):
            tile = image.crop((column * across, row * down, (column + 1) * across, (row + 1) * down))
            tile.convert("RGB").save(buffer := io.BytesIO(), "png")
            tiles.append(buffer.getvalue())
    return tiles
