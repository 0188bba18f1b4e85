"""The papers' own figures, beside ours and each with its own budget.

INE: Li et al., ACM TIST 12(5), 2021. STE: Labach et al., arXiv 1911.09669.
The field: baselines/cifar/README.md of google/uncertainty-baselines.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.findings import Findings
from ensemblab.config.catalog import ARCHITECTURES, SOURCES, TIMM
from ensemblab.report.tables.differences import entries_of
from ensemblab.report.tables.model import Column, Entry, Table, arm_table, measure, number, words
from ensemblab.report.tables.scores import flops, seconds_entry, seeds_of, with_overhead
from ensemblab.report.wording import joined

PLACES = "So this table places our numbers, and tests nothing."
_BUDGET = {"vgg16": 300, "preresnet164": 225, "wrn28x10": 300}
_CIFAR = list(product(("cifar100", "cifar10"), _BUDGET))
_TABLE_3: dict[str, list[tuple[float, float | None]]] = {  # mean and deviation, in the order of _CIFAR
    "sgd": [(72.55, 0.10), (78.49, 0.36), (80.82, 0.23), (93.25, 0.16), (95.28, 0.10), (96.18, 0.11)],
    "ine": [(73.46, 0.20), (79.26, 0.22), (82.17, 0.03), (93.29, 0.05), (95.49, 0.06), (96.54, 0.05)],
    "swa": [(74.27, 0.12), (80.35, 0.16), (82.15, 0.27), (93.64, 0.18), (95.83, 0.03), (96.79, 0.05)],
    "ine_plus": [(74.39, 0.29), (80.55, 0.23), (82.37, 0.04), (93.71, 0.15), (95.84, 0.06), (96.65, 0.08)],
    "fge": [(74.26, None), (79.84, None), (82.27, None), (93.52, None), (95.45, None), (96.36, None)],
    "ine_plus_plus": [(74.65, 0.18), (80.81, 0.26), (82.44, 0.10), (93.73, 0.15), (95.89, 0.05), (96.66, 0.12)],
}
_COPIED: dict[str, dict[str, int]] = {"sgd": {"vgg16": 200, "preresnet164": 150, "wrn28x10": 200}, "swa": {}, "fge": {}}
_TABLE_4 = {  # seconds
    ("cifar100", "vgg16"): {"sgd": 7_390, "swa": 7_497, "ine": 7_458, "ine_plus": 7_526},
    ("cifar100", "preresnet164"): {"sgd": 15_116, "swa": 15_405, "ine": 15_744, "ine_plus": 15_909},
    ("cifar100", "wrn28x10"): {"sgd": 22_615, "swa": 22_981, "ine": 23_701, "ine_plus": 23_924},
}
_TRANSFER = list(product(("resnet101", "inception_v3"), ("dtd", "aircraft", "flowers102", "cars")))
_TABLE_5 = {  # in the order of _TRANSFER
    "l2": (65.53, 73.03, 89.41, 89.03, 68.62, 79.87, 88.16, 89.74),
    "l2_swa": (66.77, 73.49, 90.01, 88.89, 68.95, 80.26, 88.80, 89.73),
    "l2sp": (69.15, 74.17, 89.97, 89.55, 70.43, 81.76, 88.34, 89.35),
    "ine_l2sp": (71.17, 77.77, 92.00, 90.60, 71.28, 82.44, 91.85, 91.29),
}
_ABLATIONS = {
    ("cifar100", "ine", "2 heads without distillation"): {"accuracy": 72.16, "sd": 0.19, "where": "Section 4.2"},
    ("cifar10", "ine", "2 heads without distillation"): {"accuracy": 92.89, "sd": 0.04, "where": "Section 4.2"},
    ("cifar100", "ine_plus", "32 heads"): {"accuracy": 73.18, "where": "Section 4.4.1"},
}
_FIELD: dict[str, dict[str, Any]] = {  # `training` is in TPU core-hours, as a multiple of plain training's 1.1 × 8
    "plain": {"accuracy": 79.8, "nll": 0.875, "training": 1, "where": "Deterministic"},
    "batch_ensemble": {"accuracy": 81.9, "nll": 0.690, "training": 5, "where": "BatchEnsemble of 4"},
    "mimo": {"accuracy": 82.0, "nll": 0.690, "where": "MIMO"},
    "mc_dropout": {"accuracy": 80.7, "nll": 0.785, "training": 1, "where": "MC dropout, 30 passes"},
    "deep_ensemble": {"accuracy": 82.7, "nll": 0.666, "training": 4, "where": "Ensemble of 4"},
}


def published_tables(findings: Findings) -> Iterator[Table]:
    """Each is empty unless the study has a paper's own data set and network at full size."""
    rows = {arm: row for arm in findings.arms if (row := published(arm))}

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


def published(arm: Arm) -> dict[str, Any]:
    """What is published for the arm's data, network and method, and `where`. Empty if nothing is."""
    setting, case, method = _stock_setting(arm) or ("", ""), _case(arm), arm.results[0].method
    source, arch = setting
    if case == "field" and setting == ("cifar100", "wrn28x10"):
        return _FIELD.get(method, {})
    if arch == "vgg16" and case and (found := _ABLATIONS.get((source, method, case))):
        return {**found, "epochs": _BUDGET[arch]}
    if case == "paper" and setting in _CIFAR and method in _TABLE_3:
        (accuracy, sd), seconds = _TABLE_3[method][_CIFAR.index(setting)], _TABLE_4.get(setting, {}).get(method)
        where, epochs = "Table 3" + ", copied" * (method in _COPIED), _COPIED.get(method, _BUDGET).get(arch)
        return {"accuracy": accuracy, "sd": sd, "epochs": epochs, "seconds": seconds, "where": where}
    if case == "paper" and (arch, source) in _TRANSFER and method in _TABLE_5:
        return {"accuracy": _TABLE_5[method][_TRANSFER.index((arch, source))], "where": "Table 5"}
    if (case, *setting, method) == ("paper", "cifar10", "lenet5", "ste_dropout"):
        return {"gain": 3.9, "epochs": 256}
    return {}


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
    if data.source not in SOURCES or data.limit is not None or data.unfamiliar or data.folds:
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
