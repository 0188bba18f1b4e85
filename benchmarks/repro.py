"""Time `dvc repro` in a new study, on a quiet machine.

python benchmarks/repro.py default              the default study, and then a second `dvc repro`
python benchmarks/repro.py trivial [--jobs N]   jobs of one step each, so that nearly all the time is overhead
"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from ensemblab.commands import dvc
from ensemblab.studies.scaffold import create_study, presets

TRIVIAL = """
seeds: SEEDS
trial: {epochs: 2, images: 16}
datasets: {fashion: {source: fashion-sample}}
models: {cnn: {arch: small-cnn, args: {width: 4}, epochs: 1}}
compare: {datasets: [fashion], models: [cnn]}
"""


def seconds(folder: Path, *targets: str) -> float:
    started = time.perf_counter()
    dvc(folder, "repro", *targets)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["default", "trivial"])
    parser.add_argument("--jobs", type=int, default=300)
    options = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch) / "study"
        if options.study == "default":
            create_study(folder, presets()["default"].read_text(encoding="utf-8"))
            print(f"dvc repro: {seconds(folder):.1f} s\nagain: {seconds(folder):.1f} s")
        else:
            create_study(folder, TRIVIAL.replace("SEEDS", str(list(range(options.jobs)))))
            print(f"The plan and the data: {seconds(folder, 'download'):.1f} s")
            phase = seconds(folder, "compare")
            print(f"The phase: {phase:.1f} s, or {phase / options.jobs:.3f} s a job")
            print(f"Gathering, the report and the rest of MLflow: {seconds(folder):.1f} s")


if __name__ == "__main__":
    main()
