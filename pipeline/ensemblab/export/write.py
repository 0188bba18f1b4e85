"""From a run's name to a folder that serves it without the study."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path

import torch

from ensemblab.analysis.best import BEST, Selector
from ensemblab.analysis.calibration import fit_temperature
from ensemblab.analysis.metrics import of_members
from ensemblab.analysis.recommendation import set_rule
from ensemblab.config.plan import read_plan, read_written_plan
from ensemblab.config.specs import OWN, Plan, fold_of
from ensemblab.data.subsets import read_fold
from ensemblab.errors import DISK_FULL, UserError, explain, warn
from ensemblab.export import classify, programs
from ensemblab.export.predictor import Description, Predictor
from ensemblab.files import file_digest
from ensemblab.methods.predictors import Part
from ensemblab.models.frozen import Backbone
from ensemblab.runs.folder import Run, weights_file
from ensemblab.runs.planned import Member, ensembles, read_planned, require_finished
from ensemblab.schedule.policy import Policy
from ensemblab.sources import images as image_reader
from ensemblab.study import Study
from ensemblab.training.checkpoint import WeightStore

UNFINISHED = ".unfinished-export-"  # only a killed process leaves such a folder behind


def export_run(study: Study, name: str, folder: Path, onnx: bool = False) -> None:
    """Nothing reaches `folder` until every part has been made, and has given the run's logits."""
    _require_vacant(folder)
    if onnx:
        programs.require_onnx()
    name = name.strip("/").removeprefix("runs/")
    members, runs = _members(study, plan := read_plan(study), name)
    job, description = members[0].job, _describe(name, members, runs, plan)
    images = torch.tensor(read_fold(study.data(job.dataset), fold_of(job.model)).test.images[:8])
    with _atomic(folder) as scratch:
        _copy_weights(description, runs, scratch)
        _save_backbones(description, study, scratch)
        _copy_code(description, study, scratch)
        predictor = Predictor(description, scratch, study.root).requires_grad_(False)
        predictor.parts.require_as_scored(images, members, runs, 1e-3)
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


def _members(study: Study, plan: Plan, name: str) -> tuple[list[Member], dict[str, Run]]:
    """Those whose probabilities the result averages, and the runs behind them."""
    if name.rpartition("/")[2] == BEST:
        return _best_so_far(study, name.rpartition("/")[0])
    results = {job.name: [Member.whole(job)] for job in plan.jobs}
    results |= {name: ensemble.members for name, ensemble in ensembles(plan).items()}
    if name not in results:
        nearest = get_close_matches(name, [*results, BEST], n=3, cutoff=0)
        raise UserError(f"This study has no run `{name}`. The nearest are: {', '.join(nearest)}.")
    jobs = [member.job for member in results[name]]
    teachers = {name for job in jobs for name in job.taught_by}
    needed = [job for job in plan.jobs if job in jobs or job.name in teachers]
    runs = read_planned(study, plan.model_copy(update={"jobs": needed}))
    require_finished(plan, (runs[job.name] for job in jobs))
    return results[name], runs


def _best_so_far(study: Study, dataset: str) -> tuple[list[Member], dict[str, Run]]:
    """Among the runs that have finished, so also while the study runs."""
    policy = Policy(study, plan := read_written_plan(study), read_only=True)
    trained = list(dict.fromkeys(job.dataset for job in plan.jobs))
    if dataset not in trained and (dataset or trained[1:]):
        raise UserError(f"Name the data set: {', '.join(f'{name}/{BEST}' for name in trained)}.")
    left = policy.look_up([job for job in plan.jobs if dataset in ("", job.dataset) or plan.budget])
    if not (best := Selector(plan).best(policy.runs.values()).get(dataset or trained[0])):
        why = "No run has finished yet" if left else "It has no finished run with validation images"
        raise UserError(f"This study has no best model. {why}.")
    if left:
        warn("The study has not finished, so this is the best model so far.")
    return best.members, policy.runs


def _describe(name: str, members: list[Member], runs: dict[str, Run], plan: Plan) -> Description:
    records = [runs[member.job.name].record for member in members]
    sources = [[(m, w) for w in ([m.weights] if m.weights else runs[m.job.name].outcome.networks)] for m in members]
    flat = [source for group in sources for source in group]
    files = ["model.safetensors"] if len(flat) == 1 else [f"member{k}.safetensors" for k in range(len(flat))]
    names, backbones = iter(files), list(dict.fromkeys(record.backbone.key for record in records if record.backbone))
    parts = [
        Part(
            job=member.job,
            files={weights: next(names) for _, weights in group},
            preprocessing=record.preprocessing,
            backbone=record.backbone and f"backbone{backbones.index(record.backbone.key)}.safetensors",
            scale=member.scale,
        )
        for member, group, record in zip(members, sources, records, strict=True)
    ]
    licences = (plan.licences.get(part.job.network.arch) for part in parts if part.job.network.weights)
    # The report's temperature. Without validation images it fits two on test images, and neither belongs in a model.
    labels = runs[members[0].job.name].array("val_labels")
    return Description(
        run=name,
        network=records[0].job.network.model_copy(update={"weights": None}),
        folded_heads=[member.job.is_ine and weights == "final" for member, weights in flat],
        weights=files,
        classes=records[0].classes,
        preprocessing=records[0].preprocessing,
        parts=parts,
        sha256={file: runs[m.job.name].outcome.weights[w] for file, (m, w) in zip(files, flat, strict=True)},
        temperature=None if labels is None else fit_temperature(of_members(members, runs, "val"), labels),
        licence="; ".join(dict.fromkeys(filter(None, licences))) or None,
        decision=plan.decision and set_rule(plan.decision, members, runs),
    )


def _save_backbones(description: Description, study: Study, scratch: Path) -> None:
    """A run holds only the head that it trained."""
    for file, part in {part.backbone: part for part in description.parts if part.backbone}.items():
        stated = part.preprocessing or description.preprocessing
        backbone = Backbone(part.job.network, stated.channels, stated.size, study.networks)
        WeightStore(scratch, {file: file}).put(file, backbone.network)
        shutil.copymode(scratch / description.weights[0], scratch / file)  # safetensors lets only the owner read
        description.sha256[file] = file_digest(scratch / file)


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
    if study.networks.is_dir() and (own_method or any(":" in part.job.network.arch for part in description.parts)):
        shutil.copytree(study.networks, scratch / "code", ignore=clutter)
