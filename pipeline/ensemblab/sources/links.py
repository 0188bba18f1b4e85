"""Show DVC the images that a CSV lists.

A stage's dependencies are fixed in dvc.yaml, where only the CSV is known. But DVC hashes a link to a file by the
file's content, so a folder with a link to each listed image changes whenever one of them does.
"""

import os
from pathlib import Path

from ensemblab.config.specs import DataSpec
from ensemblab.sources.own import kind_of
from ensemblab.sources.table import read_table
from ensemblab.sources.watch import Watch
from ensemblab.study import Study

NOTE = "Links to the images that a CSV lists, so that DVC notices when one changes. `dvc repro` makes them.\n"


def link_images(spec: DataSpec, study: Study) -> None:
    """Write links/NAME. For a folder or an .npz, which DVC watches directly, it has only the note."""
    source, folder = study.root / str(spec.path), study.root / "links" / spec.name
    watch = Watch(spec, study)
    photos = read_table(source, quiet=True) if kind_of(source) == "csv" else {}
    watch.add(photo.path for photo in photos.values())
    folder.mkdir(parents=True, exist_ok=True)
    for link in filter(Path.is_symlink, list(folder.glob("CSV line *"))):  # only these: DVC is told to keep the rest
        link.unlink()
    (folder / "README").write_bytes(NOTE.encode())
    for line, photo in photos.items():
        target = photo.path.parent.resolve() / photo.path.name
        if not Path(str(spec.path), photo.name).is_absolute():  # such an image moves with the study
            target = Path(os.path.relpath(target, folder.resolve()))
        # When an image is deleted, DVC reports its link as missing, so the link's name says which row is meant.
        (folder / f"CSV line {line} lists {photo.path.name[-50:]}").symlink_to(target)
    watch.require_unchanged()
