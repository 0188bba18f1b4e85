"""What the commands and the report say of the runs whose loss stopped being finite."""

from collections.abc import Iterable

from ensemblab.config.specs import Plan
from ensemblab.errors import warn
from ensemblab.runs.folder import read_run
from ensemblab.runs.record import Record
from ensemblab.study import Study


def remedy(plan: Plan, record: Record) -> str:
    """Names the key of params.yaml that sets the rate at fault, which for a student may be its teacher's."""
    at_fault = record.divergence.run if record.divergence else record.job.name
    return f"Lower {plan.rate_keys.get(at_fault.rpartition('/')[0], 'its rate')}."


def account(plan: Plan, records: Iterable[Record]) -> list[str]:
    """A sentence or two for each arm whose own training diverged, with the students that could not start."""
    causes: dict[str, list[Record]] = {}
    for record in records:
        if record.divergence:
            causes.setdefault(record.divergence.run.rpartition("/")[0], []).append(record)
    lines = []
    for arm, found in causes.items():
        ends = list(dict.fromkeys(record.divergence for record in found if record.divergence))
        first = min(ends, key=lambda end: end.step)
        students = dict.fromkeys(name for r in found if (name := r.job.name.rpartition("/")[0]) != arm)
        seeds = f"in {len(ends)} of {len(plan.seeds)} seeds, first " * (len(plan.seeds) > 1)
        lines.append(
            f"{arm} diverged {seeds}at step {first.step} (epoch {first.epoch})"
            + f", so {', '.join(name.rpartition('/')[2] for name in students)} could not start" * bool(students)
            + f". {remedy(plan, found[0])}"
        )
    return lines


def warn_of_divergence(study: Study, plan: Plan) -> None:
    """For a command's last lines, once every planned job has ended."""
    for line in account(plan, (read_run(study.run(job.name)).record for job in plan.jobs)):
        warn(line)
