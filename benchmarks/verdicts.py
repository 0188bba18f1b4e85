"""How often a study makes a false claim, and how often it finds a true gain, in simulated studies.

    python benchmarks/verdicts.py [--studies 1000] [--only default folds]

Each has a preset's arms, settings and seeds. Unless its world has a gain or a loss, all arms are equally good.
Figures are percentages ± their Monte Carlo standard error. It exits with 1 if one misses its target.
"""

import argparse
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from simulated import World, cross_validated, shape, simulate

FALSE_CLAIMS = {"": 0.05, "arm": 0.065, "baseline": 0.08}  # at most, by which arm is noisy
FOUND = {  # at least, with one look and with two
    ("default", World(240, gain=10)): (0.75, 0.95),
    ("ine-cifar", World(10_000, gain=2)): (0.55, 0.85),
}
ONE_LOOK = {
    "default": [World(48), World(240, groups=12), World(240, rare=0.05), World(240, noisy="arm", loss=25)],
    "cifar-cpu": [World(10_000)],
    "ine-cifar": [World(10_000, noisy="arm"), World(10_000, noisy="baseline")],
    "ine-ablations": [World(10_000)],
    "ine-transfer": [World(2_000)],
    "ste": [World(10_000)],
}
BOTH = {
    "default": [
        *(World(images, noisy=noisy) for images in (240, 10_000) for noisy in FALSE_CLAIMS),
        World(10_000, noisy="arm", loss=10),
        World(240, gain=10),
        World(240, nll=True),
        World(240, nll=True, gain=10),
        World(240, rare=0.2, gain=10),
    ],
    "ine-cifar": [World(10_000), World(10_000, gain=2)],
}


def show(name, found, most, least=0.0):
    """Returns whether the targets were met."""
    met = found["false claim"].mean() <= most and (not least or found["found"].mean() >= least)
    shares = (
        f"{what} {100 * each.mean():.1f} ± {100 * each.std() / len(each) ** 0.5:.1f}" for what, each in found.items()
    )
    print(f"{name}: {', '.join(shares)}{'' if met else '  MISSED'}", flush=True)
    return met


def run(studies, only):
    for preset in (preset for preset in ONE_LOOK if preset in only):
        with TemporaryDirectory() as folder:
            plan, arms = shape(preset, Path(folder))
        for world, second_look in [*product(BOTH.get(preset, ()), (False, True)), *product(ONE_LOOK[preset], [False])]:
            described = ", ".join(f"{key}={value}" for key, value in vars(world).items() if value)
            name = f"{preset}, {len(plan.seeds)} seeds{' and a second look' * second_look}, {described}"
            found = simulate(plan, arms, world, studies, second_look)
            yield show(name, found, FALSE_CLAIMS[world.noisy], FOUND.get((preset, world), (0, 0))[second_look])
    for images, folds, signal, learners in (
        product((100, 400), (2, 5, 10), (0.0, 0.1, 0.3), (2, 5)) if "folds" in only else ()
    ):
        found = cross_validated(images, folds, studies, signal=signal, learners=learners)
        yield show(f"{learners} learners, {images} images in {folds} folds, signal {signal}", found, FALSE_CLAIMS[""])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=[*ONE_LOOK, "folds"], default=[*ONE_LOOK, "folds"])
    arguments = parser.parse_args()
    sys.exit(False in list(run(arguments.studies, arguments.only)))
