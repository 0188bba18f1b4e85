"""What the plan writes and the later stages read.

A spec holds every setting that can change its stage's output and no other, so DVC re-runs exactly
the stages that an edit affects.
"""

from typing import Literal

from pydantic import Field, JsonValue, model_validator

from ensemblab.config import format1
from ensemblab.config.evaluation import Evaluate
from ensemblab.config.methods import METHODS, MethodInfo, run_name, stage_name
from ensemblab.config.pixels import Fit, Intensity
from ensemblab.config.search import Space
from ensemblab.config.settings import Network, Precision, Recipe, Settings

OWN = "methods."  # how a job's `code` starts if its class is in the study's methods/
TUTOR = ".teacher"  # how the folder ends of the run that students' trials start from
Score = Literal["accuracy", "balanced_accuracy"]


class DataSpec(Settings):
    """One data set, from a built-in `source` or a user's `path`. `limit` caps each split in a trial.

    One that is `evaluation_only` keeps only test images. `unfamiliar` are the classes that training never sees.
    """

    name: str
    source: str | None = None
    path: str | None = None
    validation: float = 0.1
    test: float = 0.2
    split_seed: int = 0
    size: int | None = None
    skip_unreadable: bool = False
    limit: int | None = None
    folds: int | None = None
    fit: Fit = "crop"
    intensity: Intensity = None
    unfamiliar: list[str] = Field(default_factory=list)
    evaluation_only: bool = False

    @property
    def stages(self) -> list[str]:
        """Its names in DVC, in order."""
        return [f"{step}@{self.name}" for step in (("link", "ingest") if self.path else ("download",))]


class Teacher(Settings):
    """The run that a job starts from, which of its weights files, and the epochs that they cost."""

    run: str
    weights: str
    epochs: int


class Job(Settings):
    """One training run, by the class that `code` names. `recipe.epochs` are its own, after its teacher's.

    `arm` is its name under `compare`. In the papers' sections that is empty, and `method` names the arm.
    A job of tuning has a `trial_name`. It never sees the test split.
    """

    method: str
    code: str
    variant: str = ""
    arm: str = ""
    dataset: str
    model: str
    seed: int
    network: Network
    network_hash: str | None = None
    recipe: Recipe
    precision: Precision = "auto"
    deterministic: bool = False
    teacher: Teacher | None = None
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    trial_name: str | None = None
    revisions: dict[str, str] = Field(default_factory=lambda: {"loop": "1", "network": "1", "method": "1"})

    @property
    def name(self) -> str:
        if self.trial_name:
            return self.trial_name
        if self.arm:
            return f"{self.dataset}/{self.model}/{self.arm}/seed{self.seed}"
        return run_name(self.dataset, self.model, self.method, self.variant, self.seed)

    @property
    def folder(self) -> str:
        """What an arm's seeds have in common: DATASET/MODEL/ARM."""
        return self.name.rpartition("/")[0]

    @property
    def stage(self) -> str:
        """The job's name in DVC: its group, then its matrix values."""
        if self.trial_name:
            waits = self.teacher or self.folder.endswith(TUTOR)
            return f"{'tune_student' if waits else 'tune'}@{self.trial_name.replace('/', '.')}"
        if self.arm:
            return f"{'student' if self.teacher else 'train'}@{self.dataset}-{self.model}-{self.arm}-{self.seed}"
        return stage_name(self.dataset, self.model, self.method, self.variant, self.seed)

    @property
    def is_ine(self) -> bool:
        return self.code in ("ine:Ine", "ine_l2sp:IneL2Sp")

    @property
    def epochs(self) -> range:
        """The epochs of the budget that this job trains, counted from 1."""
        before = self.teacher.epochs if self.teacher else 0
        return range(before + 1, before + self.recipe.epochs + 1)

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, job: object) -> object:
        return format1.migrated(job) if isinstance(job, dict) else job


class Trial(Settings):
    """The caps of a quick trial."""

    epochs: int = Field(5, ge=2)
    images: int = Field(256, ge=16)

    def cap(self, budget: int) -> int:
        return min(budget, self.epochs)


class Search(Settings):
    """One arm's trials, with the values that each tries. `heirs` take the best: the arm, and teachers that are its
    shorter runs. Both are named by their folders.
    """

    arm: str
    heirs: list[str]
    space: dict[str, Space]
    points: list[dict[str, JsonValue]]
    trials: list[Job]


class Plan(Settings):
    """The whole study. `jobs` are trained; `skipped` are in DVC's grids but left out by `skip`.

    `methods` are the papers' arms in it, the derived ones among them, and `arms` are those of `compare`, by name.
    `labels` maps "dataset/NAME", "model/NAME" and "variant/FAMILY/NAME" to the text that tables show.
    """

    format: Literal[1, 2] = 2
    title: str
    seeds: list[int]
    trial: Trial | None
    folds: int | None = None
    score: Score = "accuracy"
    methods: list[str]
    labels: dict[str, str]
    datasets: list[DataSpec]
    jobs: list[Job]
    skipped: list[Job]
    arms: dict[str, MethodInfo] = Field(default_factory=dict)
    evaluate: Evaluate = Evaluate()
    rate_keys: dict[str, str] = Field(default_factory=dict)  # where in params.yaml each arm's rate is set
    searches: list[Search] = Field(default_factory=list)
    tutors: list[Job] = Field(default_factory=list)  # the teachers of students' trials, with their settings as written
    tuning_share: float = 1.0  # of the budget, for each trial

    @property
    def trials(self) -> list[Job]:
        """All of tuning's jobs, in an order that they can run in."""
        tried = [job for search in self.searches for job in search.trials]
        return [*(job for job in tried if not job.teacher), *self.tutors, *(job for job in tried if job.teacher)]

    def search_for(self, job: Job) -> Search | None:
        return next((search for search in self.searches if job.folder.removesuffix(TUTOR) in search.heirs), None)

    @property
    def evaluates(self) -> bool:
        trained, asked = {job.dataset for job in self.jobs}, self.evaluate
        holds_out = any(data.unfamiliar for data in self.datasets if data.name in trained)
        return bool(asked.shift or asked.shifted or asked.ood or holds_out)

    @property
    def infos(self) -> dict[str, MethodInfo]:
        """Every arm by its id, in the order of the tables' rows."""
        return {info.id: info for info in (*(METHODS[name] for name in self.methods), *self.arms.values())}

    def info(self, job: Job) -> MethodInfo:
        return self.arms[job.arm] if job.arm else METHODS[job.method]
