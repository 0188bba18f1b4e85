"""index.html: the whole report in one file that needs no network and no script, with links to the files beside it."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.statistics import UNCLEAR
from ensemblab.report.answer import Answer, answer
from ensemblab.report.tables.formats import with_headings
from ensemblab.report.tables.model import Table
from ensemblab.report.wording import SCORES

OPEN_POINTS = 10  # beyond these, the undecided ones are folded away


@dataclass(frozen=True)
class Picture:
    """A saved figure. `width` is in CSS pixels."""

    name: str
    title: str
    caption: str
    png: bytes
    width: int

    @property
    def address(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def _link(*groups: Sequence[Arm]) -> dict[str, str]:
    """The attributes of a link to the runs of an arm, or of an arm and its baseline. It leads to the first group's."""
    arms = dict.fromkeys(arm for group in groups for arm in group)
    lost = [record.job.name for arm in arms for record in arm.diverged]
    runs = [fold.run for arm in arms for result in arm.results for fold in result.folds or [result]]
    return {
        "href": f"#runs/{'/vs/'.join(arm.name for arm in groups[0])}",
        "title": "; ".join(" against ".join(arm.name for arm in group) for group in groups),
        "data-runs": " ".join([*runs, *lost]),
    }


def _point_groups(found: Answer) -> list[tuple[bool, list[int]]]:
    """Indices of the answer's points, each group with whether it is folded."""
    many = len(found.points) > OPEN_POINTS
    folded = [many and all(c.conclusion == UNCLEAR for c in comparisons) for comparisons in found.evidence]
    return [(kind, [index for index, each in enumerate(folded) if each == kind]) for kind in sorted(set(folded))]


def render_page(
    findings: Findings,
    notes: Sequence[str],
    sections: Mapping[str, Sequence[Table | Picture]],
    scope: Sequence[str] = (),
) -> str:
    """The notes in `scope` stand above the answer, and the others under the advice."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.tests["table"] = lambda item: isinstance(item, Table)
    return environment.get_template("page.html").render(
        findings=findings,
        answer=answer(findings),
        scope=scope,
        notes=[note for note in notes if note not in scope],
        score=SCORES[findings.plan.score].capitalize(),
        link=_link,
        point_groups=_point_groups,
        contests=lambda comparisons: [(c.arm, c.baseline) for c in comparisons],
        sections={title: items for title, items in sections.items() if items},
        with_headings=with_headings,
    )
