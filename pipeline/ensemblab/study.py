"""Where things are in a study's folder, and which of them its stages write."""

import os
from dataclasses import dataclass
from pathlib import Path

from ensemblab.errors import UserError

OUTPUTS = ("plan", "links", "trained", "tuning", "runs", "evaluation", "reports")
DATA_OUTPUTS = ("arrays", "about")  # in data/NAME. The rest of data/ is a common place for one's own files
MOVE_OUT = "which the study's stages overwrite. Move it out"


@dataclass(unsafe_hash=True)
class Study:
    """`root` holds the stages' inputs and outputs. `home` holds what must outlive them.

    The two differ only in a queued DVC experiment, whose `root` is a temporary copy of the study.
    """

    root: Path
    home: Path

    def __post_init__(self) -> None:
        self.params = self.root / "params.yaml"
        self.pin = self.root / "ensemblab.lock"
        self.methods = self.root / "methods"
        self.networks = self.root / "networks"
        self.plan = self.root / "plan"
        self.choices = self.plan / "chosen.json"
        self.trained = self.root / "trained"
        self.evaluation = self.root / "evaluation"
        self.reports = self.root / "reports"
        # Stored runs, checkpoints, locks and logs. DVC never deletes or caches these.
        self.state = self.home / ".ensemblab"
        self.upgrade_journal = self.state / "upgrade.json"  # it is there for as long as an upgrade is under way

    @classmethod
    def at(cls, folder: Path) -> "Study":
        return cls(folder.resolve(), folder.resolve())

    @classmethod
    def here(cls) -> "Study":
        """The study that contains the working folder."""
        start = Path.cwd()
        for folder in (start, *start.parents):
            if (folder / "params.yaml").is_file():
                return cls(folder, Path(os.environ.get("DVC_ROOT") or folder).resolve())
        raise UserError(f"No params.yaml in {start} or above it. Go to a study, or make one: ensemblab init DIR")

    @property
    def is_checkout(self) -> bool:
        """ensemblab's own repository is a study too."""
        return (self.root / "pipeline" / "ensemblab" / "stages").is_dir()

    def data_spec(self, dataset: str) -> Path:
        return self.plan / "data" / f"{dataset}.json"

    def data(self, dataset: str) -> Path:
        return self.root / "data" / dataset

    def run(self, name: str) -> Path:
        """A job's name ends in seedN, or for one of tuning's in trialN."""
        is_trial = name.count("/") == 3 and name.rpartition("/")[2].startswith("trial")
        return self.root / ("tuning" if is_trial else "runs") / name


class StageFolders:
    """Those that this study's stages write, or any other's. DVC empties them, so images must be elsewhere."""

    def __init__(self, study: Study) -> None:
        self.names: dict[Path, str] = {}
        self.seen = {study.root, study.home}
        for root in self.seen:
            self._add(root, "")

    def holding(self, path: Path) -> str | None:
        """The output that `path` lies in, as it is written or where its links lead."""
        for spelling in (Path(os.path.normpath(path)), Path(os.path.realpath(path))):
            for folder in (*reversed(spelling.parents), spelling):
                if folder not in self.seen and (folder / "stages" / "plan.py").exists():
                    self._add(folder, f"{folder}/")
                self.seen.add(folder)
                if folder in self.names:
                    return self.names[folder]
        return None

    def _add(self, root: Path, prefix: str) -> None:
        prepared = (f"data/{folder.name}/{name}" for folder in root.glob("data/*") for name in DATA_OUTPUTS)
        for name in (*OUTPUTS, *prepared):
            self.names[root / name] = self.names[Path(os.path.realpath(root / name))] = f"{prefix}{name}/"
