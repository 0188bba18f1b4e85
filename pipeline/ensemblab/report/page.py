"""index.html: the whole report in one file that needs no network and no script, with links to the files beside it."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from ensemblab.analysis.arms import grouped
from ensemblab.analysis.findings import Findings
from ensemblab.report import notes
from ensemblab.report.answer import advise, headline
from ensemblab.report.figures.canvas import Chart
from ensemblab.report.tables.differences import entries_of, how_to_read
from ensemblab.report.tables.model import Table
from ensemblab.report.wording import SCORES, joined


def template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["table"] = lambda item: isinstance(item, Table)
    environment.filters["base64"] = lambda png: base64.b64encode(png).decode()
    return environment.get_template(name)


def render_page(findings: Findings, contents: Sequence[tuple[str, str, Table | Chart]]) -> str:
    """`contents` has each table or figure after its section and its place: "open", "folded" or "file"."""
    comparisons, arms = findings.comparisons, findings.every_arm
    methods = grouped((arm for arm in findings.arms if not arm.variant), lambda arm: arm.results[0].method)
    meanings = json.loads(Path(__file__).with_name("methods.json").read_bytes())
    bounds = [0, *(x for c in comparisons for x in c.difference.interval or [c.difference.mean])]
    return template("page.html").render(
        title=findings.plan.title,
        headline=headline(findings),
        score=SCORES[findings.plan.score],
        differences=grouped(((c, entries_of(c)) for c in comparisons), lambda pair: pair[0].arm.setting),
        place=lambda x: f"{3 + 94 * (x - min(bounds)) / (max(bounds) - min(bounds) or 1):.1f}%",
        how_to_read=how_to_read(findings, comparisons),
        advice=list(advise(findings)),
        scope=list(notes.scope(findings, arms)),
        verdict_notes=list(notes.verdict_notes(findings)),
        caveats=[*notes.progress(findings), *notes.caveats(findings, arms)],
        methods={joined(a.label for a in own): meanings[name] for name, own in methods.items() if name in meanings},
        sections=grouped((each for each in contents if each[1] != "file"), lambda each: each[0]),
        files=[item for _, _, item in contents],
    )
