"""How often a study's headline is false, and how often its intervals hold the truth, in simulated studies.

    python benchmarks/verdicts.py [--studies 500]

Each has a preset's arms, settings and seeds. Unless a row has a gain, all arms are equally good on new images.
"""

import argparse
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from simulated import World, cross_validated, shape, simulate

CASES = {
    "default": [World(240), World(48), World(240, groups=12), World(240, rare=0.05), World(240, gain=10)],
    "cifar-cpu": [World(10_000)],
    "ine-cifar": [World(10_000), World(10_000, gain=2)],
    "ine-ablations": [World(10_000)],
    "ine-transfer": [World(2_000)],
    "ste": [World(10_000)],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=500)
    studies = parser.parse_args().studies
    for preset, worlds in CASES.items():
        with TemporaryDirectory() as folder:
            plan, arms = shape(preset, Path(folder))
        for world in worlds:
            shares = ", ".join(f"{name} {share:.1%}" for name, share in simulate(plan, arms, world, studies).items())
            print(f"{preset}, {len(plan.seeds)} seeds, {world}: {shares}", flush=True)
    for images, folds, signal in product((100, 400), (2, 5, 10), (0.0, 0.1, 0.3)):
        found = cross_validated(images, folds, studies, signal=signal)
        shares = ", ".join(f"{name} {share:.1%}" for name, share in found.items())
        print(f"{images} images in {folds} folds, signal {signal}: {shares}", flush=True)
