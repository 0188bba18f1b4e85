"""What each method costs: training time, and parameters."""

from collections.abc import Iterator
from functools import partial

from ensemblab.analysis.arms import Arm, by_setting
from ensemblab.analysis.findings import Findings
from ensemblab.report.names import for_family
from ensemblab.report.notes import machine
from ensemblab.report.tables.model import (
    METHOD,
    Column,
    Entry,
    Table,
    grid,
    listing,
    metric_entry,
    number,
    over_seeds,
    signed,
    spread_entry,
)

_COUNTS = {
    "parameters_trained": "Trained",
    "parameters_inference": "At inference",
    "networks": "Networks",
    "epochs": "Epochs",
}


def cost_tables(findings: Findings) -> Iterator[Table]:
    for family in findings.families:
        arms = [arm for arm in findings.every_arm if arm.info.family == family]
        machines = sorted({machine(run) for arm in arms for result in arm.results for run in result.runs})
        caption = (
            f"{over_seeds(len(findings.plan.seeds))} In brackets, the overhead over the first row. A teacher's time "
            f"is charged to each method that uses it, and evaluation to none. Measured on: {'; '.join(machines)}. "
            "Wall time drifts with the machine's load, so it earns no verdict."
        )
        name, title = for_family(family, "time", "Training time (s)", findings.families)
        yield Table(name, title, caption, *grid(arms, partial(_time, among=arms)), "Section", timed=True)
    yield Table(
        "parameters",
        "Parameters and budgets",
        "Parameters at inference are counted after heads and STE layers are folded, over all the networks that a "
        "prediction needs. Epochs include the teacher's.",
        [METHOD, *map(Column, _COUNTS.values())],
        listing(findings.arms, lambda arm: [number(getattr(arm.results[0], count), ",", arm) for count in _COUNTS]),
    )


def overhead_entry(seconds: Entry, mean: float, reference: float) -> Entry:
    """`seconds`, followed by how much longer than `reference` its `mean` is."""
    if reference <= 0:
        return seconds
    overhead = 100 * (mean / reference - 1)
    return Entry(
        f"{seconds.text} ({signed(overhead, '+.1f')}%)", {**seconds.values, "overhead %": overhead}, seconds.arms
    )


def _time(arm: Arm, among: list[Arm]) -> Entry:
    first = by_setting(among)[arm.setting][0]
    if first.diverged or arm.diverged:
        return metric_entry(arm, "seconds", 1)
    spread, reference = arm.spread("seconds"), first.spread("seconds").mean
    entry = spread_entry(spread, 0 if reference >= 100 else 1, arm)
    return entry if arm is first else overhead_entry(entry, spread.mean, reference)
