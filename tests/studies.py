"""Tiny studies for tests, and the real commands run inside them."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from ensemblab.plan.load import read_yaml
from ensemblab.studies.scaffold import create_study
from ensemblab.study import Study

REPOSITORY = Path(__file__).resolve().parent.parent
NO_GRID = {"datasets": [], "models": []}


def write_npz(path, train=96, test=48, classes=3, size=12, channels=3, seed=0):
    """Noisy images whose brightness gives the class away."""
    rng = np.random.default_rng(seed)
    arrays = {}
    for split, count in (("train", train), ("test", test)):
        labels = np.arange(count) % classes
        pixels = rng.normal(60 + 120 * labels[:, None, None, None] / classes, 40, (count, size, size, channels))
        arrays |= {f"{split}_images": pixels.clip(0, 255).astype(np.uint8), f"{split}_labels": labels}
    np.savez(path, **arrays)
    return path


def tiny_params(data, **changes):
    """One seed of the INE family on the .npz at `data`; `changes` replace top-level keys."""
    return {
        "seeds": [1],
        "skip": [],
        "datasets": {},
        "own_datasets": {"toy": {"path": str(data), "validation": 0.25}},
        "models": {
            "cnn": {"arch": "small-cnn", "args": {"width": 4}, "epochs": 5, "lr": 0.05, "batch_size": 32, "pad": 1},
            "lenet": {"arch": "small-lenet", "epochs": 3, "lr": 0.02, "batch_size": 32},
        },
        "ine": {"datasets": ["toy"], "models": ["cnn"], "alpha": 0.6, "heads": 2, "noise": 0.01},
        "ste": dict(NO_GRID),
        "transfer": dict(NO_GRID),
        **changes,
    }


def as_yaml(params):
    yaml, text = YAML(), io.StringIO()
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump(params, text)
    return text.getvalue()


def make_study(folder, params):
    create_study(folder, as_yaml(params))
    return Study.at(folder)


def as_checkout(study):
    """Make it run a copy of the source, as the repository's own study does. Returns the copy's folder."""
    shutil.copy(REPOSITORY / "dvc.yaml", study.root)
    study.pin.unlink()
    package, clutter = Path("pipeline", "ensemblab"), shutil.ignore_patterns("__pycache__", "*.npz")
    return shutil.copytree(REPOSITORY / package, study.root / package, ignore=clutter)


def edit_params(study, **changes):
    """Set keys in params.yaml; `ine__heads=4` stands for ine.heads."""
    params = read_yaml(study.params)
    for key, value in changes.items():
        *parents, last = key.split("__")
        holder = params
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = value
    study.params.write_text(as_yaml(params), encoding="utf-8")


def environment(**variables):
    """As in an activated virtual environment."""
    return {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **variables}


def run(study, *command, check=True, **variables):
    """Run a command in the study. The result's stdout has stderr in it."""
    done = subprocess.run(
        [str(part) for part in command],
        cwd=study.root,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )
    assert not check or done.returncode == 0, done.stdout
    return done
