"""Draw docs/evidence/differences.png from the studies' tables in that folder.

Each PRESET.csv there is reports/tables/differences.csv of a study that was made with `init --preset PRESET`.
"""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "evidence"
STUDIES = {  # each one's heading, and its plain training
    "cifar-cpu": ("INE: a CNN on 1,000 CIFAR-10 images, against SGD", "SGD"),
    "field-cpu": ("Its rivals: the same, against plain training", "Plain training"),
    "ste-cpu": ("STE: an MLP on 1,000 Fashion-MNIST images, against dropout", "Dropout"),
    "ste-frozen": ("STE: a head on frozen features of groceries, against dropout", "Dropout"),
}
COLOURS = {"better": "#0072B2", "worse": "#D55E00", "equivalent": "#333333", "undecided": "#888888"}


def main() -> None:
    tables = {name: pd.read_csv(FOLDER / f"{name}.csv", encoding="utf-8-sig") for name in STUDIES}
    tables = {name: table[table.Baseline == STUDIES[name][1]] for name, table in tables.items()}
    heights = [len(table) + 0.4 for table in tables.values()]
    figure = Figure((8.4, 1.6 + 0.19 * sum(heights)), 100, layout="constrained")
    every = figure.subplots(len(tables), sharex=True, height_ratios=heights)
    for axes, (name, table) in zip(every, tables.items(), strict=True):
        for y, row in enumerate(table.to_dict("records")):
            colour = COLOURS[row["Verdict"]]
            axes.plot([row["95% interval low"], row["95% interval high"]], [y, y], color=colour)
            axes.plot(row["Difference"], y, "o", color=colour, markersize=5)
            axes.text(1.01, y, row["Verdict"], color=colour, va="center", size=9, transform=axes.get_yaxis_transform())
        axes.axvline(0, color="#BBBBBB", linewidth=1, zorder=0)
        axes.set(yticks=range(len(table)), ylim=(len(table) - 0.3, -0.7))
        axes.set_yticklabels(table.Method, size=9)
        axes.set_title(STUDIES[name][0], loc="left", size=9.5, weight="bold")
        axes.spines[["left", "top", "right"]].set_visible(False)
        axes.tick_params(left=False)
    every[-1].set_xlabel("Difference in test accuracy (points), with its 95% interval")
    figure.savefig(FOLDER / "differences.png", metadata={"Software": None})


if __name__ == "__main__":
    main()
