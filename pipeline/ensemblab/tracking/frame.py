"""Make the report's links work where MLflow shows it: in a sandboxed frame, with no address of its own."""

import html
import json
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ensemblab.tracking.store import Store, server_address

MARK = "<!-- added for MLflow's frame -->"
READABLE = (".csv", ".json", ".md", ".tex")


def linked_files(page: str, reports: Path) -> dict[str, Path]:
    """The files of the report that the page links to, by their paths within it."""
    names = (unquote(html.unescape(target)) for target in re.findall(r'<a\b[^>]*\shref="([^"#:]+)"', page))
    inside = (name for name in names if (reports / name).resolve().is_relative_to(reports.resolve()))
    return {name: reports / name for name in inside if (reports / name).is_file()}


def script(store: Store, run_id: str, runs: Mapping[str, str], files: Mapping[str, Path]) -> str:
    """`runs` maps names to MLflow's ids. The frame may fetch no text, so that of the `files` comes along."""
    address = server_address() or ""
    facts = {
        "prefix": urlsplit(address).path.rstrip("/") if address.startswith("http") else "",
        "experiment": store.experiment_id,
        "report": run_id,
        "runs": dict(runs),
        "files": {
            name: file.read_text(encoding="utf-8-sig", errors="replace") if file.suffix in READABLE else None
            for name, file in files.items()
        },
    }
    data = json.dumps(facts).replace("<", "\\u003c")
    code = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    return f"{MARK}\n<script>\n{{\nconst mlflow = {data};\n{code}}}\n</script>\n"


def without_script(page: str) -> str:
    return page.partition(MARK)[0]
