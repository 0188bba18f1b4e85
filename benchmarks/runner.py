"""Time `ensemblab run` against `dvc repro`, one after the other on fresh copies of the same study.

    python benchmarks/runner.py overhead [--stages 300]    trivial stages, so that all the time is the runner's
    python benchmarks/runner.py study [--params FILE]      the default study, with real training

Use a quiet machine. Each exits with 1 if the ratio misses its target.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from ensemblab.studies.scaffold import create_study, presets

TRIVIAL = """\
stages:
  copy:
    foreach: {items}
    do:
      cmd: echo ${{item}} > out/${{item}}.txt
      deps: [input.txt]
      outs: ["out/${{item}}.txt"]
"""
# `ensemblab run` without its check of params.yaml and its MLflow mirror, which need a real study.
RUN_STAGES = """\
from ensemblab.runner.placement import Resources
from ensemblab.runner.run import raise_failures, run_stages
from ensemblab.study import Study
raise_failures(run_stages(Study.here(), Resources(jobs={jobs})))
"""


def call(folder: Path, *command: str) -> str:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {**os.environ, "PATH": path, "DVC_NO_ANALYTICS": "1"}
    variables.pop("MLFLOW_TRACKING_URI", None)
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def trivial_study(folder: Path, stages: int) -> None:
    create_study(folder, "{}\n")
    (folder / "dvc.yaml").write_text(TRIVIAL.format(items=list(range(stages))))
    (folder / "input.txt").write_text("input\n")
    (folder / "out").mkdir()


def compare(make: Callable[[Path], None], parallel: list[str], target: float) -> bool:
    seconds = []
    for name, command in (("dvc repro", ["dvc", "repro"]), ("ensemblab run", parallel)):
        with TemporaryDirectory() as scratch:
            folder = Path(scratch) / "study"
            make(folder)
            start = time.perf_counter()
            call(folder, *command)
            seconds.append(time.perf_counter() - start)
            call(folder, "dvc", "status", "--quiet")  # fails unless everything is up to date
        print(f"{name:<14}{seconds[-1]:8.1f} s", flush=True)
    ratio = seconds[1] / seconds[0]
    print(f"{'ratio':<14}{ratio:8.2f}   (target: at most {target})")
    return ratio <= target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["overhead", "study"])
    parser.add_argument("--stages", type=int, default=300, help="how many trivial stages")
    parser.add_argument("--params", type=Path, default=presets()["default"], help="the study's params.yaml")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("dvc", "distributed", "torch"))
    print(f"{os.cpu_count()} cores ({platform.machine()}), {libraries}, --jobs {options.jobs}", flush=True)
    if options.check == "overhead":
        command = ["python", "-c", RUN_STAGES.format(jobs=options.jobs)]
        met = compare(lambda folder: trivial_study(folder, options.stages), command, target=0.25)
    else:
        params = options.params.read_text(encoding="utf-8")
        command = ["ensemblab", "run", "--jobs", str(options.jobs)]
        met = compare(lambda folder: create_study(folder, params), command, target=0.7)
    sys.exit(not met)


if __name__ == "__main__":
    main()
