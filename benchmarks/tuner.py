"""How many points the ladder loses against the best settings.

python benchmarks/tuner.py simulated    smooth, noisy surfaces with one peak, against Sobol's sequence
python benchmarks/tuner.py real         three arms on the bundled sample, against a grid of rates

A real arm is scored on validation images only.
"""

import json
import math
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.stats import qmc

from ensemblab.commands import dvc
from ensemblab.config.plan import TrialScore
from ensemblab.config.settings import ANY_RATE, Point, Range
from ensemblab.config.specs import Search
from ensemblab.schedule.tuning import Ladder
from ensemblab.studies.scaffold import create_study

NOISE = 0.5  # points, between two trials of the same settings
GRID = [float(f"{0.01 * 10 ** (step / 4):.3g}") for step in range(-2, 9) if step]
REAL = """
seeds: [1]
datasets: {fashion: {source: fashion-sample, validation: 0.3}}
models: {lenet: {arch: small-lenet, epochs: 6, lr: 0.01, pad: 0}}
compare: {datasets: [fashion], models: [lenet], arms: {dropout: {}, ste_dropout: {members: 4}}}
tuning: {trials: TRIALS, ranges: {all: {dropout: pinned, p: pinned, decay: pinned}}, points: POINTS}
"""


def simulate(settings: int, trials: int, rng: np.random.Generator) -> list[float]:
    """The points lost by each tuner, and whether its winner has the highest or lowest rate tried."""
    names = [f"x{index}" for index in range(settings - 1)]
    peak = {"lr": rng.normal(0, 0.6)} | {name: rng.uniform() for name in names}

    def loss(point: Point) -> float:
        return 4 * (math.log10(point["lr"]) - peak["lr"]) ** 2 + sum(4 * (point[n] - peak[n]) ** 2 for n in names)

    def tried(points: list[Point], further: bool) -> Ladder:
        space = {"lr": ANY_RATE} | dict.fromkeys(names, Range(0.0, 1.0))
        search = Search(arm="", heirs=[], space=space, points=points, trials=[], count=trials, spare=True)
        ladder = Ladder(search, "accuracy")
        for source in (points, ladder.next_points() if further else ()):
            for point in source:
                score = rng.normal(-loss(point), NOISE)
                ladder.record(point, TrialScore(accuracy=score, balanced_accuracy=score, nll=1, epochs=1, flops=1))
        return ladder

    shares = qmc.Sobol(settings, scramble=False).random(16)[1 : trials + 1].tolist()
    sobol = [{"lr": 0.1 * 100**rate, **dict(zip(names, rest, strict=True))} for rate, *rest in shares]
    found = []
    for each in (tried(sobol, further=False), tried(sobol[:1], further=True)):
        rates = [point["lr"] for point in each.points]
        found += [loss(each.points[each.winner]), 100 * (rates[each.winner] in (min(rates), max(rates)))]
    return [*found, len(each.points)]


def real() -> None:
    arms = [f"fashion/lenet/{arm}" for arm in ("plain", "dropout", "ste_dropout")]
    grid = {arm: [{"lr": rate} for rate in GRID] for arm in arms}
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, trials, points in (("ladder", 4, {}), ("grid", len(GRID) + 1, grid)):
            folder = Path(scratch) / name
            create_study(folder, REAL.replace("TRIALS", str(trials)).replace("POINTS", json.dumps(points)))
            dvc(folder, "repro", "compare", ENSEMBLAB_MIRROR="off")
            for arm, choice in json.loads((folder / "plan" / "chosen.json").read_bytes()).items():
                rate, best = choice["points"][choice["winner"]]["lr"], choice["trials"][choice["winner"]]["accuracy"]
                print(f"{name:7}{arm}: {best:.1f}% at rate {rate}, in {len(choice['trials'])} trials")


if __name__ == "__main__":
    if sys.argv[1:] == ["real"]:
        real()
    else:
        print("| Settings, trials | Sobol: lost | at an edge | Ladder: lost | at an edge | trials used |")
        for shape in ((1, 4), (2, 6), (3, 8)):
            means = np.mean([simulate(*shape, np.random.default_rng(seed)) for seed in range(2000)], axis=0)
            print("| {}, {} | {:.2f} | {:.0f}% | {:.2f} | {:.0f}% | {:.1f} |".format(*shape, *means))
