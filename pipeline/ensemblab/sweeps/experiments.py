"""A sweep's points as DVC experiments: each runs in a copy of the study, and ends as a commit under refs/exps.

DVC's own queue takes its copies by stashing and resetting the workspace, and runs each with a serial
`dvc repro`. Here git works on private index files, so the workspace and its index are only ever read.
"""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ensemblab.config.plan import write_grids
from ensemblab.errors import UserError, warn
from ensemblab.runner.git import Git
from ensemblab.runner.pipeline import SLOWER, Sharing, Stages, installed_dvc
from ensemblab.study import Study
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
    sharing: Sharing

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
    sharing, changed = installed_dvc(SLOWER).sharing_of(study)
    if changed:
        raise UserError(f"{changed[0]} has changed since `dvc add`, and a sweep would use the old one. Add it again.")
    return FrozenStudy(study, git_folder, prefix, baseline, tree, source, files, sharing)


def _is_copied(path: PurePosixPath) -> bool:
    """Even if git does not track it yet."""
    settings = path.suffix == ".dvc" or path.name in (".gitignore", ".gitattributes")
    return settings or path.parts[0] in (*SOURCE, "dvc.lock", ".dvcignore")


def edited_since(snapshot: FrozenStudy, scratch: Path) -> list[str]:
    """The user's files that are no longer as the experiments have them."""
    git = Git(snapshot.study.root, {"GIT_INDEX_FILE": str(scratch / "index")})
    options = ("-z", "--name-only", "--relative", "--no-renames")
    return git("diff", *options, snapshot.tree, "--", ".", *(f":(exclude){name}" for name in RESULTS)).split("\0")[:-1]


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


@dataclass(frozen=True)
class Experiment:
    name: str
    pipeline: Stages
    baseline: str
    earlier: list[str]  # the refs that already have this name
    git: Git

    def save(self, message: str) -> None:
        """Make it one that `dvc exp show` lists and `dvc exp apply` takes."""
        self.pipeline.write_lock()
        kept = ["dvc.lock", "params.yaml", *self.pipeline.kept_in_git()]
        tree = self.git.tree(lambda path: any(map(path.is_relative_to, kept)))
        ref = _ref(self.baseline, self.name)
        if ref not in self.earlier or self.git("rev-parse", f"{ref}^{{tree}}") != tree:
            _point_at(self.git, ref, tree, self.baseline, message)
        for other in set(self.earlier) - {ref}:  # it moves to the current commit, since DVC needs names to be unique
            self.git("update-ref", "-d", other)


@contextmanager
def open_experiment(snapshot: FrozenStudy, point: Point, scratch: Path) -> Iterator[Experiment]:
    """A point that ran before starts from its results, and DVC decides whether they still hold."""
    name, home = snapshot.name(point), snapshot.study
    top = scratch / name
    root = top / snapshot.prefix
    root.mkdir(parents=True)
    index = str(scratch / f"{name}.index")
    git = Git(root, {"GIT_DIR": snapshot.git_folder, "GIT_WORK_TREE": str(top), "GIT_INDEX_FILE": index})
    try:
        git("read-tree", snapshot.tree)
        earlier = git("for-each-ref", "--format=%(refname)", f"refs/exps/*/*/{name}").split()
        if earlier:
            kept = git("ls-tree", "--name-only", earlier[0], *RESULTS).split()  # git may be ignoring reports/
            git("restore", "--staged", "--source", earlier[0], "--", *kept, ":(exclude)reports/sweeps")
        Git(top, git.variables)("checkout-index", "--all")
        (root / "params.yaml").write_text(point.params, encoding="utf-8")
        write_grids(point.plan, Study(root, home.home))
        (root / ".dvc").mkdir(exist_ok=True)
        for config in (".dvc/config", ".dvc/config.local"):
            if (home.root / config).exists():
                shutil.copy(home.root / config, root / config)
        with installed_dvc().open_pipeline(Study(root, home.home), snapshot.sharing) as pipeline:
            pipeline.check_out()
            yield Experiment(name, pipeline, snapshot.baseline, earlier, git)
    finally:
        shutil.rmtree(top, ignore_errors=True)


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
