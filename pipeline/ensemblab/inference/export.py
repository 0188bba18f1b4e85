"""From a run's name to a folder that serves it without the study."""

import os
import shutil
import tempfile
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import torch

from ensemblab.analysis.results import required_array
from ensemblab.config.plan import read_plan
from ensemblab.config.specs import OWN
from ensemblab.data.store import read_data
from ensemblab.errors import UserError
from ensemblab.inference.predictor import Description, Part, Predictor
from ensemblab.models.members import pool
from ensemblab.results.ensembles import Member, ensembles
from ensemblab.results.folder import Run, weights_file
from ensemblab.results.planned import read_planned, require_finished
from ensemblab.study import Study
from ensemblab.tracking.store import PRIVATE


def export_run(study: Study, name: str, folder: Path) -> None:
    """Nothing reaches `folder` until every part has been made."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Name a new one.")
    name = name.strip("/").removeprefix("runs/")
    members, runs = _members(study, name)
    record = runs[members[0].job.name].record
    sources = [[(m, w) for w in ([m.weights] if m.weights else runs[m.job.name].outcome.networks)] for m in members]
    flat = [source for group in sources for source in group]
    files = ["model.safetensors"] if len(flat) == 1 else [f"member{k}.safetensors" for k in range(len(flat))]
    names = iter(files)
    description = Description(
        run=name,
        network=record.job.network.model_copy(update={"weights": None}),
        folded_heads=[member.job.ine is not None and weights == "final" for member, weights in flat],
        weights=files,
        classes=record.classes,
        preprocessing=record.preprocessing,
        parts=[Part(job=group[0][0].job, files={weights: next(names) for _, weights in group}) for group in sources],
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / "model"
        draft.mkdir()
        (draft / "model.json").write_bytes(description.model_dump_json(indent=1).encode())
        for file, (member, weights) in zip(files, flat, strict=True):
            shutil.copyfile(weights_file(study.run(member.job.name), weights), draft / file)
        own_method, clutter = record.job.code.startswith(OWN), shutil.ignore_patterns("*.safetensors", "__py*__")
        if own_method:
            shutil.copytree(study.methods, draft / "methods", ignore=clutter)
        if own_method or ":" in description.network.arch:
            shutil.copytree(study.networks, draft / "code", ignore=clutter)
        predictor = Predictor(description, draft, study.root)
        _check_against_runs(study, predictor, members, runs)
        _save_program(predictor, description, draft / "model.pt2")
        _save_mlflow_model(description, draft)
        for path in draft.iterdir():
            folder.mkdir(exist_ok=True)
            path.rename(folder / path.name)


def _members(study: Study, name: str) -> tuple[list[Member], dict[str, Run]]:
    """Those whose probabilities the result averages, and the runs behind them."""
    plan = read_plan(study)
    results = {job.name: [Member.whole(job)] for job in plan.jobs}
    results |= {name: ensemble.members for name, ensemble in ensembles(plan).items()}
    if name not in results:
        nearest = get_close_matches(name, results, n=3, cutoff=0)
        raise UserError(f"This study has no run `{name}`. The nearest are: {', '.join(nearest)}.")
    jobs = [member.job for member in results[name]]
    teachers = {job.teacher.run for job in jobs if job.teacher}
    needed = [job for job in plan.jobs if job in jobs or job.name in teachers]
    runs = read_planned(study, plan.model_copy(update={"jobs": needed}))
    require_finished(plan, (runs[job.name] for job in jobs))
    return results[name], runs


@torch.no_grad()
def _check_against_runs(study: Study, predictor: Predictor, members: list[Member], runs: dict[str, Run]) -> None:
    """Weights still load after many an edit to a network's code, but they are then another model."""
    images = predictor.inputs(torch.tensor(read_data(study.data(members[0].job.dataset)).test.images[:8]))
    for member, network in zip(members, predictor.networks, strict=True):
        run, array = member.scored_in
        saved = required_array(runs[run], f"test_{array}")[:8]
        if not np.allclose(pool(network(images)).numpy(), saved, atol=1e-3 * max(1, np.abs(saved).max())):
            raise UserError(
                f"{member.job.name} no longer gives the logits that it was scored on: the code of "
                f"{member.job.network.arch} or of its method has changed since it trained, or its predictor "
                "depends on more than its saved weights. Undo that, or run `dvc repro`."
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
