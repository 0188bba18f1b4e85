"""The papers' own figures, and the arms that may stand beside them.

INE: Li et al., ACM TIST 12(5), 2021. STE: Labach et al., arXiv 1911.09669.
The other methods: baselines/cifar/README.md of google/uncertainty-baselines.
"""

from dataclasses import dataclass

from ensemblab.analysis.arms import Arm
from ensemblab.config.catalog import ARCHITECTURES, SOURCES, TIMM

_CIFAR = [(source, arch) for source in ("cifar100", "cifar10") for arch in ("vgg16", "preresnet164", "wrn28x10")]
_TABLE_3: dict[str, list[tuple[float, float | None]]] = {  # in the order of _CIFAR
    "sgd": [(72.55, 0.10), (78.49, 0.36), (80.82, 0.23), (93.25, 0.16), (95.28, 0.10), (96.18, 0.11)],
    "ine": [(73.46, 0.20), (79.26, 0.22), (82.17, 0.03), (93.29, 0.05), (95.49, 0.06), (96.54, 0.05)],
    "swa": [(74.27, 0.12), (80.35, 0.16), (82.15, 0.27), (93.64, 0.18), (95.83, 0.03), (96.79, 0.05)],
    "ine_plus": [(74.39, 0.29), (80.55, 0.23), (82.37, 0.04), (93.71, 0.15), (95.84, 0.06), (96.65, 0.08)],
    "fge": [(74.26, None), (79.84, None), (82.27, None), (93.52, None), (95.45, None), (96.36, None)],
    "ine_plus_plus": [(74.65, 0.18), (80.81, 0.26), (82.44, 0.10), (93.73, 0.15), (95.89, 0.05), (96.66, 0.12)],
}
_BUDGET = {"vgg16": 300, "preresnet164": 225, "wrn28x10": 300}
_SGD_BUDGET = {"vgg16": 200, "preresnet164": 150, "wrn28x10": 200}  # of the SWA paper, whose row Table 3 copies
_NO_DISTILLATION = {("cifar100", "vgg16"): (72.16, 0.19), ("cifar10", "vgg16"): (92.89, 0.04)}

_TABLE_4 = {  # seconds on CIFAR-100
    "vgg16": {"sgd": 7_390, "swa": 7_497, "ine": 7_458, "ine_plus": 7_526},
    "preresnet164": {"sgd": 15_116, "swa": 15_405, "ine": 15_744, "ine_plus": 15_909},
    "wrn28x10": {"sgd": 22_615, "swa": 22_981, "ine": 23_701, "ine_plus": 23_924},
}

_TARGETS = ("dtd", "aircraft", "flowers102", "cars")
_TABLE_5 = {
    ("resnet101", "l2"): (65.53, 73.03, 89.41, 89.03),
    ("resnet101", "l2_swa"): (66.77, 73.49, 90.01, 88.89),
    ("resnet101", "l2sp"): (69.15, 74.17, 89.97, 89.55),
    ("resnet101", "ine_l2sp"): (71.17, 77.77, 92.00, 90.60),
    ("inception_v3", "l2"): (68.62, 79.87, 88.16, 89.74),
    ("inception_v3", "l2_swa"): (68.95, 80.26, 88.80, 89.73),
    ("inception_v3", "l2sp"): (70.43, 81.76, 88.34, 89.35),
    ("inception_v3", "ine_l2sp"): (71.28, 82.44, 91.85, 91.29),
}

_STE_GAIN = {("cifar10", "lenet5"): 3.9}
STE_EPOCHS = 256  # LeNet-5's


@dataclass(frozen=True)
class Published:
    """Test accuracy in percent. `epochs` is None where the figure's budget is not known."""

    accuracy: float
    sd: float | None
    epochs: int | None
    where: str


@dataclass(frozen=True)
class Baseline:
    """A row for WRN-28-10 on CIFAR-100. `core_hours` is its training's hours times its TPU cores, where given."""

    name: str
    accuracy: float
    nll: float
    core_hours: float | None


PLAIN_HOURS = 1.1 * 8
_BASELINES = {
    "plain": Baseline("Deterministic", 79.8, 0.875, PLAIN_HOURS),
    "batch_ensemble": Baseline("BatchEnsemble of 4", 81.9, 0.690, 5.5 * 8),
    "mimo": Baseline("MIMO", 82.0, 0.690, None),
    "mc_dropout": Baseline("MC dropout, 30 passes", 80.7, 0.785, 1.1 * 8),
    "deep_ensemble": Baseline("Ensemble of 4", 82.7, 0.666, 1.1 * 32),
}


def published_baseline(arm: Arm) -> Baseline | None:
    comparable = arm.job.arm and _stock_setting(arm) == ("cifar100", "wrn28x10")
    return _BASELINES.get(arm.results[0].method) if comparable else None


def published_accuracy(arm: Arm) -> Published | None:
    if (setting := _paper_setting(arm)) is None:
        return None
    (source, arch), method, ine = setting, arm.info.id, arm.job.settings
    if method == "ine" and ine["objective"] == "none" and ine["heads"] == 2 and setting in _NO_DISTILLATION:
        return Published(*_NO_DISTILLATION[source, arch], _BUDGET[arch], "Section 4.2")
    if method == "ine_plus" and ine["objective"] != "none" and ine["heads"] == 32 and setting == _CIFAR[0]:
        return Published(73.18, None, _BUDGET[arch], "Section 4.4.1")
    if not _as_in_tables(arm):
        return None
    if setting in _CIFAR and method in _TABLE_3:
        accuracy, sd = _TABLE_3[method][_CIFAR.index(setting)]
        if method in ("sgd", "swa", "fge"):
            return Published(accuracy, sd, _SGD_BUDGET[arch] if method == "sgd" else None, "Table 3, copied")
        return Published(accuracy, sd, _BUDGET[arch], "Table 3")
    if source in _TARGETS and (arch, method) in _TABLE_5:
        return Published(_TABLE_5[arch, method][_TARGETS.index(source)], None, None, "Table 5")
    return None


def published_seconds(arm: Arm) -> tuple[int, int] | None:
    """Table 4's time on a V100 for the arm's method, and for SGD."""
    source, arch = _paper_setting(arm) or ("", "")
    times = _TABLE_4.get(arch, {})
    known = source == "cifar100" and arm.info.id in times and _as_in_tables(arm)
    return (times[arm.info.id], times["sgd"]) if known else None


def published_gain(arm: Arm) -> float | None:
    """The points of accuracy that the STE paper reports over dropout."""
    setting = _paper_setting(arm)
    return _STE_GAIN.get(setting) if setting and arm.info.id == "ste_dropout" else None


def _as_in_tables(arm: Arm) -> bool:
    """Tables 3 and 4 have M = 2. Table 5 does not give its M."""
    ine = arm.job.settings
    if arm.variant or not arm.job.is_ine:
        return not arm.variant
    return ine["objective"] != "none" and (ine["heads"] == 2 or arm.info.family == "transfer")


def _paper_setting(arm: Arm) -> tuple[str, str] | None:
    """Only the papers' sections follow their protocols, and then only without an extension of ours."""
    extended = arm.job.is_ine and arm.job.settings["head_init"] != "random"
    return None if arm.job.arm or extended else _stock_setting(arm)


def _stock_setting(arm: Arm) -> tuple[str, str] | None:
    """The source and the architecture, if both are stock and at full size."""
    data, network = arm.results[0].runs[0].record.data, arm.job.network
    if data.source not in SOURCES or data.limit is not None or data.unfamiliar:
        return None
    full = SOURCES[data.source].size
    if network.arch.startswith(TIMM):
        stock = network.weights == "pretrained" and not network.args
        large = (data.size or full) >= full and (network.crop or network.resize or full) >= 224
        return (data.source, network.arch.removeprefix(TIMM).split(".")[0]) if stock and large else None
    if network.arch not in ARCHITECTURES or network.weights is not None:
        return None
    defaults = ARCHITECTURES[network.arch].args
    stock = all(defaults.get(name) == value for name, value in network.args.items())
    unscaled = all(size in (None, full) for size in (data.size, network.resize, network.crop))
    return (data.source, network.arch) if stock and unscaled else None
