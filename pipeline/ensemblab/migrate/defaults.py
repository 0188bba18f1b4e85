"""What an upgrade writes into an earlier version's params.yaml, so that it still means what it meant."""

from collections.abc import Callable, Iterator
from typing import Any

from ruamel.yaml.comments import CommentedMap

from ensemblab.config.pin import read_pin
from ensemblab.config.plan import read_written_plan
from ensemblab.plan.editing import as_text, editable
from ensemblab.study import Study


def _tried_points(params: Any, study: Study) -> Iterator[str]:
    """Before 0.3 an arm's trials were a fixed list."""
    searches = read_written_plan(study).searches if (study.plan / "plan.json").exists() else []
    if searches and params.get("tuning", {}).get("trials") and "points" not in params["tuning"]:
        params["tuning"]["points"] = {search.arm: list(map(_on_one_line, search.points[1:])) for search in searches}
        yield "tuning.points: the trials that have run, so that their winners stand"


def _on_one_line(values: dict[str, Any]) -> CommentedMap:
    (mapping := CommentedMap(values)).fa.set_flow_style()
    return mapping


# Each changes `params` in place, says what it wrote, and does nothing the second time.
STEPS: list[Callable[[Any, Study], Iterator[str]]] = [_tried_points]


def predates_0_3(study: Study) -> bool:
    """A checkout of this repository has no pin, so its last plan tells."""
    if pin := read_pin(study):
        return pin.version.startswith("0.2.")
    return not study.is_checkout or ((study.plan / "plan.json").exists() and read_written_plan(study).format < 3)


def migrated_params(study: Study) -> tuple[str, list[str]]:
    """The text of params.yaml, and a line for each key that has been added to it."""
    params = editable(study.params)
    added = [line for step in STEPS for line in step(params, study)] if predates_0_3(study) else []
    return as_text(params), added
