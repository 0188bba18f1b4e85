"""Checks between keys: what is valid alone, but cannot be trained together."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import product
from os.path import exists
from pathlib import Path

from ensemblab.config.catalog import ARCHITECTURES, FAMILIES, METHODS, PLAIN, SOURCES, TIMM
from ensemblab.config.sections import first_arm
from ensemblab.config.settings import UNAUGMENTED, Network
from ensemblab.config.specs import whole_model
from ensemblab.errors import UserError
from ensemblab.models.backbones import SET_FOR_TIMM, ambiguous_tags
from ensemblab.plan import compare, evaluation, papers, searches
from ensemblab.plan.arms import ArmPlan, Cell, narrow, resolve
from ensemblab.plan.faults import unknown
from ensemblab.plan.params import Params
from ensemblab.plan.planner import planned_arms, shortened_arms
from ensemblab.study import MOVE_OUT, StageFolders, Study

MAX_JOBS = 5_000
SECTIONS = (*FAMILIES, "compare")
SAFE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,47}")
TIMM_NAME = re.compile(rf"{TIMM}(hf-hub:[\w.-]+/)?[\w.-]+(@[\w./-]+)?")


def problems(params: Params, study: Study, budget_unknown: bool = False) -> list[str]:
    """One line for each problem, starting with its key.

    `budget_unknown` says that a default may stand in for a refused budget, so schedules are not checked.
    """
    runs = (len(params.seeds) * (1 + params.second_look) + params.tuning.trials) * (params.folds or 1)
    if (jobs := (papers.arm_count(params) + compare.arm_count(params)) * runs) > MAX_JOBS:
        return [f"seeds: with these data sets, models and arms the plan has {jobs:,} jobs; the limit is {MAX_JOBS:,}"]
    found = [*_names(params), *_references(params), *_paths(params, study), *evaluation.problems(params)]
    found += _sections(params)
    for section in SECTIONS:
        grid = getattr(params, section)
        for dataset, model in product(grid.datasets, [model for model in grid.models if model in params.models]):
            found += _network(resolve(params, dataset, model), section, params, study.networks)
    if faults := list(compare.problems(params, study)):
        return list(dict.fromkeys(found + faults))
    arms = planned_arms(params, study)
    if not arms and not found:
        found.append(
            f"{', '.join(SECTIONS)}: nothing to train. List a data set and a model under one, and do not skip all"
        )
    found += [*_clashes(arms), *_teachers(arms, params), *_budgeted(arms, params)]
    for arm in arms:
        found += _refusals(arm, params, budget_unknown)
    if params.tuning.trials and not found and not budget_unknown:
        found += _tuning(params, study)
    return list(dict.fromkeys(found))


def _tuning(params: Params, study: Study) -> Iterator[str]:
    short = shortened_arms(params, study)
    if faults := [fault for arm in short for fault in _refusals(arm, params, False)]:
        yield from (f"tuning.share: with that much of the budget, {fault}" for fault in faults)
        return
    try:
        for arm in searches.trial_arms(short, params):
            yield from _refusals(arm, params, False)
    except UserError as error:
        yield from str(error).splitlines()


def _refusals(arm: ArmPlan, params: Params, budget_unknown: bool) -> Iterator[str]:
    """What the arm's method has against it."""
    job, dataset = arm.job(params.seeds[0]), params.datasets.get(arm.cell.dataset)
    source = SOURCES.get(dataset.source) if dataset else None
    validated = not dataset or not source or bool(dataset.validation) or source.has_validation
    if arm.faults:
        yield from () if budget_unknown else arm.faults
        return
    if budget_unknown and arm.method.budgeted:
        job = job.model_copy(update={"recipe": job.recipe.model_copy(update={"epochs": 100_000})})
    network, job = None if job.network.frozen else ARCHITECTURES.get(job.network.arch), job.as_trained
    if network is None or job.network.args.keys() <= network.args.keys():
        for setting, fault in arm.method.check(job, arm.settings, network, validated):
            yield f"{arm.key(setting)}: {fault}"


def _clashes(arms: list[ArmPlan]) -> Iterator[str]:
    for name in _repeats(arm.folder.lower() for arm in arms):
        yield f"compare: two arms would both be stored as {name}. Give one another name, and set its `method`"


def _sections(params: Params) -> Iterator[str]:
    if params.decision and params.folds:
        yield "decision: `folds` tests on every image, which leaves none to set a decision on. Leave one of them out"
    for key in ("datasets", "own_datasets") if params.folds else ():
        for name in (name for name, dataset in getattr(params, key).items() if dataset.train_images):
            yield f"{key}.{name}.train_images: `folds` trains on test images too. Leave one of them out"
    if budget := params.budget:
        yield from (
            unknown("budget.seconds", m, params.compare.models)
            for m in budget.seconds
            if m not in params.compare.models
        )
        if params.second_look:
            yield "second_look: `budget` decides how many seeds there are. Leave one of them out"
        if len(params.compare.datasets) > 1:
            yield "budget: its speeds are for one data set, and `compare` has several. Make a study for each"


def _budgeted(arms: list[ArmPlan], params: Params) -> Iterator[str]:
    """A model's first run is what the hours buy first."""
    for model in params.budget.seconds if params.budget else ():
        own = {arm.identity.get("arm"): arm for arm in arms if whole_model(arm.cell.model) == model}
        if own and (first := first_arm(next(iter(own.values())).network)) not in own:
            yield f"budget.seconds.{model}: the hours go first to its arm `{first}`, which compare.arms lacks or skips"


def _teachers(arms: list[ArmPlan], params: Params) -> Iterator[str]:
    found = {arm.folder: arm for arm in arms if not arm.teachers}
    for student in arms:
        key, seeds = student.key("teacher"), params.seeds[: student.seeds]
        for name in dict.fromkeys(run for seed in seeds if student.teachers for run in student.job(seed).taught_by):
            folder, _, seed = name.rpartition("/seed")
            own = [other for other in found if other.startswith(f"{student.cell.dataset}/")]
            if folder not in own:
                yield unknown(key, folder, own)
            elif int(seed) not in params.seeds[: found[folder].seeds]:
                yield f"{key}: {folder} has no seed {seed}. Name one, such as {folder}/seed{params.seeds[0]}"
            elif student.network.frozen and student.network.backbone != found[folder].network.backbone:
                yield f"{key}: a head sees only features, so its teachers must be heads on the same frozen backbone"


def _repeats(values: Iterable[object]) -> list[object]:
    return [value for value, count in Counter(values).items() if count > 1]


def _names(params: Params) -> Iterator[str]:
    groups = {
        "datasets": list(params.datasets),
        "own_datasets": list(params.own_datasets),
        "models": list(params.models),
        "ine.variants": list(params.ine.variants),
        "transfer.variants": list(params.transfer.variants),
        "compare.arms": list(params.compare.arms),
        "compare.students": [student.name for student in params.compare.students],
    }
    for key, names in groups.items():
        for name in names:
            if not SAFE_NAME.fullmatch(name):
                yield (
                    f"{key}.{name}: a name becomes part of paths and commands, so it takes up to 48 letters, digits, "
                    "_ and -, and starts with a letter or digit. Its `label` can be any text"
                )
            if key.endswith("variants") and name.lower() == PLAIN:
                yield f"{key}.{name}: `{PLAIN}` is the name of the method without a variant"
        # Folders whose names differ only in case are one folder on macOS and Windows.
        together = [*groups["datasets"], *names] if key == "own_datasets" and names else names
        yield from (f"{key}: the name `{name}` is used twice" for name in _repeats(map(str.lower, together)))
    yield from (f"seeds: {seed} is listed twice" for seed in _repeats(params.seeds))


def _references(params: Params) -> Iterator[str]:
    datasets = [*params.datasets, *params.own_datasets]
    for name, dataset in params.datasets.items():
        if dataset.source not in SOURCES:
            yield unknown(f"datasets.{name}.source", dataset.source, SOURCES)
        if dataset.label_noise and params.folds:
            yield f"datasets.{name}.label_noise: `folds` would test on the randomised labels. Leave one of them out"
    compared = [*(method for method, info in METHODS.items() if info.compared), *compare.names(params)]
    yield from (unknown("skip", method, compared) for method in params.skip if method not in compared)
    family: str
    for family in FAMILIES:
        rated = [info.id for info in METHODS.values() if info.family == family and info.stage]
        holders = {family: params, **{f"overrides.{i}.{family}": entry for i, entry in enumerate(params.overrides)}}
        for key, holder in holders.items():
            yield from (unknown(f"{key}.rates", m, rated) for m in getattr(holder, family).rates if m not in rated)
    for family in SECTIONS:
        grid = getattr(params, family)
        for axis, known in (("datasets", datasets), ("models", list(params.models))):
            names = getattr(grid, axis)
            yield from (unknown(f"{family}.{axis}", name, known) for name in names if name not in known)
            yield from (f"{family}.{axis}: `{name}` is listed twice" for name in _repeats(names))
    for index, override in enumerate(params.overrides):
        if override.dataset is not None and override.dataset not in datasets:
            yield unknown(f"overrides.{index}.dataset", override.dataset, datasets)
        if override.model is not None and override.model not in params.models:
            yield unknown(f"overrides.{index}.model", override.model, params.models)


def _paths(params: Params, study: Study) -> Iterator[str]:
    datasets = [*params.datasets, *params.own_datasets]
    for name, own in params.own_datasets.items():
        path = study.root / own.path
        if own.path.startswith("~"):
            yield f"own_datasets.{name}.path: DVC does not expand ~. Write the whole path"
        elif not exists(path):
            queued = study.root != study.home and not Path(own.path).is_absolute()
            hint = ". A queued experiment sees only an absolute path, or one tracked by `dvc add`" * queued
            yield f"own_datasets.{name}.path: {own.path} does not exist{hint}"
        elif study.root.resolve().is_relative_to(path.resolve()):
            yield f"own_datasets.{name}.path: {own.path} contains the study itself. Keep the two apart"
        elif output := StageFolders(study).holding(path):
            yield f"own_datasets.{name}.path: {own.path} is inside {output}, {MOVE_OUT}"
        elif any(study.data(other).resolve().is_relative_to(path.resolve()) for other in datasets):
            yield f"own_datasets.{name}.path: {own.path} is where prepared data is written. Move it, or rename it"


def _network(cell: Cell, family: str, params: Params, networks: Path) -> Iterator[str]:
    key, network = f"models.{cell.model}", narrow(cell.settings, Network)
    if network.weights == "pretrained" and not network.arch.startswith(TIMM):
        yield f"{key}.weights: only a {TIMM}NAME network has published weights"
    elif network.weights not in (None, "pretrained", "random"):
        file = Path(str(network.weights))
        if file.suffix != ".safetensors":
            yield (
                f"{key}.weights: write pretrained, random, or a .safetensors file in networks/. Other formats are "
                "pickles, which can run code; convert one with safetensors.torch.save_file(state_dict, NAME)"
            )
        elif file.is_absolute() or ".." in file.parts or not exists(networks / file):
            yield f"{key}.weights: there is no {file} in the study's networks/ folder"
        elif network.arch.startswith(TIMM) and not network.tag and (tags := ambiguous_tags(network.arch)):
            yield f"{key}.tag: these weights differ in normalisation, so say which the file holds: {', '.join(tags)}"
    if network.crop and network.crop > (side := network.resize or _stored_side(params, cell.dataset) or network.crop):
        yield f"{key}.crop: {network.crop} is larger than the {side} pixels of {cell.dataset}. Lower it, or set resize"
    if network.arch.startswith(TIMM):
        for name in filter(SET_FOR_TIMM.match, network.args):
            yield f"{key}.args.{name}: ensemblab sets this itself. Starting weights go in the model's `weights`"
    if network.hidden and not network.frozen:
        yield f"{key}.hidden: these are the layers of a head on a frozen backbone. Add frozen: true"
    if network.frozen_share and (network.frozen or not network.arch.startswith(TIMM)):
        yield f"{key}.frozen_share: this is for fine-tuning a {TIMM}NAME network, which is not `frozen`"
    if network.frozen and network.weights is None and not network.arch.startswith(TIMM):
        yield f"{key}.weights: a frozen backbone needs a file in networks/, or with `random` stays as it is built"
    for name, plain in UNAUGMENTED.items() if network.frozen else ():
        if name in cell.settings.model_fields_set and getattr(cell.settings, name) != plain:
            yield f"{key}.{name}: a frozen backbone sees each image once, so nothing is augmented. Remove this key"
    if cell.settings.nesterov and cell.settings.momentum == 0:
        yield f"{key}.nesterov: needs a momentum above 0"
    if network.arch in ARCHITECTURES:
        yield from _arguments(cell)
    elif own := re.fullmatch(r"([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*):[A-Za-z_]\w*", network.arch):
        module = networks.joinpath(*own[1].split("."))
        if not exists(module.with_suffix(".py")) and not exists(module / "__init__.py"):
            yield f"{key}.arch: there is no {own[1].replace('.', '/')}.py in the study's networks/ folder"
    elif not TIMM_NAME.fullmatch(network.arch):
        yield unknown(
            f"{key}.arch", network.arch, [*ARCHITECTURES, f"{TIMM}NAME", "hf-hub:OWNER/NAME", "module:function"]
        )
    if family == "transfer" and network.weights is None and not network.arch.startswith(TIMM):
        yield f"{key}.weights: transfer starts from a file in networks/, or with `random` from the network as built"


def _stored_side(params: Params, name: str) -> int | None:
    """None where only the user's files can tell."""
    if dataset := params.datasets.get(name):
        return dataset.size or (SOURCES[dataset.source].size if dataset.source in SOURCES else None)
    return params.own_datasets[name].size if name in params.own_datasets else None


def _arguments(cell: Cell) -> Iterator[str]:
    key, name, args = f"models.{cell.model}", cell.settings.arch, cell.settings.args
    arch = ARCHITECTURES[name]
    for argument, value in args.items():
        step, rest = arch.depth_rule if argument == "depth" else (1, 0)
        if argument not in arch.args:
            yield unknown(f"{key}.args", argument, arch.args)
        elif type(value) is not int or not rest < value <= 100 * arch.args[argument] or (value - rest) % step:
            form = f"{step}n + {rest}" if step > 1 else "a whole number"
            yield f"{key}.args.{argument}: should be {form}, from {step + rest} to {100 * arch.args[argument]}"
