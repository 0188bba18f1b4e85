"""Which images the curves follow where there are no validation images."""

import pytest
import torch

from ensemblab.errors import UserError
from ensemblab.plan.load import parse_params, read_yaml
from ensemblab.runs.folder import read_run
from ensemblab.studies.scaffold import presets
from ensemblab.training import context
from ensemblab.training.checkpoint import Checkpoints
from jobs import job_of, prepared, train, trainer_of
from studies import edit_params


@pytest.fixture
def unvalidated(copied):
    study, _ = copied
    edit_params(study, own_datasets__toy__validation=0)
    plan = prepared(study)
    train(study, plan, job_of(plan, "sgd_teacher"))
    return study, plan


def with_test_curves(plan):
    return plan.model_copy(update={"datasets": [plan.datasets[0].model_copy(update={"test_curves": True})]})


@pytest.mark.parametrize("method", ["sgd", "swa", "fge", "ine"])
def test_training_never_reads_a_test_image(unvalidated, tmp_path, method):
    study, plan = unvalidated
    trainer = trainer_of(study, job_of(plan, method), tmp_path)
    del trainer.method.bench.feeds["test"]
    assert list(trainer.epochs())[-1]["heldout_accuracy"] > 50
    assert (trainer.method.bench.heldout, len(trainer.method.bench.heldout_labels)) == ("train", 96)


def test_a_large_training_split_is_followed_on_a_sample_of_it(unvalidated, tmp_path, monkeypatch):
    study, plan = unvalidated
    monkeypatch.setattr(context, "SAMPLE", 20)
    bench = trainer_of(study, job_of(plan, "sgd"), tmp_path).method.bench
    feed = bench.feeds["train"]
    distances = torch.cdist(bench.heldout_logits(torch.nn.Flatten()), torch.cat(list(feed.in_order())).flatten(1))
    rows = distances.argmin(1)
    assert len(rows.unique()) == 20
    assert rows.max() > 48
    assert bench.heldout_labels.equal(feed.labels[rows])


def test_test_curves_change_no_result_and_a_resumed_job_keeps_its_curves(unvalidated, monkeypatch):
    def save_and_stop(checkpoints):
        checkpoints.save()
        raise KeyboardInterrupt

    study, plan = unvalidated
    job = job_of(plan, "fge")
    default = train(study, plan, job)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save_if_due", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            train(study, with_test_curves(plan), job)
    resumed = train(study, plan, job)
    assert (default.heldout, resumed.heldout) == ("train", "test")
    assert resumed.outcome.weights == default.outcome.weights
    *_, last = (row for row in read_run(study.run(job.name)).history() if "ensemble_accuracy" in row)
    assert last["ensemble_accuracy"] == pytest.approx(resumed.outcome.metrics["test_accuracy"])


def test_only_the_ine_papers_presets_follow_the_test_set_and_a_users_images_cannot(copied):
    study, _ = copied
    data = {name: parse_params(read_yaml(path), study).datasets.values() for name, path in presets().items()}
    following = {name for name, datasets in data.items() if any(each.test_curves for each in datasets)}
    assert following == {"ine-cifar", "ine-ablations", "ine-transfer"}
    edit_params(study, own_datasets__toy__test_curves=True)
    with pytest.raises(UserError, match="test_curves: unknown key"):
        prepared(study)
