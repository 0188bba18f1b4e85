"""What checkpoints and MLflow cost a job whose epochs take 10 s or more. The target is under 2% of its time.

    python benchmarks/bookkeeping.py [--epochs 8]

The job is VGG-16, whose checkpoint is 122 MB, on the bundled sample. Two runs of it differ by more than 2% anyway,
so the costs are clocked where they arise: the job's own writes, and the CPU time of the process that feeds MLflow.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from ensemblab.methods import method_class
from ensemblab.plan.load import load_params
from ensemblab.plan.planner import make_plan
from ensemblab.sources.prepare import prepare
from ensemblab.studies.scaffold import create_study
from ensemblab.study import Study
from ensemblab.tracking.follower import following
from ensemblab.training import job as jobs
from ensemblab.training.checkpoint import Checkpoints

PARAMS = """
seeds: [1]
datasets: {fashion: {source: fashion-sample}}
models: {vgg: {arch: vgg16, epochs: EPOCHS, lr: 0.005, pad: 1}}
ine: {datasets: [fashion], models: [vgg]}
ste: {datasets: [], models: []}
transfer: {datasets: [], models: []}
skip: [swa, ine, fge]
"""
TARGET = 0.02


def clocked(function: Callable[..., None], laps: list[float]) -> Callable[..., None]:
    def timed(*arguments: object) -> None:
        started = time.perf_counter()
        function(*arguments)
        laps.append(time.perf_counter() - started)

    return timed


def mirror_seconds() -> float:
    [mirror] = psutil.Process().children()
    return sum(mirror.cpu_times()[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=8)
    epochs = parser.parse_args().epochs
    saves: list[float] = []
    publications: list[float] = []
    Checkpoints.save, jobs.publish = clocked(Checkpoints.save, saves), clocked(jobs.publish, publications)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        study = Study.at(Path(scratch) / "study")
        create_study(study.root, PARAMS.replace("EPOCHS", str(epochs)))
        plan = make_plan(load_params(study), study)
        [data], [job] = plan.datasets, plan.jobs
        prepare(data, study)
        with following(study):
            while not (study.root / "mlflow.db").exists():
                time.sleep(0.5)
            time.sleep(2)
            loading, started = mirror_seconds(), time.perf_counter()
            jobs.run_job(study, job, data, method_class(job))
            whole = time.perf_counter() - started
        costs = {"checkpoints": sum(saves), "live files": sum(publications), "MLflow": mirror_seconds() - loading}
    print(f"{epochs} epochs and {len(saves)} checkpoints in {whole:.0f} s")
    for name, seconds in {**costs, "in all": sum(costs.values())}.items():
        print(f"{name:<12}{seconds:6.2f} s{seconds / whole:8.2%}")
    print(f"Loading MLflow and making its database took {loading:.1f} s of CPU, which a command pays once.")
    sys.exit(sum(costs.values()) / whole >= TARGET)


if __name__ == "__main__":
    main()
