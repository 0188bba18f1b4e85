"""The test images of the classes that a data set holds out of training. They lie beside its three splits."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ensemblab.data.store import array_file, whole

HELD_OUT = "unfamiliar"


def read_held_out(folder: Path) -> NDArray[np.uint8]:
    with whole(path := array_file(folder, HELD_OUT, "images")):
        return np.asarray(np.load(path, mmap_mode="r"))
