"""A folder that is written whole, or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ensemblab.errors import DISK_FULL, UserError, explain

DRAFT = ".unfinished-export-"  # only a killed process leaves one behind


def require_vacant(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and all(path.name.startswith(DRAFT) for path in folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Name a new one.")


@contextmanager
def drafted(folder: Path, last: str) -> Iterator[Path]:
    """Yield a scratch folder whose contents move to `folder`, ending with `last`.

    It lies inside `folder`, which may be a mounted volume, or the working folder.
    """
    try:
        with ExitStack() as undo:
            for new in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
                new.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, new)
            for abandoned in folder.glob(f"{DRAFT}*"):
                shutil.rmtree(abandoned)
            with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder, ignore_cleanup_errors=True) as scratch:
                yield Path(scratch)
                require_vacant(folder)
                with ExitStack() as move_back:
                    for path in sorted(Path(scratch).iterdir(), key=lambda path: path.name == last):
                        move_back.callback(path.rename(folder / path.name).rename, path)
                    move_back.pop_all()
    except Exception as error:
        if explain(error) == DISK_FULL:
            raise UserError(
                f"The disk is full, so nothing was exported to {folder}. "
                "Free some space, there and in the temporary folder, or name a folder on another disk."
            ) from error
        if isinstance(error, OSError):
            raise UserError(f"Nothing was exported to {folder}: {error}") from error
        raise


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
