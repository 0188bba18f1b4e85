"""Try each network that is not built in, with each method's changes to it, before anything trains."""

from ensemblab.config.catalog import ARCHITECTURES, SOURCES, TIMM
from ensemblab.config.folds import fold_of, whole_model
from ensemblab.config.specs import DataSpec, Job, Plan
from ensemblab.errors import UserError
from ensemblab.methods import method_class
from ensemblab.models.dry_run import dry_run_network
from ensemblab.sources.own import PHOTO_SIZE
from ensemblab.sources.survey import survey
from ensemblab.study import Study


def dry_run_networks(plan: Plan, study: Study) -> None:
    """The catalogue's facts settle the built-in ones. A user's own `build` may need data, so its job tries it."""
    groups: dict[tuple[str, str], list[Job]] = {}
    for job in plan.jobs:
        if job.seed == plan.seeds[0] and fold_of(job.model) in (None, 1) and job.network.arch not in ARCHITECTURES:
            groups.setdefault((job.dataset, whole_model(job.model)), []).append(job)
    outlines = {spec.name: outline(study, spec) for spec in plan.datasets if any(spec.name == at[0] for at in groups)}
    for (dataset, model), jobs in groups.items():
        (height, width, channels), classes, _ = outlines[dataset]
        network = jobs[0].network
        side = network.crop or network.resize
        channels = 3 if network.weights and network.arch.startswith(TIMM) else channels
        kinds = {
            (kind.build, str(job.settings)): (kind, job) for job in jobs if (kind := method_class(job, study.root))
        }
        surgeries = [
            kind.surgery(job, classes)
            for kind, job in kinds.values()
            if kind.build.__module__.startswith("ensemblab.methods.")
        ]
        try:
            dry_run_network(network, classes, channels, (side or height, side or width), study.networks, *surgeries)
        except UserError as error:
            raise UserError(f"models.{model}, on {dataset}: {error}") from error


def outline(study: Study, spec: DataSpec) -> tuple[tuple[int, int, int], int, int]:
    """A data set's stored shape, classes, and images before any are held out, without preparing it."""
    if spec.source:
        source = SOURCES[spec.source]
        return (
            (spec.size or source.size, spec.size or source.size, source.channels),
            source.classes,
            source.train_images,
        )
    found = survey(study.root / str(spec.path))
    height, width = found.sides if found.kind == "npz" else (PHOTO_SIZE, PHOTO_SIZE)
    return (spec.size or height, spec.size or width, found.channels), found.classes, found.train_images
