"""The tables of scores and costs, each described by its columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ensemblab.analysis.arms import Arm, Spread, by_setting, grouped
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.metrics import recall
from ensemblab.analysis.tuning import TunedArm
from ensemblab.config.sections import CORRUPTIONS
from ensemblab.report.tables.model import (
    BLANK,
    Column,
    Entry,
    Row,
    Table,
    arm_table,
    measure,
    number,
    spread_entry,
    words,
)
from ensemblab.report.wording import SCORES, counted, for_family, joined, over_seeds, signed, with_prefix

BOLD = "Bold marks the best mean within the budget, whether or not its lead is real."
OUR_CORRUPTIONS = "The corruptions are ensemblab's own, so these figures do not compare with CIFAR-10-C's."
_QUALITY = {"accuracy": ("Accuracy (%)", 2, 1), "nll": ("NLL", 3, -1), "ece": ("ECE", 3, -1)}


def seeds_of(arms: Sequence[Arm]) -> str:
    return over_seeds(len(arm.results) for arm in arms)


def summary_table(findings: Findings) -> Table:
    score, arms = findings.plan.score, findings.every_arm
    columns = [
        measure(f"val_{score}", f"{SCORES[score].capitalize()} (%)", 2, 1, "Validation", deviation=False),
        *(measure(name, f"{SCORES[name].capitalize()} (%)", 2, 1, "Test") for name in {"accuracy": 0, score: 0}),
        measure("nll", "NLL", 3, -1, "Test", deviation=False),
        measure("shift_accuracy", "Accuracy (%)", 2, 1, "Corrupted", deviation=False),
        measure("ood_auroc", "AUROC", 3, 1, "Unfamiliar", deviation=False),
        flops("flops_training", "To train"),
        flops("flops_inference", "For one image"),
    ]
    caption = (
        f"{seeds_of(arms)} {BOLD} NLL is the negative log-likelihood, and lower is better. "
        "FLOPs include any teacher's, and the brackets compare them with plain training's."
    )
    return arm_table("summary", "Quality and cost", caption, arms, columns)


def flops(metric: str, title: str, group: str = "FLOPs") -> Column:
    def entry(arm: Arm) -> Entry:
        if not arm.has(metric):
            return BLANK
        count, multiple = arm.spread(metric).mean, arm.ratio(metric, arm if arm.info.plain else arm.plain)
        basis = [f"{with_prefix(result.value(metric))} in {result.folders}" for result in arm.results]
        text = with_prefix(count) + (f" ({multiple:.2f}×)" if multiple else "")
        return Entry(text, {"": count, "multiple": multiple}, basis, [result.run for result in arm.results])

    return Column(title, entry, group)


def paper_tables(findings: Findings) -> Iterator[Table]:
    """Accuracy for each family of methods, in the layout of its paper."""
    families = grouped(findings.every_arm, lambda arm: arm.info.family)
    accuracy, loss = measure("accuracy", "Accuracy", 2, 1), measure("nll", "Loss", 3, -1)
    for family, arms in families.items():
        caption = f"{seeds_of(arms)} {_budgets(arms)} {BOLD}"
        if family == "ste":
            title = "STE layers: test loss (nats) and accuracy (%)"
            yield arm_table("ste", title, caption, arms, [loss, accuracy], "datasets")
        elif family == "transfer":
            yield arm_table("transfer", "Transfer learning: test accuracy (%)", caption, arms, [accuracy], "datasets")
        else:
            name, title = for_family(family, "accuracy", "Test accuracy (%)", families)
            yield arm_table(name, title, caption, arms, [accuracy], "settings")


def _budgets(arms: Sequence[Arm]) -> str:
    """Read from the runs, so that the caption cannot promise an equality that they lack."""
    ratios = {arm: arm.ratio("epochs", arm.plain) or 1 for arm in arms if arm.results}
    usual = sorted({arm.results[0].epochs for arm, ratio in ratios.items() if ratio == 1})
    others = [f"{arm.label} ({ratio:.3g}× that)" for arm, ratio in ratios.items() if ratio != 1]
    epochs = usual and joined(map(str, usual), "or")
    budget = f"The budget is {epochs} epochs, any teacher's included" if usual else "None finished"
    return budget + (f", except for {joined(others)}." if others else ".")


def file_tables(findings: Findings) -> Iterator[Table]:
    """The page has their numbers elsewhere."""
    arms, seeds = findings.arms, seeds_of(findings.arms)
    titles = {"val_accuracy": "Validation", "accuracy": "Test", "balanced_accuracy": "Test, balanced"}
    columns = [measure(*each, 2, 1) for each in titles.items()]
    yield arm_table("balanced_accuracy", "Validation, test and balanced accuracy (%)", seeds, arms, columns)
    yield arm_table("latency", "Latency (ms)", seeds, arms, [measure("latency_ms", "Latency", 2)])
    chosen, columns = {c.arm: c for c in findings.choices if c.chosen}, []
    columns += [Column("Run", lambda arm: words(chosen[arm].run), numeric=False)]
    columns += [Column("Validation (%)", lambda arm: number(chosen[arm].result.val_accuracy, ".2f"))]
    columns += [Column("Test (%)", lambda arm: number(chosen[arm].result.accuracy, ".2f"))]
    yield arm_table("export", "The run to export", "It was chosen on validation images.", list(chosen), columns)


def time_tables(findings: Findings) -> Iterator[Table]:
    families = grouped(findings.arms, lambda arm: arm.info.family)
    for family, arms in families.items():
        environments = [run.record.environment for arm in arms for result in arm.results for run in result.runs]
        machines = sorted({f"{each.device}, {counted(each.threads, 'thread')}" for each in environments})
        caption = (
            f"{seeds_of(arms)} In brackets, the overhead over plain training. A teacher's time is charged to each "
            f"method that uses it, and evaluation to none. Measured on: {'; '.join(machines)}. "
            + ("Times from different devices do not compare." if len(machines) > 1 else "Time drifts with its load.")
        )
        name, title = for_family(family, "time", "Training time (s)", families)
        yield arm_table(name, title, caption, arms, [Column("", seconds_entry)], "settings")


def seconds_entry(arm: Arm) -> Entry:
    digits = int((arm.plain or arm).spread("seconds").mean < 100)
    return with_overhead(measure("seconds", "", digits).entry(arm), arm.ratio("seconds", arm.plain))


def with_overhead(entry: Entry, ratio: float | None) -> Entry:
    if ratio is None:
        return entry
    overhead = 100 * (ratio - 1)
    text = f"{entry.text} ({signed(overhead, '+.1f')}%)"
    return replace(entry, text=text, values={**entry.values, "overhead %": overhead})


def parameter_table(findings: Findings) -> Table:
    counts = {"parameters_trained": "Trained", "parameters_inference": "At inference", "networks": "Networks"}
    columns = [measure(*each, 0, deviation=False) for each in (*counts.items(), ("epochs", "Epochs"))]
    columns += [measure("latency_ms", "Latency (ms)", 2)]
    caption = "Parameters at inference are counted after heads and STE layers are folded. Epochs include the teacher's."
    if machines := sorted({result.timed_on for result in findings.results if result.timed_on}):
        caption += f" Latency is for one image in float32, on: {'; '.join(machines)}."
    return arm_table("parameters", "Parameters and budgets", caption, findings.arms, columns)


def uncertainty_tables(findings: Findings) -> Iterator[Table]:
    arms, seeds = findings.arms, seeds_of(findings.arms)
    titles = {"nll": "NLL", "nll_scaled": "Scaled NLL", "brier": "Brier", "ece": "ECE"}
    columns = [measure(metric, title, 3, -1) for metric, title in titles.items()]
    caption = (
        f"{seeds} Lower is better. Scaling fits a temperature on validation images, or else on the other half of the "
        "test set."
    )
    if any(arm.has("ensemble_equivalent") for arm in arms):
        caption += " The ensemble equivalent is how many plain networks reach that scaled NLL: higher is better."
    columns += [measure("ensemble_equivalent", "Ensemble equivalent", 2, 1)]
    yield arm_table("calibration", "Calibration on the test set", caption, arms, columns)
    titles = {"accuracy": "Accuracy (%)", "head_accuracy": "Member accuracy (%)", "disagreement": "Disagreement (%)"}
    caption = f"{seeds} Members are heads, or networks whose probabilities are averaged. Disagreement is between two."
    ensembles, columns = [arm for arm in arms if arm.has("head_accuracy")], [measure(*t, 2) for t in titles.items()]
    yield arm_table("diversity", "Diversity on the test set", caption, ensembles, columns)
    columns = [measure(f"accuracy_at_{share}", f"Surest {share}%", 2, 1, "Accuracy (%)") for share in (80, 95)]
    columns += [measure("accuracy", "All", 2, 1, "Accuracy (%)"), measure("aurc", "AURC", 4, -1)]
    caption = f"{seeds} A model answers only where it is surest. AURC is the area under its risk-coverage curve."
    yield arm_table("abstaining", "Abstaining on the test set", caption, arms, columns)


def robustness_tables(findings: Findings) -> Iterator[Table]:
    """Each is empty unless the study evaluates on such images."""
    plan, arms, seeds = findings.plan, findings.arms, seeds_of(findings.arms)
    labels = {data.name: plan.labels[f"dataset/{data.name}"] for data in plan.datasets}
    columns = [measure(f"shift_{name}", *form, "Corrupted") for name, form in _QUALITY.items()]
    for other in plan.evaluate.shifted:
        columns += [measure(f"shifted_{name}.{other}", *form, labels[other]) for name, form in _QUALITY.items()]
    caption = f"Corrupted is the mean over {len(CORRUPTIONS)} corruptions at five severities. {OUR_CORRUPTIONS}"
    yield arm_table("shift", "Under shift", f"{seeds} {caption * plan.evaluate.shift}", arms, columns)
    columns = [measure(f"shift_accuracy_{name}", name.capitalize(), 1, 1, deviation=False) for name in CORRUPTIONS]
    yield arm_table("corruptions", "Accuracy (%) by corruption", "Means over seeds and severities.", arms, columns)
    columns = [
        measure(f"ood_{metric}{ending}", title, 3, best, detector, deviation=False)
        for ending, detector in {"": "Top probability", "_entropy": "Entropy", "_information": "Information"}.items()
        for metric, title, best in (("auroc", "AUROC", 1), ("fpr95", "FPR", -1))
    ]
    caption = (
        "Means over the seeds, and over the unfamiliar data sets and held-out classes. An AUROC of 0.5 is chance. "
        "FPR is the share of unfamiliar images that pass a threshold which 95% of the test images pass."
    )
    yield arm_table("unfamiliar", "Telling unfamiliar images apart", caption, arms, columns)
    columns = [measure(f"ood_auroc.{name}", label, 3, 1) for name, label in labels.items()]
    yield arm_table("unfamiliar_sets", "AUROC for each unfamiliar set", f"{seeds} By top probability.", arms, columns)


def recall_tables(findings: Findings) -> Iterator[Table]:
    for setting, arms in by_setting(arm for arm in findings.arms if not arm.variant).items():
        names = arms[0].results[0].runs[0].record.classes
        counts = np.bincount(arms[0].results[0].predictions.labels, minlength=len(names)).tolist()
        recalls = [np.array([recall(result.predictions) for result in arm.results]).T.tolist() for arm in arms]
        rows = [
            Row([words(name), number(n, ","), *(spread_entry(Spread.of(each), 1) if n else BLANK for each in by_arm)])
            for name, n, *by_arm in zip(names, counts, *recalls, strict=True)
        ]
        columns = [Column("Class", numeric=False), Column("Images"), *(Column(arm.label) for arm in arms)]
        title = f"Test recall (%) for each class: {setting.label}"
        yield Table(f"recall.{setting.dataset}.{setting.model}", title, seeds_of(arms), columns, rows, arms)


def tuning_table(findings: Findings) -> Table:
    def row(each: TunedArm) -> Row:
        values = (f"{name} {'at its default' if value is None else value}" for name, value in each.values.items())
        scores = [trial[f"val_{score}"] for trial in (each.trials[0], *(t for t in each.trials if t["chosen"]))]
        entries = [Entry("diverged", {"": None}) if value is None else number(value, ".2f") for value in scores]
        entries += [number(len(each.trials), ","), Entry(with_prefix(each.flops), {"": each.flops})]
        return Row([words(each.label), words(", ".join(values)), *entries], each.setting.label)

    score, tuned = findings.plan.score, sorted(findings.tuning, key=lambda each: each.setting.label)
    caption = (
        f"The validation {SCORES[score]} (%) of the first trial and of the best, with a seed that no reported run "
        "uses. The best of several trials is partly luck, so do not quote these scores. A method gets up to two spare "
        "trials if its best learning rate is the highest or lowest tried. "
        "Settings that are not listed stayed as written. Every trial is in tuning.csv."
    )
    columns = [Column(title, numeric=False) for title in ("Method", "Chosen")]
    columns += map(Column, ("First trial (%)", "Best trial (%)", "Trials", "FLOPs"))
    return Table("tuning", "Chosen settings", caption, columns, list(map(row, tuned)), [t.arm for t in tuned if t.arm])
