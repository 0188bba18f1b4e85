"""A sweep's points as DVC experiments: each is reproduced in a copy of the study, and ends as a commit under refs/exps.

DVC's own queue takes its copies by stashing and resetting the workspace. Here git works on private index files, so
the workspace and its index are only ever read.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ensemblab.commands import Git, dvc
from ensemblab.errors import UserError, warn
from ensemblab.files import link_file
from ensemblab.schedule.placement import Resources
from ensemblab.study import DATA_OUTPUTS, Study
from ensemblab.sweeps.grid import Point

SOURCE = ("dvc.yaml", "stages", "pipeline", "networks", "methods", "ensemblab.lock")
RESULTS = ("dvc.lock", "reports")


@dataclass(frozen=True)
class FrozenStudy:
    """The study as it was when the sweep began. `prefix` is its folder within the git repository."""

    study: Study
    git_folder: str
    prefix: str
    baseline: str
    tree: str
    source: str
    files: frozenset[PurePosixPath]

    def name(self, point: Point) -> str:
        """The same for the same parameters and source, so that a second sweep finds the first one's experiment."""
        digest = hashlib.sha256(os.fsencode(self.source + point.params)).hexdigest()[:8]
        words = "-".join(f"{key.rpartition('.')[2]}-{value}" for key, value in point.settings.items())
        return f"{re.sub(r'[^A-Za-z0-9_.-]+|[.]{2,}', '_', words)[:60].strip('.-')}-{digest}"


def take_snapshot(study: Study, scratch: Path) -> FrozenStudy:
    git = Git(study.root, {})
    try:
        baseline, git_folder = git("rev-parse", "--verify", "HEAD"), git("rev-parse", "--absolute-git-dir")
    except (UserError, FileNotFoundError) as error:
        raise UserError(
            "A sweep's points are DVC experiments, which branch from a git commit. "
            "Make one: git init && git add --all && git commit --message Start"
        ) from error
    private = Git(study.root, {"GIT_INDEX_FILE": str(scratch / "index")})
    if (index := Path(git_folder) / "index").exists():
        shutil.copy2(index, scratch / "index")
    tree = private.tree(_is_copied)
    source = private("ls-files", "--stage", "--", *SOURCE, "*.dvc")
    files = frozenset(map(PurePosixPath, private("ls-files", "-z").split("\0")[:-1]))
    prefix = git("rev-parse", "--show-prefix")
    added = [str(path) for path in files if path.suffix == ".dvc"]
    status = json.loads(dvc(study.root, "status", "--json", "--", *added)) if added else {}
    for change in (change for changes in status.values() for change in changes if isinstance(change, dict)):
        for path in (path for path, state in change.get("changed outs", {}).items() if state == "modified"):
            raise UserError(f"{path} has changed since `dvc add`, and a sweep would use the old one. Add it again.")
    return FrozenStudy(study, git_folder, prefix, baseline, tree, source, files)


def _is_copied(path: PurePosixPath) -> bool:
    """Even if git does not track it yet."""
    settings = path.suffix == ".dvc" or path.name in (".gitignore", ".gitattributes")
    return settings or path.parts[0] in (*SOURCE, "dvc.lock", ".dvcignore")


def warn_of_untracked_source(study: Study) -> None:
    """DVC's queue copies only what git tracks."""
    with suppress(UserError, FileNotFoundError):  # without git there is no queue
        options = ("-z", "--others", "--exclude-standard")
        if paths := Git(study.root, {})("ls-files", *options, "--", *SOURCE).split("\0")[:-1]:
            add = shlex.join(["git", "add", *(paths if len(paths) < 6 else sorted({p.split("/")[0] for p in paths}))])
            warn(f"A queued experiment cannot see files that git does not track. In {study.root}, run: {add}")


def check_own_data(snapshot: FrozenStudy, points: Sequence[Point]) -> None:
    paths = {PurePosixPath(data.path): data.name for point in points for data in point.plan.datasets if data.path}
    for path, name in paths.items():
        in_dvc = any(PurePosixPath(f"{folder}.dvc") in snapshot.files for folder in (path, *path.parents))
        if not (path.is_absolute() or in_dvc or path in snapshot.files):
            raise UserError(
                f"own_datasets.{name}.path: an experiment runs in a copy of the study, which may lack {path}. "
                "Write the path in full, from /, or track it with `dvc add`."
            )


class Copy:
    """One copy serves the points in turn, so DVC skips what they share and hashes the user's images once."""

    def __init__(self, snapshot: FrozenStudy, scratch: Path) -> None:
        self.snapshot, home, top = snapshot, snapshot.study, scratch / "copy"
        self.study = Study(root := top / snapshot.prefix, home.home)
        (root / ".dvc").mkdir(parents=True)
        places = {"GIT_DIR": snapshot.git_folder, "GIT_WORK_TREE": str(top), "GIT_INDEX_FILE": f"{top}.index"}
        self._git = Git(root, places)
        self._git("read-tree", snapshot.tree)
        Git(top, places)("checkout-index", "--all")
        for config in (".dvc/config", ".dvc/config.local"):
            if (home.root / config).exists():
                shutil.copy(home.root / config, root / config)
        cache = dvc(home.root, "cache", "dir").strip()
        for setting in (("core.no_scm", "true"), ("cache.dir", cache), ("cache.type", "reflink,hardlink,copy")):
            dvc(root, "config", "--local", *setting)
        if added := [str(path) for path in snapshot.files if path.suffix == ".dvc"]:
            dvc(root, "checkout", "--", *added)

    def variables(self, point: Point) -> dict[str, str]:
        return {"DVC_EXP_NAME": self.snapshot.name(point), "DVC_EXP_BASELINE_REV": self.snapshot.baseline}

    def _repro(self, point: Point, asked: Resources, *targets: str) -> None:
        self.study.params.write_text(point.params, encoding="utf-8")
        variables = {"DVC_ROOT": str(self.study.home), "ENSEMBLAB_MIRROR": "off"} | self.variables(point)
        dvc(self.study.root, "repro", *targets, **variables | asked.variables())

    def prepare_data(self, point: Point, folder: Path) -> None:
        """Leave links to the point's prepared data in `folder`."""
        self._repro(point, Resources(), "--", *(stage for data in point.plan.datasets for stage in data.stages))
        for data in point.plan.datasets:
            for part in DATA_OUTPUTS:
                shutil.copytree(self.study.data(data.name) / part, folder / data.name / part, copy_function=link_file)

    def reproduce(self, point: Point, asked: Resources) -> None:
        """Make it an experiment that `dvc exp show` lists and `dvc exp apply` takes.

        A point that ran before starts from its results, and DVC decides whether they still hold.
        """
        git, snapshot, name = self._git, self.snapshot, self.snapshot.name(point)
        git("read-tree", snapshot.tree)
        if earlier := git("for-each-ref", "--format=%(refname)", f"refs/exps/*/*/{name}").split():
            for stale in {*self.study.reports.glob("*/")} - {self.study.reports / "sweeps"}:
                shutil.rmtree(stale)
            kept = git("ls-tree", "--name-only", earlier[0], *RESULTS).split()  # git may be ignoring reports/
            git("restore", "--staged", "--worktree", "--source", earlier[0], "--", *kept, ":(exclude)reports/sweeps")
            dvc(self.study.root, "checkout", "--force", "--allow-missing")
        self._repro(point, asked)
        tree = git.tree(lambda path: path.parts[0] in ("params.yaml", "splits", *RESULTS))
        ref = _ref(snapshot.baseline, name)
        if ref not in earlier or git("rev-parse", f"{ref}^{{tree}}") != tree:
            _point_at(git, ref, tree, snapshot.baseline, f"ensemblab sweep {point.label}")
        for other in set(earlier) - {ref}:  # it moves to the current commit, since DVC needs names to be unique
            git("update-ref", "-d", other)


def carry_report(snapshot: FrozenStudy, experiments: Sequence[str], files: Sequence[Path], scratch: Path) -> None:
    """Where git tracks an earlier sweep's table, `dvc exp apply` would bring that back in place of these files."""
    root = snapshot.study.root
    tracked = [str(file) for file in files if PurePosixPath(file.relative_to(root)) in snapshot.files]
    git = Git(root, {"GIT_INDEX_FILE": str(scratch / "carried.index")})
    for name in experiments if tracked else ():
        ref = _ref(snapshot.baseline, name)
        git("read-tree", ref)
        git("update-index", "--", *tracked)
        if (tree := git("write-tree")) != git("rev-parse", f"{ref}^{{tree}}"):
            _point_at(git, ref, tree, snapshot.baseline, git("show", "--no-patch", "--format=%B", ref))


def _point_at(git: Git, ref: str, tree: str, parent: str, message: str) -> None:
    git("update-ref", ref, git.with_identity()("commit-tree", "--no-gpg-sign", tree, "-p", parent, feed=message))


def _ref(baseline: str, name: str) -> str:
    return f"refs/exps/{baseline[:2]}/{baseline[2:]}/{name}"
