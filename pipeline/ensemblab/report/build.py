"""From a study's runs to reports/."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ensemblab.analysis.doubts import find_doubts
from ensemblab.analysis.findings import Findings, analyse
from ensemblab.analysis.results import as_frame, diverged_rows
from ensemblab.analysis.tuning import trials_frame
from ensemblab.config.specs import Plan
from ensemblab.report.dvc_files import write_curves, write_metrics, write_summary
from ensemblab.report.figures.activations import activation_charts
from ensemblab.report.figures.canvas import Chart, house_style, save
from ensemblab.report.figures.errors import error_charts
from ensemblab.report.figures.evidence import forest_charts, reliability_charts
from ensemblab.report.figures.frontier import frontier_charts
from ensemblab.report.figures.heads import head_charts
from ensemblab.report.figures.maps import map_charts
from ensemblab.report.figures.robustness import coverage_charts, severity_charts
from ensemblab.report.figures.training import training_charts
from ensemblab.report.figures.tuning import tuning_charts
from ensemblab.report.names import glossary
from ensemblab.report.notes import Caveats, find_caveats
from ensemblab.report.page import Picture, render_page
from ensemblab.report.tables.accuracy import accuracy_tables
from ensemblab.report.tables.classes import class_tables, export_table
from ensemblab.report.tables.cost import cost_tables
from ensemblab.report.tables.differences import conclusion_table, difference_tables
from ensemblab.report.tables.formats import write_table
from ensemblab.report.tables.model import Table
from ensemblab.report.tables.published import field_table, published_tables
from ensemblab.report.tables.robustness import abstaining_table, latency_table, shift_tables, unfamiliar_tables
from ensemblab.report.tables.summary import summary_table
from ensemblab.report.tables.tuning import tuning_table
from ensemblab.report.tables.uncertainty import uncertainty_tables
from ensemblab.report.wording import tuning_note
from ensemblab.study import Study

FOLDERS = ("tables", "figures", "curves", "metrics")


def build_report(study: Study, plan: Plan) -> None:
    """Replace the report, and nothing else in reports/. The same runs give the same bytes.

    It is built aside and moved in, so a failure leaves no mixture of old and new.
    """
    findings = analyse(study, plan)
    scratch = study.reports / ".building"
    shutil.rmtree(scratch, ignore_errors=True)  # left by a report that was killed
    try:
        _write(study, findings, scratch)
        for name in FOLDERS:
            shutil.rmtree(study.reports / name, ignore_errors=True)
        for path in list(scratch.iterdir()):
            path.replace(study.reports / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write(study: Study, findings: Findings, folder: Path) -> None:
    for name in FOLDERS:
        (folder / name).mkdir(parents=True)
    rows = as_frame(findings.results, diverged_rows(findings.plan, findings.runs))
    rows.to_csv(folder / "runs.csv", index=False, lineterminator="\n")
    trials_frame(findings.tuning).to_csv(folder / "tuning.csv", index=False, lineterminator="\n")
    write_summary(findings, folder / "summary.json")
    write_metrics(findings, folder / "metrics")
    write_curves(findings, folder / "curves")
    caveats = replace(
        find_caveats(study, findings), experiment=os.environ.get("DVC_EXP_NAME", ""), doubts=find_doubts(findings)
    )
    with house_style():
        sections = {
            title: [_publish(item, caveats, folder) for item in items if isinstance(item, Chart) or item.rows]
            for title, items in _contents(study, findings, caveats).items()
        }
    arms = findings.every_arm
    page = render_page(findings, caveats.notes(arms, timed=True), sections, caveats.scope(arms))
    (folder / "index.html").write_bytes(page.encode())


def _contents(study: Study, findings: Findings, caveats: Caveats) -> dict[str, Iterator[Table | Chart]]:
    """The page's sections in order. Figures are drawn one at a time, as they are asked for."""
    return {
        "Results": chain(
            [summary_table(findings)],
            accuracy_tables(findings),
            forest_charts(findings),
            [conclusion_table(findings)],
            difference_tables(findings),
        ),
        "Beside the papers": chain(published_tables(findings), [field_table(findings)]),
        "Tuning": chain([tuning_table(findings)], tuning_charts(findings)),
        "Shift": chain(severity_charts(findings), shift_tables(findings)),
        "Unfamiliar images": unfamiliar_tables(findings),
        "Abstaining": chain(coverage_charts(findings), [abstaining_table(findings)]),
        "Cost": chain(frontier_charts(findings), cost_tables(findings), [latency_table(findings)]),
        "Training": chain(
            training_charts(findings), head_charts(findings), activation_charts(findings), map_charts(findings)
        ),
        "Calibration and diversity": chain(uncertainty_tables(findings), reliability_charts(findings)),
        "Export and classes": chain(
            [export_table(findings)], error_charts(study, findings, caveats.abouts), class_tables(findings)
        ),
    }


def _publish(item: Table | Chart, caveats: Caveats, folder: Path) -> Table | Picture:
    """Write the item's files, with its notes, and return it as the page shows it."""
    caption = item.caption + glossary(item.arms)
    tuning = [note] if item.judges and (note := tuning_note(caveats.plan)) else []
    if isinstance(item, Table):
        table = replace(item, caption=caption, notes=caveats.notes(item.arms, item.timed) + tuning)
        write_table(table, folder / "tables")
        return table
    save(item, folder / "figures", caveats.scope(item.arms) + tuning)
    png = (folder / "figures" / f"{item.name}.png").read_bytes()
    return Picture(item.name, item.title, caption, png, round(105 * item.figure.get_figwidth()))
