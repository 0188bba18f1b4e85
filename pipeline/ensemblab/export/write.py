"""From a run's name to a folder that serves it without the study."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path

import torch
from torch import Tensor

from ensemblab.analysis.calibration import fit_temperature
from ensemblab.analysis.logits import pooled, stored
from ensemblab.analysis.results import required_array
from ensemblab.config.folds import fold_of
from ensemblab.config.plan import read_plan
from ensemblab.config.specs import OWN
from ensemblab.data.folds import read_fold
from ensemblab.errors import DISK_FULL, UserError, explain
from ensemblab.export import classify, programs
from ensemblab.export.predictor import Description, Part, Predictor
from ensemblab.models.members import pool
from ensemblab.runs.ensembles import Member, ensembles
from ensemblab.runs.files import file_digest
from ensemblab.runs.folder import Run, weights_file
from ensemblab.runs.planned import read_planned, require_finished
from ensemblab.sources import images as image_reader
from ensemblab.study import Study

UNFINISHED = ".unfinished-export-"  # only a killed process leaves such a folder behind


def export_run(study: Study, name: str, folder: Path, onnx: bool = False) -> None:
    """Nothing reaches `folder` until every part has been made, and has given the run's logits."""
    _require_vacant(folder)
    if onnx:
        programs.require_onnx()
    name = name.strip("/").removeprefix("runs/")
    members, runs = _members(study, name)
    job = members[0].job
    licence = read_plan(study).licences.get(job.network.arch) if job.network.weights else None
    description = _describe(name, members, runs).model_copy(update={"licence": licence})
    images = torch.tensor(read_fold(study.data(job.dataset), fold_of(job.model)).test.images[:8])
    with _atomic(folder) as scratch:
        _copy_weights(description, runs, scratch)
        _copy_code(description, study, scratch)
        predictor = Predictor(description, scratch, study.root).requires_grad_(False)
        _check_against_runs(predictor, images, members, runs)
        programs.save_programs(predictor, images, scratch, onnx)
        programs.save_mlflow_model(description, scratch)
        made = {path.name: file_digest(path) for path in (scratch / "model.pt2", *scratch.glob("model.onnx*"))}
        description = description.model_copy(update={"sha256": description.sha256 | made})
        (scratch / "model.json").write_bytes(description.model_dump_json(indent=1).encode())


def standalone_script() -> bytes:
    """classify.py, with the image reader's source in the place of its one import from ensemblab."""
    script, reader = (Path(str(module.__file__)).read_bytes() for module in (classify, image_reader))
    return re.sub(rb"from ensemblab\.sources\.images import .*", lambda _: reader, script)


def _require_vacant(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and all(path.name.startswith(UNFINISHED) for path in folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Name a new one.")


@contextmanager
def _atomic(folder: Path) -> Iterator[Path]:
    """A scratch folder, all or none of whose files move to `folder`. It lies inside that, which may be a mount."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for abandoned in folder.glob(f"{UNFINISHED}*"):
            shutil.rmtree(abandoned)
        with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=folder) as scratch, ExitStack() as undo:
            yield Path(scratch)
            _require_vacant(folder)
            for path in sorted(Path(scratch).iterdir(), key=lambda path: path.name == "model.json"):
                undo.callback(path.rename(folder / path.name).rename, path)
            undo.pop_all()
    except Exception as error:
        if isinstance(error, OSError) or explain(error) == DISK_FULL:
            raise UserError(f"Nothing was exported to {folder}: {error}") from error
        raise
    finally:
        with suppress(OSError):  # only those that stayed empty
            for path in new:
                path.rmdir()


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


def _describe(name: str, members: list[Member], runs: dict[str, Run]) -> Description:
    record = runs[members[0].job.name].record
    sources = [[(m, w) for w in ([m.weights] if m.weights else runs[m.job.name].outcome.networks)] for m in members]
    flat = [source for group in sources for source in group]
    files = ["model.safetensors"] if len(flat) == 1 else [f"member{k}.safetensors" for k in range(len(flat))]
    names = iter(files)
    return Description(
        run=name,
        network=record.job.network.model_copy(update={"weights": None}),
        folded_heads=[member.job.is_ine and weights == "final" for member, weights in flat],
        weights=files,
        classes=record.classes,
        preprocessing=record.preprocessing,
        parts=[Part(job=group[0][0].job, files={weights: next(names) for _, weights in group}) for group in sources],
        sha256={file: runs[m.job.name].outcome.weights[w] for file, (m, w) in zip(files, flat, strict=True)},
        temperature=_temperature(members, runs),
    )


def _temperature(members: list[Member], runs: dict[str, Run]) -> float | None:
    """The report's. Without validation images it fits two on test images, and neither belongs in a model."""
    labels = runs[members[0].job.name].array("val_labels")
    if labels is None or not len(labels):
        return None
    logits = [stored(runs[run], f"val_{array}") for run, array in (member.scored_in for member in members)]
    return fit_temperature(pooled(logits), labels)


def _copy_weights(description: Description, runs: dict[str, Run], scratch: Path) -> None:
    for part in description.parts:
        for weights, file in part.files.items():
            source = weights_file(runs[part.job.name].folder, weights)
            if not source.is_file() or file_digest(source) != description.sha256[file]:
                fault = "damaged: its SHA-256 is not the one that its run recorded" if source.is_file() else "missing"
                raise UserError(
                    f"{source} is {fault}. Restore it with `dvc repro`, "
                    f"or train it again with `ensemblab run --force {part.job.name}`."
                )
            shutil.copyfile(source, scratch / file)


def _copy_code(description: Description, study: Study, scratch: Path) -> None:
    (scratch / "classify.py").write_bytes(standalone_script())
    own_method = any(part.job.code.startswith(OWN) for part in description.parts)
    clutter = shutil.ignore_patterns("*.safetensors", "__py*__", ".*")
    if own_method:
        shutil.copytree(study.methods, scratch / "methods", ignore=clutter)
    if study.networks.is_dir() and (own_method or ":" in description.network.arch):
        shutil.copytree(study.networks, scratch / "code", ignore=clutter)


def _check_against_runs(predictor: Predictor, images: Tensor, members: list[Member], runs: dict[str, Run]) -> None:
    """Weights still load after many an edit to a network's code, but they are then another model."""
    for member, network in zip(members, predictor.networks, strict=True):
        run, array = member.scored_in
        saved = required_array(runs[run], f"test_{array}")[: len(images)]
        if not programs.same_logits(pool(network(predictor.inputs(images))).numpy(), saved):
            raise UserError(
                f"{member.job.name} no longer gives the logits that it was scored on: the code of "
                f"{member.job.network.arch} or of its method has changed since it trained, or its predictor "
                "depends on more than its saved weights. Undo that, or run `dvc repro`."
            )
