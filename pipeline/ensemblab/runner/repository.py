"""Open a study as a DVC repository, quietly and with plain errors."""

import logging
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.repo.reproduce import get_active_graph, plan_repro

from ensemblab.errors import UserError

WITHOUT_GIT = {"core": {"no_scm": True}}
LINKS = "reflink,hardlink,copy"


@dataclass(frozen=True)
class Sharing:
    """What the copies of a study have in common: its `cache`, so that they take no room for what they share,
    and DVC's memory of `hashes`, so that a user's images are not read again for each.
    """

    cache: str
    hashes: str


@contextmanager
def inside(root: Path) -> Iterator[None]:
    """Every call into DVC goes in this block: DVC names stages and paths from the working folder."""
    try:
        with chdir(root):
            yield
    except DvcException as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise UserError(f"DVC: {error}{cause}") from error


def open_repository(root: Path, sharing: Sharing | None = None) -> Any:
    """`sharing` is for a copy. A folder that git does not know, such as a ZIP download, opens too."""
    if not (root / ".dvc").is_dir():
        raise UserError(f"{root} has no .dvc folder, so it is not a study. Make one: ensemblab init DIR")
    for name in ("dvc", "dvc_data", "dvc_objects"):
        logging.getLogger(name).setLevel(logging.ERROR)  # this turns its progress bars off too
    with inside(root):
        if sharing:
            copy = type("Copy", (Repo,), {"site_cache_dir": sharing.hashes})  # DVC has no setting for it
            return copy(str(root), config={**WITHOUT_GIT, "cache": {"dir": sharing.cache, "type": LINKS}})
        in_git = any((folder / ".git").exists() for folder in (root, *root.parents))
        return Repo(str(root), config=None if in_git else WITHOUT_GIT)


def stages_in_order(repo: Any) -> dict[Any, list[Any]]:
    """The stages that `dvc repro` visits, in its order, each with the stages whose outputs it reads."""
    graph = get_active_graph(repo.index.graph)
    wanted = [stage for stage in graph if stage.relpath == "dvc.yaml"]
    return {stage: list(graph.successors(stage)) for stage in plan_repro(graph, wanted)}
