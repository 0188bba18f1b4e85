"""What a budget of hours buys, and in which order: scout, freeze, fine-tune, compare. It reads results and no clock."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ensemblab.analysis.best import Selector
from ensemblab.config.sections import first_arm
from ensemblab.config.specs import PROBE, Job, Plan, whole_model
from ensemblab.data.store import read_data
from ensemblab.runs.folder import Run

JOB = 0.8  # seconds to start a job, store its run, and mirror and report it
SCALING = 0.8  # n threads are n ** SCALING times as fast as one
FEATURES, HEADS = 0.5, 0.1  # the most of the hours for one backbone's features, and for heads while fine-tuning waits
VERDICT, FINE_TUNED = 3, 5  # the fewest seeds of a comparison, and the most of one that fine-tunes
GROWTH = 2**0.25  # hours beyond those first planned are spent in such instalments, so more of them only add steps
TOGETHER = 2  # models that are fine-tuned side by side, unless more workers would stand idle


@dataclass(frozen=True)
class Counts:
    """Of images. `other` are only predicted: test and calibration images."""

    train: int
    val: int
    other: int


@dataclass(frozen=True)
class Step:
    """Jobs that are bought together, the `seconds` that they should take, and the hours' `share` spent by then."""

    title: str
    jobs: list[Job]
    seconds: float
    share: float


def counts_of(folder: Path, folds: int | None) -> Counts:
    data = read_data(folder)
    pooled = len(data.train) + len(data.test)
    train = pooled - pooled // folds if folds else len(data.train)
    return Counts(train, len(data.val), pooled - train + len(data.calibration or ()))


class Spending:
    """The caller adds each step's runs to `runs` before it asks for the next. Otherwise they are a forecast."""

    def __init__(self, plan: Plan, counts: Counts, runs: Mapping[str, Run]) -> None:
        assert plan.budget
        self.plan, self.budget, self.counts, self.runs = plan, plan.budget, counts, runs
        self.selector = Selector(plan)
        self.jobs = {job.name: job for job in plan.jobs if plan.is_optional(job)}
        self.networks = {whole_model(job.model): job.network for job in self.jobs.values()}
        self.limit, self.spent = 3600 * min(self.budget.hours, self.budget.planned or math.inf), self.budget.overhead
        self.bought: set[str] = set()  # jobs and searches
        self.featured: dict[str, int] = {}  # how many images each frozen model has features of

    def steps(self) -> Iterator[Step]:
        frozen = [model for model, network in self.networks.items() if network.frozen]
        tuned = [model for model in self.networks if model not in frozen]
        costs = {model: self.seconds(self._first([model])) for model in frozen}
        scouted = [model for model in frozen if costs[model] <= max(FEATURES * self.limit, min(costs.values()))]
        if scouted[1:]:
            yield self._buy(f"Scouting {', '.join(scouted)}", [self._scout(job) for job in self._first(scouted)])
            scouted.sort(key=self._scouted_nll)
        archs = [self.networks[model].arch for model in scouted]
        tuned.sort(key=lambda model: [*archs, arch := self.networks[model].arch].index(arch))
        yield self._buy(f"A first model: {(first := (scouted or tuned)[0])}", self._first([first]))
        if self.plan.trial:  # the wiring, once
            models = list(dict.fromkeys([first, *tuned[:1]]))
            if rest := [job for job in self._of(models, 1) if job.name not in self.bought]:
                yield self._buy("The rest of the trial", rest)
            return
        while self.limit <= 3600 * self.budget.hours * (1 + 1e-9):
            yield from self._further([*scouted, *(model for model in frozen if model not in scouted)], tuned)
            self.limit *= GROWTH

    def _further(self, frozen: Sequence[str], tuned: Sequence[str]) -> Iterator[Step]:
        """What fits after the first model. Both lists are in the order of their scouting."""
        yield from self._compare(frozen[:1], VERDICT, HEADS)
        if not any(map(self._has, tuned)):
            yield from self._fine_tune(tuned)
        yield from self._probe(frozen[1:2])
        yield from self._while_it_pays(tuned, 1)
        yield from self._compare(frozen[:1], len(self.plan.seeds), HEADS)
        yield from self._while_it_pays(tuned, VERDICT)
        yield from self._compare(self._paying(tuned)[:1], FINE_TUNED)
        yield from self._compare(frozen[:1], len(self.plan.seeds))
        yield from self._probe(frozen)
        yield from self._while_it_pays(tuned, FINE_TUNED)
        yield from self._compare(list(filter(self._has, frozen)), len(self.plan.seeds))

    def _while_it_pays(self, tuned: Sequence[str], seeds: int) -> Iterator[Step]:
        """Any model may get its first run, and only one that pays gets more."""
        while (pays := self._paying(tuned)) and (steps := list(self._fine_tune(pays if seeds > 1 else tuned, seeds))):
            yield from steps

    def _probe(self, models: Iterable[str]) -> Iterator[Step]:
        for model in models:
            if not self._has(model) and self._fits(jobs := self._first([model])):
                yield self._buy(f"Features of {model}", jobs)

    def _fine_tune(self, models: Sequence[str], seeds: int = 1) -> Iterator[Step]:
        """One round of the first runs that fit."""
        jobs, most = list[Job](), max(TOGETHER, self.budget.workers * (seeds > 1 or not self.budget.share_cores))
        for job in sorted(self._first(models, seeds), key=lambda job: self.plan.seeds.index(job.seed)):
            folds = [each for each in self._first([whole_model(job.model)], seeds) if each.seed == job.seed]
            if job.name not in self.bought and job not in jobs and len(jobs) < most and self._fits(jobs + folds):
                jobs += folds
        if jobs:
            yield self._buy(f"Fine-tuning {', '.join(dict.fromkeys(whole_model(job.model) for job in jobs))}", jobs)

    def _compare(self, models: Iterable[str], most: int, share: float = 1) -> Iterator[Step]:
        """All of a model's other arms, with their tuning, on as many seeds as fit."""
        for model in models:
            for seeds in range(min(most, len(self.plan.seeds)), min(VERDICT, len(self.plan.seeds)) - 1, -1):
                first = first_arm(self.networks[model])
                jobs = [job for job in self._of([model], seeds) if job.arm != first and job.name not in self.bought]
                if jobs and self._fits(jobs) and self.seconds(jobs) <= share * self.limit:
                    yield self._buy(f"Comparing methods on {model}, up to {seeds} seeds", jobs)
                    break

    def _paying(self, tuned: Sequence[str]) -> list[str]:
        """The fine-tuned models that are part of `best`, in its order. Where nothing can tell, all that have a run."""
        runs = [self.runs[name] for name in self.jobs if name in self.bought and name in self.runs]
        best = next(iter(self.selector.best(runs).values()), None)
        models = [whole_model(member.job.model) for member in best.members] if best else filter(self._has, tuned)
        return [model for model in dict.fromkeys(models) if model in tuned]

    def _of(self, models: Sequence[str], seeds: int) -> list[Job]:
        found = [job for job in self.jobs.values() if job.seed in self.plan.seeds[:seeds]]
        return [job for model in models for job in found if whole_model(job.model) == model]

    def _first(self, models: Sequence[str], seeds: int = 1) -> list[Job]:
        return [job for job in self._of(models, seeds) if job.arm == first_arm(job.network)]

    def _has(self, model: str) -> bool:
        return self._first([model])[0].name in self.bought

    def _scout(self, probe: Job) -> Job:
        return probe.model_copy(update={"trial_name": f"{probe.folder}/trial1", "sample": self.budget.sample})

    def _scouted_nll(self, model: str) -> float:
        """On validation images, and cross-validated on the sample unless other folds test on those images."""
        runs = [self.runs[name] for job in self._first([model]) if (name := self._scout(job).name) in self.runs]
        rows = [history[-1] if (history := run.history()) else {"heldout_nll": math.inf} for run in runs]
        return sum(row["heldout_nll"] + row.get("cross_validated_nll", 0) * (not self.plan.folds) for row in rows)

    def _fits(self, jobs: Sequence[Job]) -> bool:
        return self.spent + self.seconds(jobs) <= self.limit

    def _buy(self, title: str, jobs: list[Job]) -> Step:
        self.spent += (seconds := self.seconds(jobs))
        for job in jobs:
            self.bought |= {job.name, *([search.arm] if (search := self.plan.search_for(job)) else ())}
            self.featured[job.model] = sum(self._images(job))
        return Step(title, jobs, seconds, self.spent / 3600 / self.budget.hours)

    def seconds(self, jobs: Sequence[Job]) -> float:
        """On the clock, with the tuning that they wait for. Each piece of work goes to the worker that has least."""
        searches = {each.arm: each for each in map(self.plan.search_for, jobs) if each and each.arm not in self.bought}
        pieces = [(search.count + 1) * self._work(search.trials[0]) for search in searches.values()]
        loads = [0.0] * (sharing := min(self.budget.workers, len(jobs)))
        for piece in sorted([*pieces, *map(self._work, jobs)], reverse=True):
            loads[loads.index(min(loads))] += piece
        return float(max(loads) / (self.budget.workers // sharing) ** (SCALING * self.budget.share_cores))

    def _images(self, job: Job) -> tuple[int, int, int]:
        train, val = self.counts.train, self.counts.val
        if job.sample:
            return min(train, job.sample), min(val, job.sample // 2), 0
        return train, val, self.counts.other * (not job.trial_name)

    def _work(self, job: Job) -> float:
        """One worker's seconds."""
        speed, (train, val, other) = self.budget.seconds[whole_model(job.model)], self._images(job)
        if job.code == PROBE and job.network.frozen:
            new = train + val + other - self.featured.get(job.model, 0)
            return JOB + speed.start * (new > 0) + new * speed.predict + train * speed.probe
        members = job.settings.get("members") if job.code.startswith("ste:") else 1
        step = speed.train * (1 + int(str(members or 1))) / 2  # a head's step is half products and half fixed work
        if job.network.frozen:
            return JOB + job.recipe.epochs * train * step
        epoch = train * (step + speed.predict * bool(job.teacher)) + val * speed.predict
        return JOB + speed.start + job.recipe.epochs * epoch + (val + other) * speed.predict * (1 + 2 * job.is_ine)
