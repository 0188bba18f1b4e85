"""What each job waits for: its tuning and its teacher. No clock is read, so a study always gives the same runs."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from ensemblab.config.keys import full_key
from ensemblab.config.plan import Tuned, trial_job, with_winner
from ensemblab.config.settings import Point
from ensemblab.config.specs import Job, Plan, Search
from ensemblab.data.store import read_info
from ensemblab.runs.folder import Run
from ensemblab.runs.planned import teachers_digest
from ensemblab.runs.store import Store
from ensemblab.schedule.tuning import Ladder, trial_score
from ensemblab.study import Study

if TYPE_CHECKING:
    from ensemblab.schedule.budget import Step

T = TypeVar("T")
Train = Callable[[Job, str], Awaitable[None]]  # puts the run of a job, whose key is given, into the store


class Untrained(Exception):
    """A job has no run, and neither has whatever waits for it."""


class Policy:
    """`runs` and `choices` are those found so far. `due` has the key of each job that is ready to train.

    One that is `read_only` writes nothing. Otherwise each run is stored, and appears under runs/ or tuning/.
    Jobs on `stale_data` count as untrained. `steps` are what the plan's budget has bought so far.
    `observer` is called whenever there is a new step or run.
    """

    def __init__(self, study: Study, plan: Plan, read_only: bool = False, stale_data: Collection[str] = ()) -> None:
        self.study, self.plan, self.store, self.read_only = study, plan, Store(study), read_only
        self.runs: dict[str, Run] = {}
        self.choices: dict[str, Tuned] = {}
        self.due: dict[str, tuple[Job, str]] = {}
        self.steps: list[Step] = []
        self.width = 0  # the jobs of the present step, which share the cores
        self.observer: Callable[[], None] = lambda: None
        self._planned = {job.name: job for job in (*plan.jobs, *plan.trial_teachers, *plan.second_jobs)}
        self._fingerprints: dict[str, str | None] = dict.fromkeys(stale_data)
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._train: Train | None = None

    def look_up(self, jobs: Collection[Job]) -> list[Job]:
        """Find the runs of `jobs`, and return what is left to train. An arm's first trial stands for its later ones."""
        asyncio.run(self.complete(jobs))
        bought = (job for step in self.steps for job in step.jobs)
        left = {job.name: job for job in (*self.wanted(jobs), *bought) if job.name not in self.runs}
        for job in (waiting := list(left.values())):
            search = self.plan.search_for(job)
            trials = [] if not search or search.arm in self.choices else search.expected_trials
            for other in (*trials, *(self._planned[name] for each in (job, *trials) for name in each.taught_by)):
                if other.name not in left and other.name not in self.runs:
                    left[other.name] = other
                    waiting.append(other)
        return list(({name: job for name, (job, _) in self.due.items()} | left).values())

    def wanted(self, jobs: Collection[Job]) -> list[Job]:
        """Without those that the budget has not bought. Before there is data, it could buy any."""
        bought = {job.name for step in self.steps for job in step.jobs}
        return [job for job in jobs if not bought or job.name in bought or not self.plan.is_optional(job)]

    async def complete(self, jobs: Collection[Job], train: Train | None = None) -> None:
        """Get every run that can be had. A job that fails holds back only those that wait for it."""
        self._tasks, self._train, self.due, self.steps = {}, train, {}, []
        optional = [job for job in jobs if self.plan.is_optional(job)]
        if optional and self._fingerprint(optional[0].dataset) and not await self._spend(optional[0].dataset):
            return
        self.width = 0
        await self._all([job for job in jobs if not self.plan.is_optional(job)])

    async def _spend(self, dataset: str) -> bool:
        """One step after another, since each depends on the results of those before it."""
        from ensemblab.schedule.budget import Spending, counts_of  # only here, since it loads SciPy

        for step in Spending(self.plan, counts_of(self.study.data(dataset), self.plan.folds), self.runs).steps():
            self.steps.append(step)
            self.width = len(step.jobs)
            self._planned |= {job.name: job for job in step.jobs}
            self.observer()
            if not await self._all(step.jobs):
                return False
        return True

    async def _all(self, jobs: Iterable[Job]) -> bool:
        return all(await asyncio.gather(*(_unless_untrained(self._result(job.name)) for job in jobs)))

    def _fingerprint(self, dataset: str) -> str | None:
        if dataset not in self._fingerprints:
            self._fingerprints[dataset] = read_info(self.study.data(dataset)).fingerprint
        return self._fingerprints[dataset]

    def _once(self, name: str, start: Callable[[], Coroutine[Any, Any, T]]) -> Awaitable[T]:
        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(start())
        return self._tasks[name]

    def _result(self, name: str) -> Awaitable[Run]:
        async def tuned() -> Run:
            job = self._planned[name]
            if search := self.plan.search_for(job):
                job = with_winner(job, search, await self._choice(search))
            return await self._run(job)

        return self._once(name, tuned)

    def _choice(self, search: Search) -> Awaitable[Tuned]:
        return self._once(search.arm, lambda: self._tune(search))

    async def _tune(self, search: Search) -> Tuned:
        teacher = await self._result(planned.run) if (planned := search.trials[0].teacher) else None
        inherited: Point = {name: teacher.record.job.value(name) for name in search.inherits} if teacher else {}
        ladder, first = Ladder(search, self.plan.score), [point | inherited for point in search.points]
        trials = [trial_job(search, number, point) for number, point in enumerate(first, 1)]
        runs = await asyncio.gather(*(_unless_untrained(self._run(trial)) for trial in trials))
        for point, run in zip(first, runs, strict=True):
            if run is None:
                raise Untrained
            ladder.record(point, trial_score(run))
        for point in ladder.next_points():
            ladder.record(point, trial_score(await self._run(trial_job(search, len(ladder.points) + 1, point))))
        self.choices[search.arm] = choice = Tuned(
            digest=search.digest,
            winner=ladder.winner,
            points=ladder.points,
            trials=ladder.scores,
            teacher_flops=(teacher.outcome.flops_training or 0) if teacher else 0,
        )
        return choice

    async def _run(self, job: Job) -> Run:
        if job.name in self.runs:
            return self.runs[job.name]
        taught = await self._all(self._planned[name] for name in job.taught_by)
        if not taught or (data := self._fingerprint(job.dataset)) is None:
            raise Untrained
        weights = teachers_digest(job, [self.runs[name] for name in job.taught_by])
        run = self.store.find(job.name, key := full_key(job, data, weights))
        if run is None and self._train:
            self.store.keep(self.study.run(job.name))
            await self._train(job, key)
            run = self.store.find(job.name, key)
        if run is None:
            self.due[job.name] = job, key
            raise Untrained
        if not self.read_only:
            self.store.place(run := self.store.add(run), self.study.run(job.name))
        self.runs[job.name] = run
        self.observer()
        return run


async def _unless_untrained(run: Awaitable[Run]) -> Run | None:
    try:
        return await run
    except Untrained:
        return None
