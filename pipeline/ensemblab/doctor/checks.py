"""Train every built-in method on a few random images, and compare the fast paths with the plain one."""

import io
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from ensemblab.config.settings import Network, Recipe
from ensemblab.config.specs import Job
from ensemblab.methods import built_in
from ensemblab.methods.ste import Dense
from ensemblab.studies.estimate import random_data, untrained
from ensemblab.training.checkpoint import Checkpoints
from ensemblab.training.device import Runtime, set_up
from ensemblab.training.executor import beyond_rounding
from ensemblab.training.loop import Trainer
from ensemblab.training.snapshot import Effect, effect

COLUMNS = ("Method", "Step", "Loss error", "Gradient error", "Result")
RICH = {"optimizer": "adamw", "lr": 1e-3, "clip_norm": 1.0, "min_area": 0.5, "jitter": 0.2, "mixup": 0.2, "cutmix": 1.0}


def job_of(method: str, arch: str | None = None, **recipe: object) -> Job:
    kind = built_in()[method]
    return Job(
        method=method,
        code=f"{kind.__module__.removeprefix('ensemblab.methods.')}:{kind.__name__}",
        dataset="random",
        model="doctor",
        seed=1,
        network=Network(arch=arch or ("small-lenet" if issubclass(kind, Dense) else "small-cnn")),
        recipe=Recipe.model_validate({"epochs": 4, "lr": 0.01, "batch_size": 32, **kind.recipe_defaults, **recipe}),
    )


def check_methods(runtime: Runtime) -> Iterator[tuple[str, ...]]:
    """A row of COLUMNS for each method, and for plain training in some other ways. `runtime` must be deterministic."""
    fast, exact, plain = replace(runtime, compiled=False), Runtime(runtime.device, "float32"), job_of("plain")
    for method in built_in():
        yield _row(method, job_of(method), fast, exact)
    yield _row("plain, AdamW and mixing", job_of("plain", None, **RICH), fast, exact)
    yield _row("plain, killed", plain, fast, exact, killed=True)
    if runtime.device.type != "cpu":
        yield _row("plain, against the CPU", plain, fast, Runtime(torch.device("cpu"), "float32"))
    if runtime.compiled or (runtime.captures and runtime.compiled is None):
        yield _row("plain, compiled", plain, replace(runtime, compiled=True), exact)


def _row(name: str, job: Job, fast: Runtime, exact: Runtime, killed: bool = False) -> tuple[str, ...]:
    job, errors = job.model_copy(update={"deterministic": True}), dict[str, float]()
    with TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()) as said:
        try:
            if fast != exact or fast.captures:
                errors = _first_step(job, fast, True).errors(_first_step(job, exact, False))
            fault = beyond_rounding(errors, fast.precision) or _resume_fault(job, fast, Path(scratch), killed)
        except Exception as error:  # the table is for a bug report, so it goes on
            fault = f"{type(error).__name__}: {error}".partition("\n")[0]
    fallbacks = (line.partition(": ")[2] for line in said.getvalue().splitlines() if ", because " in line)
    shown = (f"{errors[kind]:.1e}" if errors else "-" for kind in ("loss", "gradient"))
    return name, "captured" if fast.captures else "eager", *shown, next(fallbacks, fault or "ok")


def _trainer(job: Job, runtime: Runtime, folder: Path) -> Trainer:
    return untrained(job, random_data((16, 16, 3), 10, 72), runtime, folder, folder)  # with a short last batch


def _first_step(job: Job, runtime: Runtime, fast: bool) -> Effect:
    """Without dropout, whose masks differ between precisions and devices."""
    trainer = _trainer(job, runtime, Path())
    trainer.executor.capture = trainer.executor.capture if fast else None
    for module in trainer.method.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    trainer.load_epoch(1)
    return effect(trainer.step, 0, trainer.executor)


def _interrupt(job: Job, runtime: Runtime, folder: Path, killed: bool) -> None:
    """Checkpoint the third epoch. A process that is to be killed goes on into the fourth."""
    set_up("float32", deterministic=True)
    trainer = _trainer(job, runtime, folder)
    list(islice(trainer.epochs(), 3))
    Checkpoints(folder, trainer).save()
    if killed:
        trainer.train_epoch(4)
        os.kill(os.getpid(), signal.SIGKILL)


def _resume_fault(job: Job, runtime: Runtime, folder: Path, killed: bool) -> str | None:
    if killed:
        process = multiprocessing.get_context("spawn").Process(target=_interrupt, args=(job, runtime, folder, True))
        process.start()
        process.join()
    else:
        _interrupt(job, runtime, folder, False)
    resumed, whole, logits = _trainer(job, runtime, folder), _trainer(job, runtime, folder / "whole"), []
    if not Checkpoints(folder, resumed).restore():
        return "it left no checkpoint"
    for trainer in (resumed, whole):
        list(trainer.epochs())
        logits.append(trainer.method.finish().arrays["test_logits"])
    gap, allowed = float((logits[0] - logits[1]).abs().max()), 1e-3 * (runtime.device.type == "mps")
    return None if gap <= allowed else f"resuming changed its logits by {gap:.1e}"
