"""What tuning chose for each arm, and what that cost."""

from ensemblab.analysis.findings import Findings
from ensemblab.analysis.tuning import TunedArm
from ensemblab.report.tables.model import METHOD, Column, Entry, Table, TableRow, number, words
from ensemblab.report.wording import SCORES, joined, trial_budget


def tuning_table(findings: Findings) -> Table:
    plan, tuned = findings.plan, findings.tuning
    epochs = sum(job.recipe.epochs for job in plan.tutors) + sum(t.epochs for arm in tuned for t in arm.tuned.trials)
    caption = (
        f"Validation {SCORES[plan.score]} (%) of trials on {trial_budget(plan)}, with a seed that no reported run "
        "uses. The best of several flatters, so these are no results. A student's trials start from a tuned teacher, "
        f"whose FLOPs they include. Tuning trained {epochs:,} epochs, and the reported runs "
        f"{sum(job.recipe.epochs for job in plan.jobs):,}. Every trial is in tuning.csv."
    )
    columns = [METHOD, Column("Chosen", numeric=False), *map(Column, ("As written", "Best", "Trials", "TFLOPs"))]
    rows = [
        TableRow(_entries(arm, plan.score), arm.setting.label) for arm in sorted(tuned, key=lambda a: a.setting.label)
    ]
    return Table("tuning", "Chosen settings", caption, [*columns, Column("At the edge", numeric=False)], rows)


def _entries(each: TunedArm, score: str) -> list[Entry]:
    trials = each.tuned.trials
    written, best = (getattr(trials[index], score) for index in (0, each.tuned.winner))
    chosen = {name: "at its default" if each.values[name] is None else each.values[name] for name in each.search.space}
    return [
        words(each.label),
        words(", ".join(f"{name} {value}" for name, value in chosen.items())),
        *(Entry("diverged", {"": None}) if value is None else number(value, ".2f") for value in (written, best)),
        number(len(trials), ","),
        number(each.flops / 1e12, ",.3f"),
        words(joined(each.edges) if each.edges else ""),
    ]
