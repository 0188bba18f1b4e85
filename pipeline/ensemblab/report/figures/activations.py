"""Fig. 2 of the STE paper: the members' activations before they are averaged."""

from collections.abc import Iterator

import numpy as np

from ensemblab.analysis.findings import Findings
from ensemblab.analysis.metrics import Floats
from ensemblab.report.figures.canvas import Chart, colour, fitted, panels

UNITS = 20


def activation_charts(findings: Findings) -> Iterator[Chart]:
    arrays = {
        arm: arm.results[0].runs[0].array("activations") for arm in findings.plain if arm.job.code.startswith("ste:")
    }
    found = {arm: array.astype(np.float64) for arm, array in arrays.items() if array is not None and len(array) > 1}
    if not found:
        return
    figure, axes = panels(len(found), across=2, size=(4.6, 2.5))
    for panel, (arm, activations) in zip(axes, found.items(), strict=True):
        shown = activations[:, 0, :UNITS]
        units = np.arange(1, shown.shape[1] + 1)
        panel.plot(np.tile(units, len(shown)), shown.ravel(), "o", color=colour(arm.info.id), markersize=3, alpha=0.7)
        panel.plot(units, shown.mean(axis=0), "_", color="black", markersize=9)
        title = f"{fitted(arm.setting.label, 60, 1)}\n{arm.label}: r = {member_correlation(activations):.2f}"
        panel.set(title=title, xlabel="Unit of the first STE layer", ylabel="Activation before averaging")
        panel.set_xticks(units[::2])
    caption = (
        f"One image and seed {findings.plan.seeds[0]}, without noise: a dot for each member, a dash for their mean. "
        "r is the correlation of two members over all saved images and units, averaged over pairs. "
        "As in the STE paper's Fig. 2."
    )
    yield Chart("ste_activations", "The members of an STE layer", caption, figure, list(found))


def member_correlation(activations: Floats) -> float:
    """Pearson's r, averaged over pairs of members. `activations` is (members, n, units)."""
    with np.errstate(invalid="ignore", divide="ignore"):
        matrix = np.asarray(np.corrcoef(activations.reshape(len(activations), -1)))
    return float(matrix[np.triu_indices(len(activations), 1)].mean())
