"""Run git and DVC's commands, with plain errors."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ensemblab.errors import UserError

STAND_IN = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "ensemblab"), ("EMAIL", "ensemblab@localhost"))
}


def dvc_command(folder: Path, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """With the environment in which its stages run this very Python."""
    if not (folder / ".dvc").is_dir():
        raise UserError(f"{folder} has no .dvc folder, so it is not a study. Make one: ensemblab init DIR")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return [sys.executable, "-P", "-m", "dvc", *arguments], {**os.environ, "PATH": path}


def dvc(folder: Path, *arguments: str, **variables: str) -> str:
    command, environment = dvc_command(folder, *arguments)
    done = subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"dvc {arguments[0]} failed: {done.stderr.strip().removeprefix('ERROR: ')}")
    return done.stdout


@dataclass(frozen=True)
class Git:
    """Runs git in `folder`, with `variables` on top of the environment."""

    folder: Path
    variables: dict[str, str]

    def __call__(self, *arguments: str, feed: str = "") -> str:
        done = subprocess.run(
            ["git", *arguments],
            cwd=self.folder,
            env={**os.environ, **self.variables},
            input=os.fsencode(feed),
            capture_output=True,
            start_new_session=True,  # out of Ctrl-C's reach
            check=False,
        )
        if done.returncode:
            raise UserError(f"git {arguments[0]} failed: {os.fsdecode(done.stderr).strip()}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def tree(self, wanted: Callable[[PurePosixPath], bool]) -> str:
        """The tree of the tracked files as they are now, and of the `wanted` ones among the untracked."""
        self("add", "--update")
        untracked = self("ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
        self(
            "update-index",
            "--add",
            "-z",
            "--stdin",
            feed="".join(f"{p}\0" for p in untracked if wanted(PurePosixPath(p))),
        )
        return self("write-tree")

    def with_identity(self) -> "Git":
        """Where the user has no git identity, commits are ensemblab's."""
        try:
            self("var", "GIT_AUTHOR_IDENT")
            self("var", "GIT_COMMITTER_IDENT")
        except UserError:
            return Git(self.folder, self.variables | STAND_IN)
        return self
