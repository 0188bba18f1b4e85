"""The papers' own figures, beside ours and each with its own budget.

INE: Li et al., ACM TIST 12(5), 2021. STE: Labach et al., arXiv 1911.09669.
The field: baselines/cifar/README.md of google/uncertainty-baselines. Its `training` is in TPU core-hours, as a
multiple of plain training's 1.1 × 8. `seconds` are from the INE paper's Table 4.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.findings import Findings
from ensemblab.config.catalog import ARCHITECTURES, SOURCES, TIMM
from ensemblab.report.tables.differences import entries_of
from ensemblab.report.tables.model import Column, Entry, Table, arm_table, measure, number, words
from ensemblab.report.tables.scores import flops, seconds_entry, seeds_of, with_overhead
from ensemblab.report.wording import joined

PLACES = "So this table places our numbers, and tests nothing."
FIGURES = Path(__file__).with_name("published.csv")


def published_tables(findings: Findings) -> Iterator[Table]:
    """Each is empty unless the study has a paper's own data set and network at full size."""
    rows = published(findings.arms)

    def theirs(field: str, title: str, form: str) -> Column:
        def entry(arm: Arm) -> Entry:
            value, sd = rows[arm].get(field), rows[arm].get("sd") if field == "accuracy" else None
            text = "not given" if value is None else form.format(value) + (f" ± {sd:.2f}" if sd else "")
            return Entry(text, {"": value} | ({"sd": sd} if sd else {}))

        return Column(title, entry, "Published")

    accuracy, epochs = (
        measure("accuracy", "Accuracy (%)", 2, group="Ours"),
        measure("epochs", "Epochs", 0, group="Ours", deviation=False),
    )
    source = Column("From", lambda arm: words(rows[arm]["where"]), "Published", numeric=False)
    their_epochs, ours = theirs("epochs", "Epochs", "{:.0f}"), f"Ours: {seeds_of(findings.arms)} Published:"

    arms = [arm for arm, row in rows.items() if "accuracy" in row and "nll" not in row]
    caption = (
        f"{ours} Li et al., ACM TIST 12(5), 2021. Their Table 3 copies its SGD, SWA and FGE rows from earlier papers, "
        f"where SGD had fewer epochs than INE has. Their Table 5 gives no budget, and recipes differ too. {PLACES}"
    )
    if held := [arm.setting.dataset_label for arm in arms if arm.info.family == "ine" and arm.has("val_accuracy")]:
        caption += f" We hold out validation images from {joined(held)}, where the paper trains on all."
    columns = [accuracy, epochs, theirs("accuracy", "Accuracy (%)", "{:.2f}"), their_epochs, source]
    yield arm_table("published", "Test accuracy, beside the INE paper's", caption, arms, columns)

    def their_seconds(arm: Arm) -> Entry:
        own, plain = rows[arm]["seconds"], rows[arm.plain]["seconds"] if arm.plain in rows and arm.plain else None
        return with_overhead(number(own, ",.0f"), plain and own / plain)

    caption = (
        "In brackets, the overhead over SGD. The paper's Table 4 is for a Tesla V100 and PyTorch 1.1, at 300 epochs "
        "(PreResNet-164: 225), so only the overheads compare."
    )
    columns = [Column("Seconds", seconds_entry, "Ours"), epochs, Column("Seconds", their_seconds, "Published")]
    arms = [arm for arm, row in rows.items() if row.get("seconds")]
    yield arm_table("published_time", "Training time, beside the INE paper's", caption, arms, columns)

    compared = findings.compare("accuracy") if rows else ()
    gains = {c.arm: entries_of(c) for c in compared if "gain" in rows.get(c.arm, ()) and c.baseline is c.arm.plain}
    caption = (
        "Published: Labach et al., arXiv 1911.09669, Section 3.1. The text does not say which noise gave this gain. "
        "It is set beside dropout, which the paper finds the better one. Its other figures are not reproduced here."
    )
    columns = [Column("Gain", lambda arm: gains[arm][2], "Ours"), Column("95% interval", lambda a: gains[a][3], "Ours")]
    columns += [epochs, theirs("gain", "Gain", "{:+.1f}"), their_epochs]
    title = "Gain in test accuracy over dropout (points), beside the STE paper's"
    yield arm_table("published_ste", title, caption, list(gains), columns)

    caption = (
        f"{ours} google/uncertainty-baselines, where each method has its own recipe and budget, and MC dropout is in "
        f"the residual blocks. Training is relative to plain training's: ours in FLOPs, theirs in core-hours. {PLACES}"
    )
    columns = [accuracy, measure("nll", "NLL", 3, group="Ours"), flops("flops_training", "Training", "Ours")]
    columns += [theirs("accuracy", "Accuracy (%)", "{:.1f}"), theirs("nll", "NLL", "{:.3f}")]
    columns += [theirs("training", "Training", "{:.0f}×"), source]
    arms = [arm for arm, row in rows.items() if "nll" in row]
    yield arm_table("published_field", "Beside the field's published figures", caption, arms, columns)


def published(arms: Sequence[Arm]) -> dict[Arm, dict[Any, Any]]:
    """What is published for each arm's data, network and method, if anything is, and `where`."""
    known = {tuple(row.iloc[:4]): row.dropna().to_dict() for _, row in pd.read_csv(FIGURES).iterrows()}
    keys = {arm: (*(_stock_setting(arm) or ()), _case(arm), arm.results[0].method) for arm in arms}
    return {arm: known[key] for arm, key in keys.items() if key in known}


def _case(arm: Arm) -> str | None:
    """Only the papers' sections follow their protocols, and then only without an extension of ours."""
    ine = arm.job.settings
    if arm.job.arm:
        return "field"
    if not arm.job.is_ine:
        return "paper"
    if ine["head_init"] != "random":
        return None
    if ine["objective"] == "none":
        return f"{ine['heads']} heads without distillation"
    as_in_tables = ine["heads"] == 2 or arm.info.family == "transfer"  # Table 5 does not give its M
    return "paper" if as_in_tables and not arm.variant else f"{ine['heads']} heads"


def _stock_setting(arm: Arm) -> tuple[str, str] | None:
    """The source and the architecture, if both are stock and at full size, and the test set is the published one."""
    data, network = arm.results[0].runs[0].record.data, arm.job.network
    altered = data.limit or data.train_images or data.label_noise or data.unfamiliar or data.folds
    if data.source not in SOURCES or altered:
        return None
    full = SOURCES[data.source].size
    if network.arch.startswith(TIMM):
        stock = network.weights == "pretrained" and not network.args
        large = (data.size or full) >= full and (network.crop or network.resize or full) >= 224
        return (data.source, network.arch.removeprefix(TIMM).split(".")[0]) if stock and large else None
    if network.arch not in ARCHITECTURES or network.weights is not None:
        return None
    stock = all(ARCHITECTURES[network.arch].args.get(name) == value for name, value in network.args.items())
    unscaled = all(size in (None, full) for size in (data.size, network.resize, network.crop))
    return (data.source, network.arch) if stock and unscaled else None
