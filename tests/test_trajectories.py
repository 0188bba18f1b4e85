"""What no change to the code may alter by accident: each method's numbers, and that it learns."""

import json

import numpy as np
import pytest

from ensemblab.config.keys import key
from ensemblab.migrate.defaults import migrated_params
from ensemblab.runs.folder import read_run
from jobs import TRAINED, every_family, job_of, prepared, train, train_all, with_other_methods
from recording import recorded, train_every_method, trajectory
from studies import NO_GRID, REPOSITORY, make_study, tiny_params, write_npz


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return train_every_method(tmp_path_factory.mktemp("trajectories"))


@pytest.mark.parametrize("method", TRAINED)
def test_a_method_follows_its_recorded_trajectory(runs, method):
    # With torch's AVX2 kernels, Packed's loss drifts by 1.6e-4 and its logits by 8e-4. Its scalar ones match.
    slack = 10 if method == "packed" else 1
    assert_follows(trajectory(runs[method]), recorded(method), slack)


def test_an_upgraded_study_keeps_the_keys_and_numbers_of_the_earlier_defaults(tmp_path):
    arms = dict.fromkeys(["batch_ensemble", "ema", "mimo", "packed", "snapshot", "soup", "swag"])
    students = [{"name": "again", "method": "swa", "teacher": "ema"}]
    params = tiny_params(write_npz(tmp_path / "toy.npz"), ine=NO_GRID, precision="float32")
    params["compare"] = {"datasets": ["toy"], "models": ["cnn"], "arms": arms, "students": students}
    study = make_study(tmp_path / "study", params)
    study.pin.write_text(json.dumps(json.loads(study.pin.read_text()) | {"version": "0.2.0"}))
    study.params.write_text(migrated_params(study)[0])
    assert migrated_params(study)[1] == []
    for job in (plan := prepared(study)).jobs:
        assert json.loads(key(job))["settings"] == {}, job.name
        if job.arm in arms:
            train(study, plan, job)
            assert_follows(trajectory(read_run(study.run(job.name))), recorded(f"0.2/{job.arm}"))


def assert_follows(actual, expected, slack=1):
    assert actual["rates"] == pytest.approx(expected["rates"], rel=1e-9)
    # Another CPU's kernels round differently, by a twentieth of this or less.
    assert actual["losses"] == pytest.approx(expected["losses"], rel=1e-4 * slack)
    assert actual["logits"] == pytest.approx(expected["logits"], abs=2e-4 * slack)
    assert actual["revisions"] == expected["revisions"], "The numbers are the same: run scripts/list_numerics.py."


@pytest.fixture(scope="module")
def on_fashion(tmp_path_factory):
    """1,600 real images at half their size, in ten classes."""
    folder = tmp_path_factory.mktemp("learning")
    sample = np.load(REPOSITORY / "pipeline/ensemblab/sources/fashion_sample/fashion-sample.npz")
    arrays = {}
    for split, count in (("train", 1600), ("test", 300)):
        chosen = np.random.default_rng(0).permutation(len(sample[f"{split}_labels"]))[:count]
        arrays[f"{split}_images"] = sample[f"{split}_images"][chosen, ::2, ::2]
        arrays[f"{split}_labels"] = sample[f"{split}_labels"][chosen]
    np.savez(folder / "fashion.npz", **arrays)
    params = every_family(folder / "fashion.npz", precision="float32")
    params["models"]["lenet"] |= {"epochs": 6, "lr": 0.03}
    study = make_study(folder / "study", with_other_methods(params))
    return study, train_all(study)


@pytest.mark.parametrize("method", TRAINED)
def test_a_method_learns_far_beyond_chance(on_fashion, method):
    study, plan = on_fashion
    assert read_run(study.run(job_of(plan, method).name)).outcome.metrics["test_accuracy"] > 35
