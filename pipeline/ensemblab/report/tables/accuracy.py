"""The papers' main tables: accuracy for each family of methods, in the layout of its paper."""

from collections.abc import Iterator, Sequence
from functools import partial

from ensemblab.analysis.arms import Arm, grouped
from ensemblab.analysis.findings import Findings
from ensemblab.report.names import for_family
from ensemblab.report.tables.model import METHOD, Column, Table, blocks, grid, metric_entry, over_seeds

BOLD = "The best mean is bold, which does not make its lead real: see the paired differences."

_accuracy = partial(metric_entry, metric="accuracy", digits=2, best=1)
_loss = partial(metric_entry, metric="nll", digits=3, best=-1)


def accuracy_tables(findings: Findings) -> Iterator[Table]:
    seeds = len(findings.plan.seeds)
    families = grouped(findings.every_arm, lambda arm: arm.info.family)
    for family, arms in families.items():
        caption = f"{over_seeds(seeds)} {_budgets(arms, seeds)} {BOLD}"
        datasets = {arm.setting.dataset: arm.setting.dataset_label for arm in arms}.values()
        if family == "ste":
            columns = [Column(title, dataset) for dataset in datasets for title in ("Loss", "Accuracy")]
            title, rows = "STE layers: test loss (nats) and accuracy (%)", blocks(arms, [_loss, _accuracy])
            yield Table("ste", title, caption, [METHOD, *columns], rows, "Model")
        elif family == "transfer":
            title, rows = "Transfer learning: test accuracy (%)", blocks(arms, [_accuracy])
            yield Table("transfer", title, caption, [METHOD, *map(Column, datasets)], rows, "Model")
        else:
            name, title = for_family(family, "accuracy", "Test accuracy (%)", families)
            yield Table(name, title, caption, *grid(arms, _accuracy), "Section")


def _budgets(arms: Sequence[Arm], seeds: int) -> str:
    """Read from the runs, so that the caption cannot promise an equality that they lack."""
    arms = [arm for arm in arms if not arm.diverged]
    if not (paired := [arm for arm in arms if arm.per_seed]):
        return "Every method diverged."
    paired = [arm for arm in paired if arm.info.budgeted] or paired
    budgets = {(arm.setting, arm.results[0].epochs) for arm in paired}
    if len(budgets) > len({setting for setting, _ in budgets}):
        return "The methods' budgets are not equal: see the table of parameters."
    counts = [epochs for _, epochs in budgets]
    epochs = " to ".join(map(str, sorted({min(counts), max(counts)})))
    sentences = [f"For one data set and model, every method has the same budget ({epochs} epochs)"]
    sentences[0] += ", its teacher's included." if any(arm.job.teacher for arm in paired) else "."
    if several := list(dict.fromkeys(arm.info.label for arm in paired if arm.results[0].networks > 1)):
        sentences.append(f"Several networks at inference: {', '.join(several)}.")
    if cheap := list(dict.fromkeys(arm.info.label for arm in arms if not arm.info.budgeted)):
        sentences.append(f"The exception, far below that budget: {', '.join(cheap)}.")
    if not all(arm.per_seed for arm in arms):
        sentences.append(f"The deep ensemble is one result from all seeds at {seeds} times the budget, and never bold.")
    return " ".join(sentences)
