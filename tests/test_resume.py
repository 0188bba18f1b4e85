import errno
import multiprocessing
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

from ensemblab import files
from ensemblab.config.catalog import METHODS
from ensemblab.config.numerics import Numerics
from ensemblab.errors import plain_errors
from ensemblab.runs.folder import read_run
from ensemblab.runs.live import live_files, read_live
from ensemblab.training import checkpoint
from jobs import job_of, prepared, train, train_until_killed
from studies import edit_params, environment
from tasks import wait_until


def kill_after(study, plan, job, steps):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ensemblab.schedule.preload"])
    process = context.Process(target=train_until_killed, args=(study, plan, job, steps, dict(os.environ)))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def content(study, job):
    """All of a run that must not depend on interruptions."""
    run = read_run(study.run(job.name))
    history = [{key: value for key, value in row.items() if key != "seconds"} for row in run.history()]
    logits = (run.folder / "logits.safetensors").read_bytes()
    return logits, run.outcome.weights, history, run.outcome.steps, run.outcome.selected_epoch


def work(study):
    (folder,) = (study.state / "work").iterdir()
    return folder


@pytest.mark.parametrize("method", [method.id for method in METHODS.values() if method.stage])
def test_a_killed_job_resumes_to_the_same_bits_as_the_same_run(copied, capsys, method):
    study, plan = copied
    job = job_of(plan, method)
    uninterrupted = content(study, job)
    kill_after(
        study, plan, job, random.Random(method).randint(max(4, 3 * job.recipe.epochs - 5), 3 * job.recipe.epochs)
    )
    (published,) = map(read_live, live_files(study))
    record = train(study, plan, job)
    assert "resuming after epoch" in capsys.readouterr().out
    assert content(study, job) == uninterrupted
    assert record.uid == published.record.uid
    history = read_run(study.run(job.name)).history()
    assert history[: len(published.history)] == published.history
    assert np.all(np.diff([row["seconds"] for row in history]) > 0)
    assert not list((study.state / "work").iterdir())


@pytest.mark.parametrize(
    ("damaged", "resumed_after"),
    [(["checkpoint"], 3), (["weights/epoch4.safetensors"], 3), (["checkpoint", "checkpoint.previous"], None)],
)
def test_a_damaged_checkpoint_costs_time_and_no_more(copied, capsys, damaged, resumed_after):
    study, plan = copied
    job = job_of(plan, "swa")
    uninterrupted = content(study, job)
    kill_after(study, plan, job, 13)
    for name in damaged:
        data = bytearray((work(study) / name).read_bytes())
        data[-100] ^= 1
        (work(study) / name).write_bytes(data)
    train(study, plan, job)
    output = capsys.readouterr()
    assert "checkpoint is damaged" in output.err
    assert f"resuming after epoch {resumed_after}" in output.out if resumed_after else "resuming" not in output.out
    assert content(study, job) == uninterrupted


@pytest.mark.parametrize("change", ["spec", "code", "data"])
def test_a_checkpoint_serves_only_the_same_spec_code_and_inputs(copied, capsys, monkeypatch, change):
    study, plan = copied
    kill_after(study, plan, job_of(plan, "sgd"), 7)
    if change == "code":
        monkeypatch.setattr(Numerics, "of", lambda *_: {"loop": "1", "network": "1", "method": "edited"})
    edit_params(
        study, **{"spec": {"models__cnn__lr": 0.04}, "data": {"own_datasets__toy__split_seed": 1}}.get(change, {})
    )
    plan = prepared(study)
    train(study, plan, job_of(plan, "sgd"))
    assert "resuming" not in capsys.readouterr().out


def test_a_full_disk_is_a_plain_message_and_the_last_checkpoint_survives(copied, capsys, monkeypatch):
    study, plan = copied
    job = job_of(plan, "sgd")
    uninterrupted = content(study, job)

    def full_from_the_third_checkpoint(_):
        if (work(study) / "checkpoint.previous").exists() and (work(study) / "checkpoint.part").exists():
            saves.append(None)
            if len(saves) == 2:
                raise OSError(errno.ENOSPC, "No space left on device")

    saves = []
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "WORK_PER_SAVE", 0)
        patch.setattr(files.os, "fsync", full_from_the_third_checkpoint)
        with pytest.raises(SystemExit, match="The disk is full"), plain_errors():
            train(study, plan, job)
    assert [read_live(path).record.status for path in live_files(study)] == ["failed"]
    train(study, plan, job)
    assert "resuming after epoch 2" in capsys.readouterr().out
    assert content(study, job) == uninterrupted


def test_exhausted_memory_is_a_plain_message():
    import torch

    with pytest.raises(SystemExit, match="Out of memory"), plain_errors():
        torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(("sent", "group"), [(signal.SIGTERM, False), (signal.SIGINT, True)], ids=["kill", "Ctrl-C"])
def test_a_signal_stops_a_stage_cleanly_and_says_how_to_go_on(copied, sent, group):
    study, _ = copied
    edit_params(study, models__cnn__epochs=100_000, skip=["swa", "ine", "fge"])
    prepared(study)
    command = [sys.executable, "-m", "stages.train", "teacher"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=study.root, env=environment(ENSEMBLAB_MIRROR="off"), **options) as stage:
        first = stage.stdout.readline()
        wait_until(lambda: any(read_live(path).history for path in live_files(study)))
        (os.killpg if group else os.kill)(stage.pid, sent)
        output = stage.stdout.read()
    assert "toy/cnn/sgd/seed1: on " in first
    assert " CPU, 1 thread" in first
    assert stage.returncode == 130
    assert output.strip() == "Stopped. Run the same command again to go on from the last checkpoint."
    assert [read_live(path).record.status for path in live_files(study)] == ["killed"]
