"""What the plan writes and the later stages read. A spec holds every setting that can change its result."""

from collections.abc import Container
from typing import Any, Literal

from pydantic import AliasChoices, Field, JsonValue, model_validator

from ensemblab.config import format1
from ensemblab.config.catalog import METHODS, MethodInfo, run_name
from ensemblab.config.sections import Budget, Decision, Evaluate
from ensemblab.config.settings import UNAUGMENTED, Fit, Intensity, Network, Point, Precision, Recipe, Settings, Space

MARK = ".fold"  # no name in params.yaml has a dot
OWN = "methods."  # how a job's `code` starts if its class is in the study's methods/
TRIAL_TEACHER = ".teacher"  # how the folder ends of the run that students' trials start from
PROBE = "probe:Probe"  # the linear probe's `code`
Score = Literal["accuracy", "balanced_accuracy"]


def fold_models(model: str, folds: int | None) -> list[str]:
    """Each fold is planned as a model, so a teacher, tuning or an ensemble of seeds stays within its fold."""
    return [f"{model}{MARK}{fold}" for fold in range(1, folds + 1)] if folds else [model]


def whole_model(model: str) -> str:
    """Its name in params.yaml."""
    return model.partition(MARK)[0]


def fold_of(model: str) -> int | None:
    number = model.partition(MARK)[2]
    return int(number) if number else None


class DataSpec(Settings):
    """One data set, from a built-in `source` or a user's `path`. `limit` caps each split in a trial.

    One that is `evaluation_only` keeps only test images. `unfamiliar` are the classes that training never sees.
    """

    name: str
    source: str | None = None
    path: str | None = None
    validation: float = 0.1
    test: float = 0.2
    train_images: int | None = None
    split_seed: int = 0
    size: int | None = None
    skip_unreadable: bool = False
    limit: int | None = None
    folds: int | None = None
    fit: Fit = "crop"
    intensity: Intensity = None
    unfamiliar: list[str] = Field(default_factory=list)
    evaluation_only: bool = False
    test_curves: bool = False
    label_noise: float = 0.0
    calibration: float = 0.0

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
    A job of tuning has a `trial_name`. It never sees the test split, and with `sample` only so many training images.
    It starts from its `teacher`, and only learns from the outputs of `teachers`: runs, or arms' runs of its own seed.
    `keeps` tells a method that alters layers of starting weights which it would otherwise overwrite or thaw.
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
    keeps: list[Literal["trained", "frozen"]] = Field(default_factory=list)
    recipe: Recipe
    precision: Precision = "auto"
    deterministic: bool = False
    teacher: Teacher | None = None
    teachers: list[str] = Field(default_factory=list)
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    trial_name: str | None = None
    sample: int | None = None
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
        """The phase that trains it."""
        return "compare" if self.arm else str(METHODS[self.method].stage)

    def with_seed(self, seed: int) -> "Job":
        teacher = self.teacher and self.teacher.model_copy(
            update={"run": f"{self.teacher.run.rpartition('/')[0]}/seed{seed}"}
        )
        return self.model_copy(update={"seed": seed, "teacher": teacher})

    @property
    def taught_by(self) -> list[str]:
        """The names of the runs that it waits for."""
        paired = [name if name.count("/") == 3 else f"{name}/seed{self.seed}" for name in self.teachers]
        return [self.teacher.run] if self.teacher else paired

    @property
    def as_trained(self) -> "Job":
        """What its method sees of it. On stored features nothing is pretrained, augmented or a body."""
        if not self.network.frozen:
            return self
        network = Network(arch=self.network.arch, frozen=True, hidden=self.network.hidden)
        recipe = self.recipe.model_copy(update=UNAUGMENTED | {"body_lr": 1.0})
        return self.model_copy(update={"network": network, "recipe": recipe})

    @property
    def random_seed(self) -> int:
        """What its weights, batches and noise are drawn from."""
        return self.seed + self.recipe.seed_offset

    def value(self, name: str) -> JsonValue:
        """Of a key of its recipe, or one of its method's settings."""
        return self.recipe.model_dump().get(name, self.settings.get(name))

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
    """One arm's tuning. `heirs` take its best trial: the arm, and teachers that are its shorter runs, by their folders.

    `points` and `trials` are those known so far, the first with the settings as written. There will be `count` of
    them, and `spare` ones if the rate needs them. `following` are the settings that move with the rate, and a student
    `inherits` some from its teacher. `digest` is of all that the choice depends on, but for the data.
    """

    arm: str
    heirs: list[str]
    space: dict[str, Space]
    points: list[Point]
    trials: list[Job]
    count: int = 0
    spare: bool = False
    following: list[str] = Field(default_factory=list)
    inherits: list[str] = Field(default_factory=list)
    digest: str = ""

    @property
    def expected_trials(self) -> list[Job]:
        """With the first trial's settings for those that are not known yet."""
        names = (f"{self.arm}/trial{number + 1}" for number in range(len(self.trials), self.count))
        return [*self.trials, *(self.trials[0].model_copy(update={"trial_name": name}) for name in names)]

    def following_the_rate(self, point: Point) -> Point:
        first: dict[str, Any] = self.points[0]
        if not self.following or point["lr"] == first["lr"]:
            return point | {name: first[name] for name in self.following}
        return point | {name: float(f"{first[name] / first['lr'] * point['lr']:.3g}") for name in self.following}


class Plan(Settings):
    """The whole study. `jobs` are those of its `seeds`.

    `methods` are the papers' arms in it, the derived ones among them, and `arms` are those of `compare`, by name.
    `labels` maps "dataset/NAME", "model/NAME" and "variant/FAMILY/NAME" to the text that tables show.
    """

    format: Literal[1, 2, 3] = 3
    title: str
    seeds: list[int]
    trial: Trial | None
    folds: int | None = None
    score: Score = "accuracy"
    margin: float = 1.0  # points, within which two arms are equivalent
    second_look: bool = False
    methods: list[str]
    labels: dict[str, str]
    licences: dict[str, str] = Field(default_factory=dict)  # of starting weights, by `arch`
    datasets: list[DataSpec]
    jobs: list[Job]
    arms: dict[str, MethodInfo] = Field(default_factory=dict)
    evaluate: Evaluate = Evaluate()
    decision: Decision | None = None
    budget: Budget | None = None
    rate_keys: dict[str, str] = Field(default_factory=dict)  # where in params.yaml each arm's rate is set
    searches: list[Search] = Field(default_factory=list)
    # The teachers of students' trials, with their settings as written. Format 2 has another name for them.
    trial_teachers: list[Job] = Field([], validation_alias=AliasChoices("trial_teachers", "tutors"))
    tuning_share: float = 1.0  # of the budget, for each trial
    skipped: JsonValue = Field(None, exclude=True)  # formats 1 and 2 listed the jobs that did not train

    @property
    def second_seeds(self) -> list[int]:
        """As many again, for the arms that the first look leaves undecided."""
        return [max(self.seeds) + 1 + index for index in range(len(self.seeds) * self.second_look)]

    @property
    def second_jobs(self) -> list[Job]:
        """Every job that a second look may ask for."""
        further = dict(zip(self.seeds, self.second_seeds, strict=False))
        return [job.with_seed(further[job.seed]) for job in self.jobs if job.seed in further]

    def is_optional(self, job: Job) -> bool:
        """Whether the budget decides if it is trained. A student of other runs always is."""
        budget = self.budget
        return bool(budget and job.arm and whole_model(job.model) in budget.seconds and not job.teachers)

    def limited_to(self, names: Container[str]) -> "Plan":
        """Without the optional jobs that are not named, and without their tuning."""
        jobs = [job for job in self.jobs if job.name in names or not self.is_optional(job)]
        folders = {job.folder for job in jobs}
        searches = [search for search in self.searches if not folders.isdisjoint(search.heirs)]
        return self.model_copy(update={"jobs": jobs, "searches": searches}) if self.budget else self

    @property
    def trials(self) -> list[Job]:
        """Tuning's jobs, as far as they are known, with teachers before their students."""
        tried = [job for search in self.searches for job in search.trials]
        return [
            *(job for job in tried if not job.teacher),
            *self.trial_teachers,
            *(job for job in tried if job.teacher),
        ]

    def search_for(self, job: Job) -> Search | None:
        return next((each for each in self.searches if job.folder.removesuffix(TRIAL_TEACHER) in each.heirs), None)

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
