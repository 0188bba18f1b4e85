"""From a run's name to a folder that serves it without the study."""

import os
import shutil
import tempfile
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import torch

from ensemblab.analysis.results import required_array
from ensemblab.config.methods import METHODS, run_name
from ensemblab.config.plan import read_plan
from ensemblab.config.specs import Job, Plan
from ensemblab.data.store import read_data
from ensemblab.errors import UserError
from ensemblab.inference.predictor import Description, Predictor
from ensemblab.results.folder import Run, weights_file
from ensemblab.results.planned import read_planned
from ensemblab.study import Study
from ensemblab.tracking.store import PRIVATE


def export_run(study: Study, name: str, folder: Path) -> None:
    """Nothing reaches `folder` until every part has been made."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Name a new one.")
    name = name.strip("/").removeprefix("runs/")
    networks = _networks(study, name)
    record = networks[0][0].record
    files = ["model.safetensors"] if len(networks) == 1 else [f"member{k}.safetensors" for k in range(len(networks))]
    description = Description(
        run=name,
        network=record.job.network.model_copy(update={"weights": None}),
        folded_heads=[run.record.job.ine is not None for run, _ in networks],
        weights=files,
        classes=record.classes,
        preprocessing=record.preprocessing,
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / "model"
        draft.mkdir()
        (draft / "model.json").write_bytes(description.model_dump_json(indent=1).encode())
        for file, (run, weights) in zip(files, networks, strict=True):
            shutil.copyfile(weights_file(run.folder, weights), draft / file)
        if ":" in description.network.arch:
            shutil.copytree(study.networks, draft / "code", ignore=shutil.ignore_patterns("*.safetensors", "__py*__"))
        predictor = Predictor(description, draft)
        _check_against_run(study, predictor, *networks[0])
        _save_program(predictor, description, draft / "model.pt2")
        _save_mlflow_model(description, draft)
        for path in draft.iterdir():
            folder.mkdir(exist_ok=True)
            path.rename(folder / path.name)


def _networks(study: Study, name: str) -> list[tuple[Run, str]]:
    """The weights whose probabilities the result averages, each with the run that holds it."""
    plan = read_plan(study)
    results = _results(plan)
    if name not in results:
        nearest = get_close_matches(name, results, n=3, cutoff=0)
        raise UserError(f"This study has no run `{name}`. The nearest are: {', '.join(nearest)}.")
    jobs = results[name]
    teachers = {job.teacher.run for job in jobs if job.teacher}
    needed = [job for job in plan.jobs if job in jobs or job.name in teachers]
    runs = read_planned(study, plan.model_copy(update={"jobs": needed}))
    networks = [(runs[job.name], weights) for job in jobs for weights in runs[job.name].outcome.networks]
    if (teacher := jobs[0].teacher) and name != jobs[0].name:  # INE++ is INE+ with its teacher
        networks.append((runs[teacher.run], teacher.weights))
    return networks


def _results(plan: Plan) -> dict[str, list[Job]]:
    """Each name that `export` takes, with the jobs behind it."""
    results = {job.name: [job] for job in plan.jobs}
    for job in plan.jobs:
        if job.method == METHODS["ine_plus_plus"].teacher:
            results[run_name(job.dataset, job.model, "ine_plus_plus", job.variant, job.seed)] = [job]
        if job.method == METHODS["deep_ensemble"].teacher:
            results.setdefault(f"{job.dataset}/{job.model}/deep_ensemble", []).append(job)
    return results


@torch.no_grad()
def _check_against_run(study: Study, predictor: Predictor, run: Run, weights: str) -> None:
    """Weights still load after many an edit to a network's code, but they are then another model."""
    saved = required_array(run, "test_logits") if weights == "final" else required_array(run, "test_members")[0]
    images = torch.tensor(read_data(study.data(run.record.job.dataset)).test.images[:8])
    logits = predictor.networks[0](predictor.inputs(images)).numpy()
    if not np.allclose(logits, saved[:8], atol=1e-3 * max(1, np.abs(saved[:8]).max())):
        raise UserError(
            f"{run.record.job.name} no longer gives the logits that it was scored on: the code of "
            f"{run.record.job.network.arch} has changed since it trained. Undo that, or run `dvc repro`."
        )


def _save_program(predictor: Predictor, description: Description, path: Path) -> None:
    example = torch.zeros(2, *description.preprocessing.shape, dtype=torch.uint8)
    try:
        batch = {0: torch.export.Dim("batch")}
        program = torch.export.export(predictor.requires_grad_(False), (example,), dynamic_shapes=(batch,))
    except Exception as error:  # torch raises many kinds, all meaning that the network's code cannot be traced
        reason = str(error).partition("\n")[0]
        raise UserError(f"torch.export cannot trace {description.network.arch}: {reason}") from error
    program.example_inputs = None  # they would be stored as a pickle
    torch.export.save(program, path)


def _save_mlflow_model(description: Description, folder: Path) -> None:
    os.environ.update(PRIVATE, MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false")
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types import Schema, TensorSpec

    images = TensorSpec(np.dtype(np.uint8), (-1, *description.preprocessing.shape))
    probabilities = TensorSpec(np.dtype(np.float32), (-1, len(description.classes)))
    save_model(
        str(folder / "mlflow"),
        python_model=str(Path(__file__).with_name("served.py")),
        artifacts={"program": str(folder / "model.pt2")},
        input_example=np.zeros((1, *description.preprocessing.shape), np.uint8),
        signature=ModelSignature(Schema([images]), Schema([probabilities])),
        pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}", f"numpy=={np.__version__}"],
        metadata={"run": description.run, "classes": description.classes},
    )
