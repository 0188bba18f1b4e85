"""SIGKILL `dvc repro` again and again, and compare what comes out with an uninterrupted study.

    python benchmarks/kills.py [--kills 30] [--seed 0]

The study has one small job of every method, and they share the kills. Every third waits for a checkpoint that is being
written. The others come a random time after a job has started, so some land in DVC's bookkeeping or the next start-up.
"""

import argparse
import math
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from ensemblab.config.plan import read_plan
from ensemblab.runs.folder import read_run
from ensemblab.studies.scaffold import create_study
from ensemblab.study import Study
from ensemblab.tracking.store import open_store

PARAMS = """
seeds: [1]
trial: {epochs: 30, images: 512}
datasets: {fashion: {source: fashion-sample}}
models:
  cnn: {arch: small-cnn, args: {width: 8}, weights: random, epochs: 30, lr: 0.05}
  lenet: {arch: small-lenet, epochs: 20, lr: 0.02}
ine: {datasets: [fashion], models: [cnn], alpha: 0.5}
ste: {datasets: [fashion], models: [lenet]}
transfer: {datasets: [fashion], models: [cnn], alpha: 0.5}
"""
ENVIRONMENT = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def repro(study: Study, **variables: str) -> subprocess.Popen[str]:
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.Popen(["dvc", "repro"], cwd=study.root, env={**ENVIRONMENT, **variables}, **options)


def finish(study: Study, **variables: str) -> None:
    output, _ = (process := repro(study, **variables)).communicate()
    if process.returncode:
        sys.exit(output)


def kill_once(study: Study, rng: random.Random, in_checkpoint: bool, spared: set[str]) -> tuple[str, bool] | None:
    """The job that was aimed at, and whether a checkpoint was left half written. None if the study ended."""
    for leftover in study.state.glob("work/*/checkpoint.part"):
        leftover.unlink()
    with repro(study) as process:
        training = (line.partition(":")[0] for line in process.stdout if ": on " in line)
        job = next((job for job in training if job not in spared), None)
        if job is None:
            if process.wait():
                sys.exit("dvc repro failed after a kill")
            return None
        time.sleep(rng.uniform(0, 0.5 if in_checkpoint else 1.5))
        while in_checkpoint and process.poll() is None and not any(study.state.glob("work/*/checkpoint.part")):
            pass
        if process.poll() is not None:
            return None
        os.killpg(process.pid, signal.SIGKILL)
    return job, any(study.state.glob("work/*/checkpoint.part"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, outcomes, half_written = random.Random(options.seed), [], 0
    with TemporaryDirectory() as scratch:
        reference = Study.at(Path(scratch) / "reference")
        create_study(reference.root, PARAMS)
        finish(reference, ENSEMBLAB_MIRROR="off")
        names = [job.name for job in read_plan(reference).jobs]
        share = math.ceil(options.kills / len(names))
        while len(outcomes) < options.kills:
            study, hit = Study.at(Path(scratch) / f"killed{len(outcomes)}"), []
            create_study(study.root, PARAMS)
            while (count := len(outcomes) + len(hit)) < options.kills:
                spared = {job for job in hit if hit.count(job) >= share}
                if not (kill := kill_once(study, rng, count % 3 == 2, spared)):
                    break
                hit.append(kill[0])
                half_written += kill[1]
            finish(study)
            store, same = open_store(study), {}
            for name in names:
                logits = [(each.run(name) / "logits.safetensors").read_bytes() for each in (reference, study)]
                run = read_run(study.run(name))
                points = store.client.get_metric_history(store.runs().get(run.record.uid).info.run_id, "train_loss")
                same[name] = logits[0] == logits[1] and len(points) == len(run.history())
            outcomes += [all(same.values())] * len(hit)
            print(f"{len(hit)} kills over {len(set(hit))} jobs; {sum(same.values())} of {len(names)} runs identical")
    print(f"{sum(outcomes)} of {len(outcomes)} kills ended with identical logits, and each epoch once in MLflow.")
    print(f"{half_written} left a checkpoint half written.")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
