"""Our figures beside the papers', each with its own budget."""

from collections.abc import Iterator

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.published import (
    PLAIN_HOURS,
    STE_EPOCHS,
    published_accuracy,
    published_baseline,
    published_gain,
    published_seconds,
)
from ensemblab.report.tables.cost import overhead_entry
from ensemblab.report.tables.differences import interval_entry
from ensemblab.report.tables.model import (
    METHOD,
    Column,
    Entry,
    Table,
    TableRow,
    listing,
    metric_entry,
    number,
    over_seeds,
    words,
)
from ensemblab.report.tables.summary import flops_entry


def published_tables(findings: Findings) -> Iterator[Table]:
    """Each is empty unless the study has a paper's own data set and network at full size."""
    if findings.plan.folds:  # the papers' figures are for the published test sets
        return
    yield _accuracy(findings)
    yield _time(findings)
    yield _ste(findings)


def _accuracy(findings: Findings) -> Table:
    def entries(arm: Arm) -> list[Entry]:
        figure = published_accuracy(arm)
        assert figure is not None
        text = f"{figure.accuracy:.2f}" + ("" if figure.sd is None else f" ± {figure.sd:.2f}")
        return [
            metric_entry(arm, "accuracy", 2),
            number(arm.results[0].epochs, ",", arm),
            Entry(text, {"": figure.accuracy, "sd": figure.sd}),
            number(figure.epochs, ",") if figure.epochs else Entry("not given"),
            words(figure.where),
        ]

    arms = [arm for arm in findings.arms if published_accuracy(arm)]
    caption = (
        f"Ours: {over_seeds(len(findings.plan.seeds))} Published: Li et al., ACM TIST 12(5), 2021. "
        "Their Table 3 copies its SGD, SWA and FGE rows from earlier papers, where SGD had fewer epochs than INE has; "
        "their Table 5 gives no budget. Recipes differ too, so this table places our numbers, and tests nothing."
    )
    held_out = dict.fromkeys(a.setting.dataset_label for a in arms if a.info.family == "ine" and a.has("val_accuracy"))
    if held_out:
        caption += f" We hold out validation images from {', '.join(held_out)}, where the paper trains on all."
    columns = [Column(title, group) for group in ("Ours", "Published") for title in ("Accuracy", "Epochs")]
    columns = [METHOD, *columns, Column("From", "Published", numeric=False)]
    return Table("published", "Test accuracy (%), beside the INE paper's", caption, columns, listing(arms, entries))


def field_table(findings: Findings) -> Table:
    """Empty unless `compare` has WRN-28-10 on the published split of CIFAR-100, at full size."""

    def entries(arm: Arm) -> list[Entry]:
        row = published_baseline(arm)
        assert row is not None
        multiple = row.core_hours and row.core_hours / PLAIN_HOURS
        budget = "not given" if multiple is None else f"{multiple:.0f}×" + ", unequal" * (multiple != 1)
        ours = [metric_entry(arm, "accuracy", 2), metric_entry(arm, "nll", 3)]
        theirs = [
            number(row.accuracy, ".1f"),
            number(row.nll, ".3f"),
            Entry(budget, {"": multiple, "in words": budget}),
        ]
        return [*ours, flops_entry(arm, "flops_training", findings.arms), *theirs, words(row.name)]

    caption = (
        f"Ours: {over_seeds(len(findings.plan.seeds))} Published: google/uncertainty-baselines, where each method has "
        "its own recipe and budget, and MC dropout is inside the residual blocks. Training is a multiple of plain "
        "training's: ours in FLOPs, theirs in core-hours. So this table places our numbers, and tests nothing."
    )
    columns = [Column(title, group) for group in ("Ours", "Published") for title in ("Accuracy (%)", "NLL", "Training")]
    columns = [METHOD, *columns, Column("As", "Published", numeric=False)]
    rows = listing(filter(published_baseline, [] if findings.plan.folds else findings.arms), entries)
    return Table("published_field", "Beside the field's published figures", caption, columns, rows)


def _time(findings: Findings) -> Table:
    sgd = {arm.setting: arm for arm in findings.arms if arm.info.id == "sgd"}

    def entries(arm: Arm) -> list[Entry]:
        seconds, reference = published_seconds(arm) or (0, 0)
        ours, theirs = metric_entry(arm, "seconds", 0), number(seconds, ",")
        if arm.info.id != "sgd":
            theirs = overhead_entry(theirs, seconds, reference)
            if arm.setting in sgd:
                ours = overhead_entry(ours, arm.spread("seconds").mean, sgd[arm.setting].spread("seconds").mean)
        return [ours, number(arm.results[0].epochs, ",", arm), theirs]

    return Table(
        "published_time",
        "Training time (s), beside the INE paper's",
        "In brackets, the overhead over SGD. The paper's Table 4 is for a Tesla V100 and PyTorch 1.1, at 300 epochs "
        "(PreResNet-164: 225), so only the overheads compare.",
        [METHOD, *map(Column, ("Ours", "Our epochs", "Published"))],
        listing((arm for arm in findings.arms if published_seconds(arm)), entries),
        timed=True,
    )


def _ste(findings: Findings) -> Table:
    rows = []
    for comparison in findings.comparisons:
        arm, difference = comparison.arm, comparison.difference
        if (gain := published_gain(arm)) is None:
            continue
        ours = [number(difference.mean, "+.2f", arm, comparison.baseline), interval_entry(comparison, "+.2f")]
        entries = [*ours, number(arm.results[0].epochs, ",", arm), number(gain, "+.1f"), number(STE_EPOCHS, ",")]
        rows.append(TableRow([words(arm.label), *entries], arm.setting.label))
    columns = [Column(title, "Ours") for title in ("Gain", "95% interval", "Epochs")]
    return Table(
        "published_ste",
        "Gain in test accuracy over dropout (points), beside the STE paper's",
        "Published: Labach et al., arXiv 1911.09669, Section 3.1. The text does not say which noise gave this gain; "
        "it is set beside dropout, which the paper finds the better one. Its other figures are not reproduced here.",
        [METHOD, *columns, Column("Gain", "Published"), Column("Epochs", "Published")],
        rows,
    )
