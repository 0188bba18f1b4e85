"""Make a study that carries its own copy of the code, ready for `dvc repro` and `dvc exp run`."""

import shutil
from pathlib import Path

from ensemblab.errors import UserError
from ensemblab.runner.git import Git

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the template inside the package. In a checkout, the repository's root is the template.
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent.parent
FILES = (
    "dvc.yaml",
    ".dvcignore",
    ".gitignore",
    ".gitattributes",
    ".dvc/config",
    ".dvc/.gitignore",
    "networks/README.md",
)


def presets() -> dict[str, Path]:
    found = sorted((PACKAGE / "config" / "presets").glob("*.yaml"))
    return {"default": TEMPLATE / "params.yaml", **{path.stem: path for path in found}}


def create_study(folder: Path, params: str) -> None:
    """`params` is the text of its params.yaml. The folder must be new or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Name a new one.")
    if not shutil.which("git"):
        raise UserError("A study is a git repository, and git is not installed.")
    clutter = shutil.ignore_patterns("__pycache__", "template")
    shutil.copytree(PACKAGE, folder / "pipeline" / "ensemblab", ignore=clutter)
    shutil.copytree(TEMPLATE / "stages", folder / "stages", ignore=clutter)
    for name in FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(TEMPLATE / name, folder / name)
    (folder / "params.yaml").write_text(params, encoding="utf-8")
    git = Git(folder, {})
    try:
        git("init", "--quiet")
        git("add", "--all")
        git.with_identity()("commit", "--quiet", "--message", "Start the study")  # experiments branch from a commit
    except UserError as error:
        raise UserError(f"The study is in {folder}, but is not committed: {error}") from error
