"""The description on a run's page, in Markdown. What a person wrote there stays."""

import html
import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ensemblab.tracking.store import Store
from ensemblab.tracking.views import run_link, view_link

if TYPE_CHECKING:
    from mlflow.entities import Run

NOTE = "mlflow.note.content"
START, END = "<!-- ensemblab -->", "<!-- end of ensemblab -->"
LINKS = 20  # a tag holds 8,000 characters


def merged(note: str, paragraphs: Sequence[str]) -> str:
    theirs = re.sub(f"(?s){START}.*?{END}", "", note).strip()
    return "\n\n".join(filter(None, [theirs, START, *paragraphs, END]))


def text(words: str) -> str:
    return re.sub(r"[\\`*_\[\]~|$:]", lambda found: f"&#{ord(found[0])};", html.escape(" ".join(words.split())))


def link(store: Store, run: "Run", words: str, file: str | None = None) -> str:
    return f"[{text(words)}]({run_link(store, run.info.run_id, file)})"


def links(store: Store, runs: Sequence[tuple["Run", str]]) -> str:
    more = [f"and {len(runs) - LINKS} more"] * (len(runs) > LINKS)
    return ", ".join([*(link(store, run, name) for run, name in runs[:LINKS]), *more])


def study_links(store: Store) -> str:
    views = {"runs": "current runs", "accuracy": "accuracy by method", "kl": "KL curves"}
    return "The study's " + ", ".join(f"[{words}]({view_link(store, view)})" for view, words in views.items()) + "."


def verdict(store: Store, sweep: "Run", name: str, points: Sequence["Run"]) -> list[str]:
    """For a sweep's page: its best point, and the command that adopts it."""
    table = link(store, sweep, "The table", "table.md")
    runs = f"[All the runs]({view_link(store, f'sweep-{name}')})."
    best = next((point for point in points if point.data.tags.get("rank") == "1"), None)
    if best is None:
        return [f"No point has a rank. {table} says why. {runs}"]
    label = " ".join(map("=".join, best.data.params.items()))
    command = shlex.join(["dvc", "exp", "apply", best.data.tags["dvc_experiment"]])
    return [
        f"The best point on validation data is {link(store, best, label)}. To adopt it, with its results:",
        f"```\n{command}\n```",
        f"{table} says whether its lead may be chance. {runs}",
    ]
