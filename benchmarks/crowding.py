"""Time a job of the default study on an idle machine, and beside one busy process.

    python benchmarks/crowding.py [--rounds 3]

Each job is the whole stage, as `dvc repro` starts it. The ways take turns, and the median counts.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ensemblab.studies.scaffold import create_study

WAYS = {
    "One thread": {"OMP_NUM_THREADS": "1"},
    "All cores, spinning briefly (the default)": {},
    "All cores, sleeping at once": {"OMP_WAIT_POLICY": "PASSIVE"},
    "All cores, spinning (OpenMP's default)": {"GOMP_SPINCOUNT": "300000"},
}
ONE_JOB = """
seeds: [1]
datasets: {fashion: {source: fashion-sample}}
models: {cnn: {arch: small-cnn, epochs: 7, pad: 1}}
ine: {datasets: [fashion], models: [cnn]}
skip: [swa, ine, fge]
"""
PATIENCE = 60  # seconds


def stage(folder: Path, *arguments: str, **variables: str) -> float:
    started = time.perf_counter()
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("OMP_", "GOMP_"))}
    environment = {**inherited, "ENSEMBLAB_MIRROR": "off", "ENSEMBLAB_DEVICE": "cpu", **variables}
    try:
        command = [sys.executable, "-m", *arguments]
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        return float("inf")
    finally:
        for made in (".ensemblab", "runs", "trained"):  # or the next stage would have nothing to train
            shutil.rmtree(folder / made, ignore_errors=True)
    return time.perf_counter() - started


def medians(folder: Path, rounds: int) -> list[str]:
    job = ("stages.train", "teacher")
    laps = [[stage(folder, *job, **variables) for variables in WAYS.values()] for _ in range(rounds)]
    times = map(statistics.median, zip(*laps, strict=True))
    return [f"{seconds:.1f}" if seconds < PATIENCE else f"over {PATIENCE}" for seconds in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", default=3, type=int)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "study"
        create_study(folder, ONE_JOB)
        stage(folder, "stages.plan")
        stage(folder, "stages.prepare", "fashion")
        idle = medians(folder, rounds)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                busy = medians(folder, rounds)
            finally:
                neighbour.kill()
    print("| Threads | Idle, s | Beside a busy process, s |\n| --- | ---: | ---: |")
    for row in zip(WAYS, idle, busy, strict=True):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
