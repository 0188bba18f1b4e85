"""From a study's runs to reports/."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ensemblab.analysis.comparisons import LOOKS, looks_text
from ensemblab.analysis.findings import Findings, analyse
from ensemblab.config.specs import Plan
from ensemblab.report.dvc_files import write_curves, write_metrics
from ensemblab.report.figures import curves, images, points
from ensemblab.report.figures.canvas import Chart, house_style, save
from ensemblab.report.frames import StudyResults
from ensemblab.report.labels import write_labels
from ensemblab.report.notes import caveats, scope
from ensemblab.report.page import render_page
from ensemblab.report.tables import scores
from ensemblab.report.tables.differences import difference_table
from ensemblab.report.tables.formats import write_table
from ensemblab.report.tables.model import Table
from ensemblab.report.tables.published import published_tables
from ensemblab.report.wording import SCORES
from ensemblab.study import Study

FOLDERS = ("tables", "figures", "curves", "metrics")


def build_report(study: Study, plan: Plan) -> None:
    """Replace the report, and nothing else in reports/. The same runs give the same bytes.

    It is built aside and moved in, so a failure leaves no mixture of old and new.
    """
    findings, scratch = analyse(study, plan), study.reports / ".building"
    shutil.rmtree(scratch, ignore_errors=True)  # left by a report that was killed
    try:
        _write(findings, scratch)
        for name in FOLDERS:
            shutil.rmtree(study.reports / name, ignore_errors=True)
        for path in list(scratch.iterdir()):
            path.replace(study.reports / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write(findings: Findings, folder: Path) -> None:
    for name in FOLDERS:
        (folder / name).mkdir(parents=True)
    for name in ("runs", "comparisons", "tuning"):
        getattr(StudyResults(findings), name).to_csv(folder / f"{name}.csv", index=False, lineterminator="\n")
    (folder / LOOKS).write_bytes(looks_text(findings.looks).encode())
    write_metrics(findings, folder)
    write_labels(findings, folder)
    write_curves(findings, folder / "curves")
    with house_style():
        contents = [
            (section, place, _publish(findings, item, folder))
            for section, place, items in contents_of(findings)
            for item in items
            if isinstance(item, Chart) or item.rows
        ]
    (folder / "index.html").write_bytes(render_page(findings, contents).encode())


def contents_of(findings: Findings) -> Iterator[tuple[str, str, Iterable[Table | Chart]]]:
    """Each section's tables and figures, and whether the page has them open, folded, or only among its files."""
    plan, recommended = findings.plan, {choice.arm for choice in findings.choices if choice.chosen}
    main = difference_table(findings, "differences", f"test {SCORES[plan.score]} (points)", findings.comparisons)
    yield "", "file", chain(points.forest_charts(findings), [main], scores.file_tables(findings))
    yield "Scores", "open", chain([scores.summary_table(findings)], published_tables(findings))
    yield "Scores", "folded", [difference_table(findings, "differences_nll", "test NLL", findings.nll_comparisons)]
    for table in scores.paper_tables(findings):  # with one setting, it would repeat a column of the summary
        yield "Scores", "folded" if len({arm.setting for arm in table.arms}) > 1 else "file", [table]
    yield "Mistakes", "open", images.error_charts(findings)
    for chart in images.map_charts(findings):
        yield "Mistakes", "open" if chart.arms[0] in recommended else "file", [chart]
    yield "Training", "open", curves.training_charts(findings)
    yield "Training", "folded", chain([scores.tuning_table(findings)], points.tuning_charts(findings))
    yield "Training", "folded", chain(curves.head_charts(findings), points.activation_charts(findings))
    yield "Cost", "folded", chain(points.frontier_charts(findings), [scores.parameter_table(findings)])
    yield "", "file", chain(scores.time_tables(findings), scores.recall_tables(findings))
    yield "Confidence", "folded", chain(scores.uncertainty_tables(findings), curves.reliability_charts(findings))
    yield "Other images", "folded", chain(scores.robustness_tables(findings), curves.robustness_charts(findings))
    judged = {"shift_accuracy": "accuracy under corruption (points)", "shift_nll": "NLL under corruption"}
    for name in plan.evaluate.shifted:
        judged[f"shifted_accuracy.{name}"] = f"accuracy on {plan.labels[f'dataset/{name}']} (points)"
    for score, what in (judged | {"ood_auroc": "AUROC for unfamiliar images"}).items():
        table = difference_table(findings, f"differences_{score}", what, findings.compare(score))
        yield "Other images", "folded", [table]


def _publish(findings: Findings, item: Table | Chart, folder: Path) -> Table | Chart:
    """Write the item's files, with the notes that bear on it, and return it as the page shows it."""
    notes = [*scope(findings, item.arms), *item.notes]
    if isinstance(item, Table):
        write_table(replace(item, notes=[*notes, *caveats(findings, item.arms)]), folder / "tables")
        return item
    return replace(item, tiles=save(item, folder / "figures", notes))
