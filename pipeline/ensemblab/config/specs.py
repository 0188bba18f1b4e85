"""What the plan writes and the later stages read.

A spec holds every setting that can change its stage's output and no other, so DVC re-runs exactly
the stages that an edit affects.
"""

from typing import Literal

from pydantic import Field

from ensemblab.config.methods import METHODS, PLAIN, run_name
from ensemblab.config.pixels import Fit, Intensity
from ensemblab.config.settings import Distillation, Fge, Network, Penalty, Precision, Recipe, Settings, SteLayers

Score = Literal["accuracy", "balanced_accuracy"]


class DataSpec(Settings):
    """One data set, from a built-in `source` or a user's `path`. `limit` caps each split in a trial."""

    name: str
    source: str | None = None
    path: str | None = None
    validation: float = 0.1
    test: float = 0.2
    split_seed: int = 0
    size: int | None = None
    skip_unreadable: bool = False
    limit: int | None = None
    fit: Fit = "crop"
    intensity: Intensity = None


class Teacher(Settings):
    """The run that a job starts from, which of its weights files, and the epochs that they cost."""

    run: str
    weights: str
    epochs: int


class Averaging(Settings):
    """SWA. Epochs count from 1; the average is saved as it stands at each of `keep`."""

    start: int
    lr: float
    keep: list[int] = Field(default_factory=list)
    evaluate_every: int = 5


class Job(Settings):
    """One training run, by the class that `code` names. `recipe.epochs` are its own, after its teacher's."""

    method: str
    code: str
    variant: str = ""
    dataset: str
    model: str
    seed: int
    network: Network
    network_hash: str | None = None
    recipe: Recipe
    precision: Precision = "auto"
    deterministic: bool = False
    teacher: Teacher | None = None
    swa: Averaging | None = None
    fge: Fge | None = None
    ine: Distillation | None = None
    ste: SteLayers | None = None
    l2sp: Penalty | None = None

    @property
    def name(self) -> str:
        return run_name(self.dataset, self.model, self.method, self.variant, self.seed)

    @property
    def stage(self) -> str:
        """The job's name in DVC: its group, then its matrix values."""
        info = METHODS[self.method]
        shares_group = sum(other.stage == info.stage for other in METHODS.values()) > 1
        values = [self.method] * shares_group + [self.dataset, self.model]
        values += [self.variant or PLAIN] * info.has_variants + [str(self.seed)]
        return f"{info.stage}@{'-'.join(values)}"

    @property
    def epochs(self) -> range:
        """The epochs of the budget that this job trains, counted from 1."""
        before = self.teacher.epochs if self.teacher else 0
        return range(before + 1, before + self.recipe.epochs + 1)


class Trial(Settings):
    """The caps of a quick trial."""

    epochs: int = Field(5, ge=2)
    images: int = Field(256, ge=16)


class Plan(Settings):
    """The whole study. `jobs` are trained; `skipped` are in DVC's grids but left out by `skip`.

    `methods` are the ones to report, the derived ones among them. `labels` maps "dataset/NAME",
    "model/NAME" and "variant/FAMILY/NAME" to the text that tables show.
    """

    format: Literal[1] = 1
    title: str
    seeds: list[int]
    trial: Trial | None
    score: Score = "accuracy"
    methods: list[str]
    labels: dict[str, str]
    datasets: list[DataSpec]
    jobs: list[Job]
    skipped: list[Job]
