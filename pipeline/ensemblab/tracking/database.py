"""The database behind a store that is no server: make it, follow the study when it moves, and say what ails it."""

import re
import shlex
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from ensemblab.errors import UserError
from ensemblab.runs.files import atomic

FILE, ARTIFACTS = "mlflow.db", "mlartifacts"
# Each table that holds an artifact folder in full, with the column. MLflow's API can change none of them.
LOCATIONS = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}


def address_of(file: Path) -> str:
    return f"sqlite:///{quote(bytes(file))}"


def create_database(file: Path) -> None:
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import NullPool, create_engine, event

    with atomic(file) as scratch:  # half a schema would be useless for good
        scratch.unlink(missing_ok=True)
        engine = create_engine(address_of(scratch), poolclass=NullPool)
        # Dozens of migrations each wait for the disk otherwise. The finished file is synced once.
        event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF"))
        _initialize_tables(engine)


def relocate(address: str, home: Path, shared: bool) -> int:
    """Point a moved or copied study's experiments at its own artifacts. Returns how many pointed elsewhere.

    In a database `shared` with other studies, an experiment is this one's only if its artifacts came along.
    """
    from sqlalchemy import NullPool, create_engine, text

    here, moved = home / ARTIFACTS, 0
    with create_engine(address, poolclass=NullPool).begin() as database:
        experiments = database.execute(text("SELECT experiment_id, name, artifact_location FROM experiments")).all()
        taken = {name for _, name, _ in experiments}
        for experiment, name, location in experiments:
            there = Path(unquote(urlsplit(location).path))
            if not location.startswith("file:") or there.name != ARTIFACTS or location == here.as_uri():
                continue
            values = {"id": experiment, "old": location, "new": here.as_uri(), "name": home.name}
            runs = database.scalars(text("SELECT run_uuid FROM runs WHERE experiment_id = :id"), values).all()
            if shared and not any((here / run).is_dir() for run in runs):
                continue
            for run in runs:  # earlier releases went on writing to the old folder
                if (there / run).is_dir() and not (here / run).exists():
                    shutil.copytree(there / run, here / run)
            for table, column in LOCATIONS.items():
                change = f"UPDATE {table} SET {column} = REPLACE({column}, :old, :new) WHERE experiment_id = :id"
                database.execute(text(change), values)
            if name == there.parent.name and home.name not in taken:
                database.execute(text("UPDATE experiments SET name = :name WHERE experiment_id = :id"), values)
                taken.add(home.name)
            moved += 1
    return moved


@contextmanager
def diagnosing(file: Path | None) -> Iterator[None]:
    """Where a failure is the fault of the SQLite `file`, give the remedy in place of the SQL."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if file and file.is_file() and (remedy := _remedy(file, error)):
            raise UserError(remedy) from error
        raise


def _remedy(file: Path, error: Exception) -> str | None:
    from mlflow.store.db.utils import _get_alembic_config, _get_latest_schema_revision

    rebuild = "move it aside, and `ensemblab sync` makes a new one from the run folders and sweeps."
    damaged = f"{file} is damaged. Restore a backup, or {rebuild}"
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as database:
            if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                return damaged
            (version,) = database.execute("SELECT max(version_num) FROM alembic_version").fetchone()
    except sqlite3.DatabaseError as failure:
        return damaged if failure.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR") else None
    if version == _get_latest_schema_revision():
        return damaged if re.search("no such (table|column)|no column named", str(error)) else None

    from alembic.script import ScriptDirectory

    if version in {step.revision for step in ScriptDirectory.from_config(_get_alembic_config("")).walk_revisions()}:
        command = shlex.join(["mlflow", "db", "upgrade", address_of(file)])
        return f"{file} is from an older MLflow. Keep a copy, and run `{command}`. Or {rebuild}"
    return f"{file} is from a later MLflow. Upgrade MLflow, or {rebuild}" if version else damaged
