"""The folders that a study's stages write. DVC empties them, so a user's images must be elsewhere."""

import os
from pathlib import Path

from ensemblab.study import Study

OUTPUTS = ("plan", "links", "trained", "tuning", "runs", "evaluation", "reports")
DATA_OUTPUTS = ("arrays", "about")  # in data/NAME. The rest of data/ is a common place for one's own files
MOVE_OUT = "which the study's stages overwrite. Move it out"


class StageFolders:
    """Those of this study, and of any other that a path lies in."""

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
