"""What a study's folder holds now: its planned runs, and its report."""

import csv
import hashlib
from contextlib import suppress
from pathlib import Path

from ensemblab.config.plan import read_plan
from ensemblab.errors import UserError
from ensemblab.runs.folder import read_run
from ensemblab.study import Study


def planned_uids(study: Study) -> dict[str, str | None] | None:
    """Each planned job's uid, or None while its folder holds no run. None in all if there is no plan."""
    try:
        jobs = read_plan(study).jobs
    except (UserError, ValueError):
        return None
    return {job.name: stored_uid(study, job.name) for job in jobs}


def stored_uid(study: Study, name: str) -> str | None:
    with suppress(UserError, FileNotFoundError):  # DVC may be replacing it
        return read_run(study.run(name)).record.uid
    return None


def known_uids(study: Study) -> set[str]:
    trained = filter(None, (planned_uids(study) or {}).values())
    return {*trained, *(row["uid"] for row in report_rows(study.reports))}


def report_rows(reports: Path) -> list[dict[str, str]]:
    if not (reports / "runs.csv").exists():
        return []
    with (reports / "runs.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    if any(not row.get("uid") or not row.get("run") for row in rows):
        raise UserError(f"{reports / 'runs.csv'} is not as the report wrote it. Run `dvc repro`.")
    return rows


def report_files(reports: Path) -> list[Path]:
    """Empty if there is no report. A clone has the tables but not index.html, which comes with the runs."""
    files = [reports / name for name in ("index.html", "runs.csv", "summary.json")]
    if not all(file.exists() for file in files):
        return []
    inner = (path for folder in ("tables", "figures") for path in (reports / folder).rglob("*"))
    files += [path for path in [reports / "tuning.csv"] if path.exists()]
    return files + sorted(path for path in inner if path.is_file())


def digest(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:32]
