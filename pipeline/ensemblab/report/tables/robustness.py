"""Shift, unfamiliar images and abstaining: the scores, and the paired differences in the main ones."""

from collections.abc import Iterator, Mapping

from ensemblab.analysis.contrasts import contrast
from ensemblab.analysis.findings import Findings
from ensemblab.config.evaluation import CORRUPTIONS
from ensemblab.report.tables.differences import difference_table
from ensemblab.report.tables.model import METHOD, Column, Table, listing, metric_entry, over_seeds
from ensemblab.report.tables.summary import mean_entry
from ensemblab.report.wording import joined

OURS = "The corruptions are ensemblab's own, so these figures do not compare with CIFAR-10-C's."
_QUALITY = {"accuracy": ("Accuracy (%)", 2, 1), "nll": ("NLL", 3, -1), "ece": ("ECE", 3, -1)}
_DETECTORS = {"": "Top probability", "_entropy": "Entropy", "_information": "Mutual information"}

Layout = Mapping[str, tuple[str, str, int, int]]  # a score's group, title and digits, and whether more is better


def shift_tables(findings: Findings) -> Iterator[Table]:
    asked, labels = findings.plan.evaluate, findings.plan.labels
    layout = {f"shift_{name}": ("Corrupted", *form) for name, form in _QUALITY.items()}
    for other in asked.shifted:
        layout |= {f"shifted_{name}.{other}": (labels[f"dataset/{other}"], *form) for name, form in _QUALITY.items()}
    caption = f"Corrupted is the mean over {len(CORRUPTIONS)} corruptions at five severities. {OURS}" * asked.shift
    yield _table(findings, "shift", "Under shift", caption, layout)
    layout = {f"shift_accuracy_{name}": ("", name.capitalize(), 1, 1) for name in CORRUPTIONS}
    yield _table(findings, "corruptions", "Accuracy (%) by corruption", f"Over the five severities. {OURS}", layout)
    yield _differences(findings, "shift_accuracy", "accuracy under corruption (points)", 2)
    yield _differences(findings, "shift_nll", "NLL under corruption (nats)", 3, "Lower is better. ")
    for other in asked.shifted:
        yield _differences(
            findings, f"shifted_accuracy.{other}", f"accuracy on {labels[f'dataset/{other}']} (points)", 2
        )


def unfamiliar_tables(findings: Findings) -> Iterator[Table]:
    plan = findings.plan
    sets = {
        data.name: f"held-out classes of {plan.labels[f'dataset/{data.name}']}"
        for data in plan.datasets
        if data.unfamiliar
    }
    sets |= {name: plan.labels[f"dataset/{name}"] for name in plan.evaluate.ood if name not in sets}
    if not sets:
        return
    layout: dict[str, tuple[str, str, int, int]] = {}
    for ending, detector in _DETECTORS.items():
        layout |= {f"ood_auroc{ending}": (detector, "AUROC", 3, 1), f"ood_fpr95{ending}": (detector, "FPR", 3, -1)}
    caption = (
        f"Test images against {joined(sets.values())}{', as the mean over these' * (len(sets) > 1)}. An AUROC of 0.5 "
        "is chance. FPR is the share of unfamiliar images that pass a threshold which 95% of the test images pass. "
        "Mutual information needs several members at inference."
    )
    yield _table(findings, "unfamiliar", "Telling unfamiliar images apart", caption, layout)
    layout = {f"ood_auroc.{name}": ("", label[:1].upper() + label[1:], 3, 1) for name, label in sets.items()}
    yield _table(findings, "unfamiliar_sets", "AUROC for each unfamiliar set", "By top probability.", layout)
    yield _differences(findings, "ood_auroc", "AUROC by top probability", 3)


def abstaining_table(findings: Findings) -> Table:
    layout = {f"accuracy_at_{share}": ("Accuracy (%) at a coverage of", f"{share}%", 2, 1) for share in (80, 95)}
    layout |= {"accuracy": ("Accuracy (%) at a coverage of", "100%", 2, 1), "aurc": ("", "AURC", 4, -1)}
    caption = (
        "A model answers only where its top probability is highest. AURC is the area under its risk-coverage curve."
    )
    return _table(findings, "abstaining", "Abstaining on the test set", caption, layout)


def latency_table(findings: Findings) -> Table:
    machines = sorted({result.timed_on for result in findings.results if result.timed_on})
    caption = (
        f"For one image, in float32. Measured on: {'; '.join(machines)}. It drifts with the load, and earns no verdict."
    )
    return _table(findings, "latency", "Latency (ms)", caption, {"latency_ms": ("", "Latency", 2, 0)})


def _table(findings: Findings, name: str, title: str, caption: str, layout: Layout) -> Table:
    """Of the arms and the scores that there are."""
    layout = {score: form for score, form in layout.items() if any(arm.has(score) for arm in findings.arms)}
    arms = [arm for arm in findings.arms if any(map(arm.has, layout))]
    wide = len(layout) > 6
    entry, seeds = (
        (mean_entry, "Means over the seeds.") if wide else (metric_entry, over_seeds(len(findings.plan.seeds)))
    )
    rows = listing(arms, lambda arm: [entry(arm, score, *form[2:]) for score, form in layout.items()])
    columns = [METHOD, *(Column(heading, group) for group, heading, *_ in layout.values())]
    return Table(name, title, f"{seeds} {caption}".strip(), columns, rows)


def _differences(findings: Findings, score: str, what: str, digits: int, preface: str = "") -> Table:
    comparisons = contrast(findings.comparisons, score, findings.other_groups | findings.groups)
    return difference_table(findings, f"differences_{score}", what, comparisons, digits, preface)
