"""A study's files: the user's own, and the few that ensemblab writes and upgrades."""

import hashlib
import re
import shutil
from pathlib import Path

from ensemblab import __version__
from ensemblab.commands import Git
from ensemblab.errors import UserError
from ensemblab.study import Study

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the template inside the package. In a checkout, the repository's root is the template.
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent.parent
FILES = (  # written once, and the user's from then on
    ".dvcignore",
    ".gitignore",
    ".gitattributes",
    ".dvc/config",
    ".dvc/.gitignore",
    "networks/README.md",
    "methods/README.md",
)


def presets() -> dict[str, Path]:
    found = sorted((PACKAGE / "studies" / "presets").glob("*.yaml"))
    return {"default": TEMPLATE / "params.yaml", **{path.stem: path for path in found}}


def managed_files() -> dict[str, bytes]:
    """The stages and dvc.yaml. Where the repository's depends on the package's source, a study's depends on its pin."""
    pipeline = (TEMPLATE / "dvc.yaml").read_bytes().replace(b"- pipeline/ensemblab\n", b"- ensemblab.lock\n")
    stages = {f"stages/{path.name}": path.read_bytes() for path in sorted((TEMPLATE / "stages").glob("*.py"))}
    return stages | {"dvc.yaml": re.sub(rb" *- pipeline/.*\n", b"", pipeline)}


def text_digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def install_files(study: Study) -> None:
    from ensemblab.config.numerics import Numerics, Pin
    from ensemblab.files import write_if_changed

    files = {name: (TEMPLATE / name).read_bytes() for name in FILES if not (study.root / name).exists()}
    for name, content in (files | managed_files()).items():
        write_if_changed(study.root / name, content)
    digests = {name: text_digest(content) for name, content in managed_files().items()}
    pin = Pin(version=__version__, revisions=Numerics.cached(study).released(), files=digests)
    write_if_changed(study.pin, f"{pin.model_dump_json(indent=1)}\n".encode())


def require_room(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Name a new one.")
    if not shutil.which("git"):
        raise UserError("A study is a git repository, and git is not installed.")


def create_study(folder: Path, params: str) -> None:
    """`params` is the text of its params.yaml. The folder must be new or empty."""
    require_room(folder)
    install_files(study := Study.at(folder))
    study.params.write_text(params, encoding="utf-8")
    git = Git(folder, {})
    try:
        git("init", "--quiet")
        git("add", "--all")
        git.with_identity()("commit", "--quiet", "--message", "Start the study")  # experiments branch from a commit
    except UserError as error:
        raise UserError(f"The study is in {folder}, but is not committed: {error}") from error
