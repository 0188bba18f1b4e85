"""index.html: the whole report in one file that needs no network and no script."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ensemblab.analysis.findings import Findings
from ensemblab.report.answer import answer
from ensemblab.report.tables.formats import with_headings
from ensemblab.report.tables.model import Table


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


def render_page(findings: Findings, notes: Sequence[str], sections: Mapping[str, Sequence[Table | Picture]]) -> str:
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
        notes=notes,
        sections={title: items for title, items in sections.items() if items},
        with_headings=with_headings,
    )
