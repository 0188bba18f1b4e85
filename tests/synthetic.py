"""Finished studies with made-up logits and histories, written through the real storage code. Nothing is trained."""

import hashlib
import zlib

import numpy as np
from safetensors.numpy import load_file

from ensemblab.analysis.results import as_frame, collect_results
from ensemblab.config.catalog import METHODS, SOURCES
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import About, about_file, create_split, read_data, seal
from ensemblab.plan.params import Params
from ensemblab.plan.planner import make_plan
from ensemblab.runs import scores
from ensemblab.runs.folder import Divergence, Environment, Inputs, Outcome, Record, read_run, write_run
from ensemblab.runs.planned import read_planned
from ensemblab.study import Study

SHAPE = (8, 8, 3)
PARAMETERS = 1000


def params(**changes):
    """Three seeds of the INE family on one data set; `changes` replace top-level keys."""
    return {
        "seeds": [1, 2, 3],
        "datasets": {"toy": {"source": "svhn"}},
        "models": {"cnn": {"arch": "small-cnn", "epochs": 10}, "lenet": {"arch": "small-lenet", "epochs": 4}},
        "ine": {"datasets": ["toy"], "models": ["cnn"]},
        **changes,
    }


def finished_study(folder, raw, classes=("cat", "dog", "eel"), images=200, skill=None, salt="", about=None):
    """Write the data and every planned run, and return (study, plan).

    `classes=None` takes each source's own count. `skill` adds to the true class's logit for some methods.
    `salt` changes uids and clocks, as a second training would, and no logit. An epoch takes one second
    (a student's, two) unless salted.
    """
    study = Study.at(folder)
    plan = make_plan(Params.model_validate(raw), study)
    for spec in plan.datasets:
        names = list(classes or (f"class {index}" for index in range(SOURCES[spec.source].classes)))
        _write_data(study.data(spec.name), names, images, images // 2 if spec.validation else 0, about or {})
    for job in plan.jobs:
        spec = next(spec for spec in plan.datasets if spec.name == job.dataset)
        _write_job(study, job, spec, 2.0 + (skill or {}).get(job.method, 0.0), salt)
    return study, plan


def rewrite(study, name, arrays=None, **parts):
    """Change a run's arrays, or fields of its record: `environment={"precision": "bf16"}`."""
    run = read_run(study.run(name))
    record = run.record.model_copy(
        update={part: getattr(run.record, part).model_copy(update=fields) for part, fields in parts.items()}
    )
    write_run(run.folder, record, run.history(), load_file(run.folder / "logits.safetensors") | (arrays or {}), {})


def diverge(study, plan, *names):
    """Make these runs diverge in their second epoch, and their students with them."""
    for job in plan.jobs:
        cause = job.teacher.run if job.teacher and job.teacher.run in names else job.name
        if cause in names:
            run, own = read_run(study.run(job.name)), cause == job.name
            changes = {
                "status": "diverged",
                "divergence": Divergence(run=cause, step=7, epoch=job.epochs[1] if own else 2),
            }
            changes["outcome"] = run.outcome.model_copy(update={"weights": {}, "metrics": {}, "networks": []})
            changes["inputs"] = run.record.inputs.model_copy(update={} if own else {"teacher": None})
            write_run(run.folder, run.record.model_copy(update=changes), run.history()[: int(own)], {}, {})


def _write_data(folder, classes, test, val, about):
    rng, counts = np.random.default_rng(0), {}
    for split, count in (("train", 2 * len(classes)), ("val", val), ("test", test)):
        labels = np.arange(count) % len(classes)
        create_split(folder, split, labels, SHAPE)[:] = rng.integers(0, 256, (count, *SHAPE))
        counts[split] = np.bincount(labels, minlength=len(classes)).tolist()
    seal(folder, classes)
    about_file(folder).parent.mkdir()
    described = About(**{"class_counts": counts, "test_names": [], "leaks": [], "skipped": [], **about})
    about_file(folder).write_text(described.model_dump_json(), encoding="utf-8")


def _write_job(study, job, spec, skill, salt):
    data, rng = read_data(study.data(job.dataset)), np.random.default_rng(zlib.crc32(job.name.encode()))
    members = (
        job.settings["heads"]
        if job.is_ine
        else max(1, job.recipe.epochs // job.settings["cycle"])
        if job.method == "fge"
        else 0
    )
    arrays = _arrays(job, data, rng, skill, members)
    history = _history(job, rng, pace=(2.0 if job.is_ine else 1.0) + len(salt))
    networks = [f"member{index}" for index in range(members)] if job.method == "fge" else ["final"]
    kept = ["final", *(f"epoch{epoch}" for epoch in (job.settings.get("keep", []) if "swa_lr" in job.settings else ()))]
    record = Record(
        uid=hashlib.md5(f"{job.name}{salt}".encode()).hexdigest(),
        status="finished",
        started=float(len(salt)),
        job=job,
        data=spec,
        classes=data.info.classes,
        preprocessing=Preprocessing(shape=SHAPE, mean=data.info.mean, std=data.info.std),
        heldout="val" if len(data.val) else "test",
        inputs=Inputs(
            data=data.info.fingerprint, teacher=job.teacher and f"{job.teacher.run}:{job.teacher.weights}", code="code"
        ),
        environment=Environment(device="cpu", precision="float32", threads=1, versions={}),
        outcome=Outcome(
            finished=history[-1]["seconds"],
            seconds=history[-1]["seconds"],
            steps=job.recipe.epochs,
            parameters_trained=PARAMETERS * (job.settings.get("members", 1) if job.code.startswith("ste:") else 1),
            parameters_inference=PARAMETERS * len(networks),
            networks=networks,
            weights={name: f"{job.name}:{name}" for name in kept},
            metrics={"test_accuracy": scores.accuracy(arrays["test_logits"], data.test.labels)},
        ),
    )
    write_run(study.run(job.name), record, history, arrays, {})


def _arrays(job, data, rng, skill, members):
    arrays, classes = {}, len(data.info.classes)
    for split in ("test", "val") if len(data.val) else ("test",):
        labels = getattr(data, split).labels
        # Every network finds the same images hard, as real ones do.
        shared = np.random.default_rng(len(labels)).standard_normal((len(labels), classes), np.float32)
        shared += skill * np.eye(classes, dtype=np.float32)[labels]
        noise = rng.standard_normal((members + 2, *shared.shape), np.float32)
        own, teacher, *each = 2 * shared + noise
        arrays |= {f"{split}_logits": own, f"{split}_labels": labels}
        if members:
            each = np.stack(each)
            arrays |= {f"{split}_members": each, f"{split}_logits": each.mean(axis=0)}
        if job.is_ine:
            arrays[f"{split}_teacher"] = teacher
    if job.code.startswith("ste:") and job.settings.get("members", 1) > 1:
        arrays["activations"] = (
            rng.normal(size=(4, 24)) + rng.normal(0, 0.5, (job.settings["members"], 4, 24))
        ).astype("f4")
    if job.is_ine and METHODS[job.method].family == "transfer":
        maps = rng.random((members + 1, 3, 4, 4), np.float32)
        arrays |= {"map_images": np.array(data.test.images[:3]), "map_labels": data.test.labels[:3]}
        arrays |= {"map_teacher": maps[0], "map_heads": maps[1:]}
    return arrays


def _history(job, rng, pace):
    rows = []
    for own, epoch in enumerate(job.epochs, 1):
        accuracy = 90 - 40 / epoch - (6 / own if job.is_ine else 0) + rng.normal(0, 0.5)
        row = {"epoch": epoch, "lr": job.recipe.lr, "train_loss": 1 / epoch, "train_accuracy": accuracy + 5}
        row |= {"heldout_accuracy": accuracy, "heldout_nll": 3 - accuracy / 33, "seconds": own * pace}
        if job.is_ine:
            row["kl_teacher_student"] = 0.3 + 1 / own + rng.normal(0, 0.02)
            row |= {"kl_between_students": 0.2 + 0.5 / own} if job.settings["heads"] > 1 else {}
        if (
            "swa_lr" in job.settings
            and epoch >= job.settings["start"]
            and (epoch in job.settings.get("keep", []) or epoch % 5 == 0)
        ):
            row |= {"average_accuracy": accuracy + 2, "average_nll": 2.9 - accuracy / 33}
        if job.method == "fge" and own % job.settings["cycle"] == job.settings["cycle"] // 2:
            row["ensemble_accuracy"] = accuracy + 1
        rows.append(row)
    return rows


def results_frame(study, plan):
    return as_frame(collect_results(plan, read_planned(study, plan)))
