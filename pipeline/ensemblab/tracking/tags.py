"""The tags that MLflow's runs get, and the rule that one which a user has changed is never written again."""

import json
import re
import zlib
from collections.abc import Mapping

UID = "ensemblab.uid"
NAME = "ensemblab.name"  # what the run is called while it is the study's current one
SOURCES = "ensemblab.source_uids"  # of a run that averages other runs' predictions
TEACHER = "ensemblab.teacher_uid"
EXPERIMENTS = "ensemblab.experiments"  # of a report: every DVC experiment that gave it
WRITTEN = "mlflow.ensemblab.written"  # a checksum of each value that we wrote. MLflow's pages hide this prefix
TITLE, NOTE, PARENT, VIEW = "mlflow.runName", "mlflow.note.content", "mlflow.parentRunId", "mlflow.sharedViewState."
SWEEP, SHARED = "sweep.", "shared"  # `sweep.NAME` is the experiment of the point that used the run, or `shared`
ROLES = ("current", "tuning", "sweep", "experiment", "superseded")
START, END = "<!-- ensemblab -->", "<!-- end of ensemblab"
# Format 2 kept no checksum of its part of a description, so these tell its paragraphs from a user's. @ is links.
FORMAT_2 = (
    r"This is the study's current \w+\.",
    r"\*\*This is not the study's current \w+\.\*\* It (belongs to @|is from a DVC experiment|has been superseded)\."
    r"( The study's is @\.)?",
    r"\*\*This is a run of tuning, and no result\.\*\* It never saw the test images\.",
    r"(Read it: @\. The study's|It was not trained, but averages the predictions of|Its own runs:|A point of) @\.",
    r"Its teacher is @, whose recipe is in the `teacher\.` parameters\.",
    r"Its loss stopped being finite, so it has no result\.",
    r"(Tuning chose @, on validation images, from|No point has a rank\. @ says why\.) @\.",
    r"The best point on validation data is @\. To adopt it, with its results:",
    r"```\ndvc exp apply \S+\n```|@ says whether its lead may be chance\. @\.",
)


def allowed_changes(had: Mapping[str, str], wanted: Mapping[str, str | None]) -> dict[str, str | None]:
    """What to write so that the tags become `wanted`, apart from those that a user has edited. None deletes a tag."""
    written, changes = json.loads(had.get(WRITTEN, "{}")), dict[str, str | None]()
    for key, value in wanted.items():
        now = had.get(key)
        # Earlier releases kept no checksums, and rewrote these at every sync.
        was_ours = key in (TITLE, PARENT, "rank") or key.startswith((SWEEP, VIEW)) or (key == "role" and now in ROLES)
        if key == NOTE:
            changes[key], written[key] = _merged(now or "", value or "", key in written) or now, ""
        elif key.startswith("ensemblab."):
            changes[key] = value
        elif now == value or (written[key] == _checksum(now) if key in written else now is None or was_ours):
            changes[key], written[key] = value, _checksum(value)
    changes[WRITTEN] = json.dumps(written, sort_keys=True)
    return {key: value for key, value in changes.items() if value != had.get(key)}


def _merged(note: str, text: str, written_before: bool) -> str | None:
    """Our part of a description ends with its checksum. An edited part stays, and a newer one goes below it."""
    ours = f"{START}\n\n{text}\n\n{END} {_checksum(text)} -->"
    last = re.fullmatch(rf"(?s)(.*){START}(.*){END} (\w+) -->(.*)", note)
    if last[3] == _checksum(text) if last else written_before:
        return None
    if last and last[3] == _checksum(last[2].strip()):
        merged = last[1] + ours + last[4]
    else:
        merged = (re.sub(f"(?s){START}(.*?){END} -->", _typed_by_user, note) + f"\n\n{ours}").lstrip("\n")
    return merged if len(merged) <= 8000 else None  # MLflow would cut off the rest


def _typed_by_user(part: re.Match[str]) -> str:
    ours = "|".join(FORMAT_2).replace("@", r"(\[[^\]]*\]\(#/experiments/[^)]+\)(, )?)*(and \d+ more)?")
    return "\n\n".join(each for each in part[1].strip().split("\n\n") if not re.fullmatch(ours, each))


def _checksum(value: str | None) -> str:
    return "" if value is None else f"{zlib.crc32(value.encode()):08x}"
