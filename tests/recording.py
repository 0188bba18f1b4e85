"""Short float32 trainings of every method, as they came out when they were recorded.

    python tests/recording.py METHOD...

records those methods anew. Do that only for a new method, or one whose numbers are meant to change.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from ensemblab.runs.folder import read_run
from jobs import every_family, train_all, with_other_methods
from studies import make_study, write_npz

FOLDER = Path(__file__).with_name("trajectories")


def train_every_method(folder):
    """Each method's run, by its id. 72 images in batches of 32 leave a short last batch."""
    params = every_family(write_npz(folder / "toy.npz"), precision="float32")
    study = make_study(folder / "study", with_other_methods(params))
    return {job.arm or job.method: read_run(study.run(job.name)) for job in train_all(study).jobs}


def trajectory(run):
    history = run.history()
    return {
        "revisions": run.record.job.revisions,
        "rates": [row["lr"] for row in history],
        "losses": [row["train_loss"] for row in history],
        "logits": run.array("test_logits")[:8].ravel().tolist(),
    }


def recorded(method):
    return json.loads((FOLDER / f"{method}.json").read_bytes())


if __name__ == "__main__":
    os.environ["ENSEMBLAB_DEVICE"] = "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        runs = train_every_method(Path(scratch))
        for name in sys.argv[1:]:
            lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in trajectory(runs[name]).items()]
            (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
