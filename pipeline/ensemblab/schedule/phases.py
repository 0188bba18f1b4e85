"""The training stages, which DVC records under trained/, and `aggregate`, which gathers their runs."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress

from ensemblab.config.keys import key
from ensemblab.config.plan import read_choices, read_written_plan, write_choices, write_only
from ensemblab.config.specs import Job
from ensemblab.data.store import read_data
from ensemblab.files import write_if_changed
from ensemblab.runs.store import run_key
from ensemblab.schedule.placement import Resources
from ensemblab.schedule.policy import Policy
from ensemblab.study import Study


def complete(policy: Policy, jobs: Sequence[Job], asked: Resources, ahead: Sequence[Job] = ()) -> bool:
    """Train what `jobs` lack, and with them the jobs `ahead`, whose failures are left to their own phase.

    Returns False if the time that was `asked` for ran out.
    """
    failures: dict[str, str] = {}
    if decision := policy.plan.decision:  # so that one that cannot be set is refused before anything trains
        for data in (read_data(policy.study.data(name)) for name in {job.dataset for job in jobs}):
            decision.about(data.info.classes, data.calibration.labels if data.calibration else data.val.labels[:0])
    if policy.look_up(jobs):
        from ensemblab.schedule.training import Request, train  # here, so that a phase with nothing to do ends at once

        train([Request(policy, [*jobs, *ahead], failures=failures)], asked)
    if policy.choices:
        write_choices(policy.study, read_choices(policy.plan, policy.study) | policy.choices)
    bought = [job for step in policy.steps for job in step.jobs if job.stage in {job.stage for job in jobs}]
    whole = all(job.name in policy.runs for job in (*policy.wanted(jobs), *bought))
    if not whole:
        from ensemblab.schedule.pool import raise_failures

        raise_failures(failures)
    return whole


def jobs_of(policy: Policy, phases: Collection[str]) -> list[Job]:
    return [job for job in (*policy.plan.trial_teachers, *policy.plan.jobs) if job.stage in phases]


def second_look(policy: Policy) -> list[Job]:
    """The further seeds of the arms that the first look leaves undecided, with their baselines and teachers."""
    if not (plan := policy.plan).second_look:
        return []
    from ensemblab.analysis.comparisons import undecided_arms

    arms = set(map("/".join, undecided_arms(policy.study, plan, policy.study.root / "runs")))
    return [job for job in plan.second_jobs if job.folder in arms]


def train_phase(study: Study, phase: str, asked: Resources, later: Collection[str] = ()) -> None:
    """The `later` phases are due in the same command. Their jobs train now too, so that no core waits for a phase."""
    policy, folder = Policy(study, read_written_plan(study)), study.trained / phase
    complete(policy, jobs_of(policy, [phase]), asked, jobs_of(policy, later))
    runs = {name: run for name, run in sorted(policy.runs.items()) if run.record.job.stage == phase}
    for name, run in runs.items():
        policy.store.place(run, folder / name)
    keys = ["The keys of this phase's runs:", *(run_key(run.record) for run in runs.values())]
    write_if_changed(folder / "keys.txt", "".join(f"{line}\n" for line in keys).encode())
    print(f"Runs collected: {len(runs)}" if runs else "params.yaml has no jobs for this phase.")


def aggregate(study: Study, asked: Resources) -> None:
    """Leave the plan's runs under runs/ and tuning/, and no others. Those that go stay in the store."""
    policy = Policy(study, plan := read_written_plan(study))
    complete(policy, plan.jobs, asked)
    complete(policy, second_look(policy), asked)
    for top in (study.root / "runs", study.root / "tuning"):
        for folder in [path.parent for path in top.glob("*/*/*/*/run.json")]:
            if folder.relative_to(top).as_posix() not in policy.runs and (run := policy.store.read(folder)):
                policy.store.add(run, replace=False)
                shutil.rmtree(folder)
                with suppress(OSError):  # a folder that is not empty ends this
                    for parent in folder.parents[:3]:
                        parent.rmdir()
        write_if_changed(top / "README", b"`dvc repro` keeps this folder. Its runs are DATASET/MODEL/ARM/*.\n")
    write_choices(study, policy.choices)
    reported = {name: run.record.job for name, run in policy.runs.items() if not run.record.job.trial_name}
    tried = len(policy.runs) - len(reported)
    write_only(study.plan / "jobs", {f"{name}.json": key(job) for name, job in reported.items()})
    print(f"Runs gathered: {len(reported)}" + f", and {tried} of tuning" * bool(tried))
