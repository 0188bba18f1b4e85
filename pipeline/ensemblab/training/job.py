"""One job from its spec to its run folder, resuming wherever an earlier attempt stopped."""

import os
import platform
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ensemblab import __version__
from ensemblab.commands import Git
from ensemblab.config.keys import full_key
from ensemblab.config.numerics import source_digest
from ensemblab.config.own_networks import network_hash
from ensemblab.config.specs import TRIAL_TEACHER, DataSpec, Job, fold_of
from ensemblab.data.store import DataInfo
from ensemblab.data.subsets import read_fold, without_test
from ensemblab.errors import Diverged, UserError
from ensemblab.files import atomic, file_digest
from ensemblab.runs import scores
from ensemblab.runs.folder import Divergence, Environment, Inputs, Outcome, Record, Row, read_run, write_run
from ensemblab.runs.live import live_file, owner_lock, publish
from ensemblab.runs.planned import teachers_digest
from ensemblab.study import Study
from ensemblab.training.checkpoint import Checkpoints, WeightStore
from ensemblab.training.context import JobContext
from ensemblab.training.device import Runtime, set_up
from ensemblab.training.features import with_features
from ensemblab.training.flops import count_flops
from ensemblab.training.loop import Trainer
from ensemblab.training.method import Method, count_parameters


def run_job(study: Study, job: Job, data_spec: DataSpec, make_method: Callable[[JobContext], Method]) -> Record:
    """Raises Diverged once a run folder that says so is written."""
    teachers = (read_run(study.run(name)).record for name in job.taught_by)
    teacher = next((record for record in teachers if record.divergence), None)
    if teacher and teacher.divergence:
        record = _unstarted(study, job, teacher, teacher.divergence)
    else:
        record = _attempt(study, job, data_spec, make_method)
    if found := record.divergence:
        whose = f"{job.name} cannot start from " * (found.run != job.name)
        raise Diverged(f"{whose}{found}.", found.step, found.epoch)
    return record


def _attempt(study: Study, job: Job, data_spec: DataSpec, make_method: Callable[[JobContext], Method]) -> Record:
    data = read_fold(study.data(job.dataset), fold_of(job.model))
    if job.trial_name:
        study.state.mkdir(exist_ok=True)
        data = without_test(data, study.state, job.sample)
    inputs = inputs_of(study, job, data.info)
    work = work_folder(study, job, inputs)
    earlier = _earlier_attempt(work)
    runtime = set_up(job.precision, job.deterministic, earlier.environment.precision if earlier else None)
    test_curves = earlier.heldout == "test" if earlier else data_spec.test_curves
    teacher = WeightStore(study.run(job.teacher.run)).path(job.teacher.weights) if job.teacher else None
    if network_hash(job.network, study.networks) != job.network_hash:  # or it would be stored under the old key
        raise UserError(f"{job.name}: networks/ has changed since the plan was made. Run the same command again.")
    features = job.network.frozen and with_features(study, job, data, runtime.device)
    data, images, backbone = features or (data, None, None)
    bench = JobContext(job, data, runtime, WeightStore(work), study.networks, teacher, test_curves)
    _announce(job, bench.runtime)
    trainer = Trainer(make_method(bench))
    checkpoints = Checkpoints(work, trainer)
    had_checkpoint = checkpoints.latest.exists() or checkpoints.previous.exists()
    if checkpoints.restore():
        print(f"{job.name}: resuming after epoch {trainer.history[-1]['epoch']}", flush=True)
    elif had_checkpoint:
        earlier = None  # its published epochs are lost, so this is a new run
    begun_in = earlier.environment.precision if earlier and trainer.history else runtime.precision
    record = Record(
        uid=earlier.uid if earlier else uuid.uuid4().hex,
        started=earlier.started if earlier else time.time(),
        status="running",
        job=job,
        data=data_spec,
        classes=data.info.classes,
        preprocessing=images or bench.preprocessing,
        backbone=backbone,
        heldout=bench.heldout,
        inputs=inputs,
        teacher_uid=read_run(study.run(job.teacher.run)).record.uid if job.teacher else None,
        environment=_environment(study, replace(runtime, precision=begun_in)),
    )
    with atomic(work / "attempt.json") as path:
        path.write_bytes(record.model_dump_json().encode())
    with owner_lock(live_file(study, record.uid)):
        record = _train(study, record, trainer, checkpoints)
    shutil.rmtree(work)
    return record


def work_folder(study: Study, job: Job, inputs: Inputs) -> Path:
    return study.state / "work" / full_key(job, inputs.data, inputs.teacher)


def _announce(job: Job, runtime: Runtime) -> None:
    threads = torch.get_num_threads()
    detail = f"{threads} thread{'s' * (threads > 1)}" if runtime.device.type == "cpu" else runtime.device
    print(f"{job.name}: on {runtime.name}, {detail}, in {runtime.precision}")


def _earlier_attempt(work: Path) -> Record | None:
    with suppress(FileNotFoundError, ValueError):
        return Record.model_validate_json((work / "attempt.json").read_bytes())
    return None


def _train(study: Study, record: Record, trainer: Trainer, checkpoints: Checkpoints) -> Record:
    # Only checkpointed epochs are published. A resumed job never repeats those, so no mirror sees a step twice.
    safe = list(trainer.history)
    publish(study, record, safe)
    try:
        for row in trainer.epochs():
            scored = f"loss {row['train_loss']:.3f}  {record.heldout} accuracy {row['heldout_accuracy']:.2f}%"
            print(f"{record.job.name}: epoch {row['epoch']:.0f}/{record.job.epochs[-1]}  {scored}")
            if checkpoints.save_if_due():
                safe = list(trainer.history)
                publish(study, record, safe)
        record = _finish(study, record, trainer)
    except Diverged as error:
        divergence = Divergence(run=record.job.name, step=error.step, epoch=error.epoch)
        history = [row for row in trainer.history if row["epoch"] < error.epoch]
        return _diverged(study, record, divergence, history, trainer.optimizer.steps)
    except BaseException as error:
        status = "killed" if isinstance(error, KeyboardInterrupt) else "failed"
        with suppress(OSError):  # the disk may be what failed
            publish(study, record.model_copy(update={"status": status}), safe)
        raise
    publish(study, record, trainer.history)
    return record


def _unstarted(study: Study, job: Job, teacher: Record, divergence: Divergence) -> Record:
    """A student whose teacher diverged. Its data, network and preprocessing would have been the teacher's."""
    own = {"uid": uuid.uuid4().hex, "started": time.time(), "job": job, "teacher_uid": teacher.uid}
    own["inputs"] = teacher.inputs.model_copy(update={"teacher": None})
    return _diverged(study, teacher.model_copy(update=own), divergence, [], 0)


def _diverged(study: Study, record: Record, divergence: Divergence, history: list[Row], steps: int) -> Record:
    outcome = Outcome(
        finished=time.time(),
        seconds=history[-1]["seconds"] if history else 0.0,
        steps=steps,
        parameters_trained=0,
        parameters_inference=0,
        networks=[],
        weights={},
        metrics={},
    )
    record = record.model_copy(update={"status": "diverged", "outcome": outcome, "divergence": divergence})
    write_run(study.run(record.job.name), record, history, {}, {})
    publish(study, record, history)
    return record


def _finish(study: Study, record: Record, trainer: Trainer) -> Record:
    bench, delivery = trainer.method.bench, trainer.method.finish()
    arrays = {name: tensor.cpu().numpy() for name, tensor in delivery.arrays.items()}
    if not all(np.isfinite(arrays[f"{split}_logits"]).all() for split in bench.scored):
        raise Diverged("The final logits are not finite.", trainer.optimizer.steps, record.job.epochs[-1])
    metrics, kept = {}, not record.job.trial_name or record.job.folder.endswith(TRIAL_TEACHER)
    for split in bench.scored:
        labels = arrays[f"{split}_labels"] = getattr(bench.data, split).labels
        metrics[f"{split}_accuracy"] = scores.accuracy(arrays[f"{split}_logits"], labels)
        metrics[f"{split}_nll"] = scores.nll(arrays[f"{split}_logits"], labels)
    outcome = Outcome(
        finished=time.time(),
        seconds=trainer.history[-1]["seconds"],
        steps=trainer.optimizer.steps,
        parameters_trained=count_parameters(trainer.method.model),
        parameters_inference=delivery.parameters,
        networks=delivery.networks,
        weights=bench.shelf.digests if kept else {},
        metrics=metrics,
        selected_epoch=delivery.selected_epoch,
        peak_memory=bench.runtime.peak_memory,
        **count_flops(trainer.step, delivery.networks),
    )
    environment = record.environment.model_copy(update={"device": trainer.device_name})
    record = record.model_copy(update={"status": "finished", "outcome": outcome, "environment": environment})
    weights = {name: bench.shelf.path(name) for name in outcome.weights}
    write_run(study.run(record.job.name), record, trainer.history, arrays, weights)
    split, accuracy = ("validation", "val_accuracy") if record.job.trial_name else ("test", "test_accuracy")
    print(f"{record.job.name}: {split} accuracy {metrics[accuracy]:.2f}%, trained in {outcome.seconds:.1f} s")
    return record


def inputs_of(study: Study, job: Job, data: DataInfo) -> Inputs:
    teachers = [read_run(study.run(name)) for name in job.taught_by]
    for run in teachers:
        for name in [job.teacher.weights] if job.teacher else run.outcome.networks:
            path = WeightStore(run.folder).path(name)
            if not path.is_file() or file_digest(path) != run.outcome.weights.get(name):
                raise UserError(f"{job.name}: its teacher's weights, {path}, are missing or changed. Run `dvc repro`.")
    return Inputs(data=data.fingerprint, teacher=teachers_digest(job, teachers), code=source_digest())


def _environment(study: Study, runtime: Runtime) -> Environment:
    commit = os.environ.get("DVC_EXP_BASELINE_REV")
    with suppress(OSError, UserError):
        commit = commit or Git(study.home, {})("rev-parse", "HEAD")
    versions = {"ensemblab": __version__, "python": platform.python_version(), "numpy": np.__version__}
    return Environment(
        device=runtime.name,
        precision=runtime.precision,
        threads=torch.get_num_threads(),
        versions={**versions, "torch": str(torch.__version__)},
        git_commit=commit,
        dvc_experiment=os.environ.get("DVC_EXP_NAME"),
    )
