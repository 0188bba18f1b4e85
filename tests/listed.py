"""Sources for the readers' tests. Each image is one shade of grey, which tells where it ended up."""

import numpy as np
from PIL import Image

from ensemblab.sources.listing import require_trained
from ensemblab.sources.own import list_own


def paint(root, shades):
    for name, shade in shades.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(root / name)


def listed(path, table=None):
    """The source's own splits, each as {shade: class name}. A `table` is saved in `path`, and read instead."""
    if table is not None:
        (path := path / "list.csv").write_bytes(table.encode())
    listing = list_own(path, 4)
    require_trained(listing.classes, listing.labels, listing.splits)
    splits = {}
    for split, label, pixels in zip(
        listing.splits, listing.labels, listing.read(np.arange(len(listing.labels))), strict=True
    ):
        splits.setdefault(split, {})[int(pixels[0, 0, 0])] = listing.classes[label]
    return splits
