"""What is known of the built-in data sets, networks and the papers' methods without loading any of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

TIMM = "timm/"
HUB = "timm/hf-hub:"
Paper = Literal["ine", "ste", "transfer"]
Family = Paper | Literal["compare"]
FAMILIES: tuple[Paper, ...] = ("ine", "ste", "transfer")
PHASES = ("teacher", "ine", "ste", "transfer", "compare")  # the training stages, in dvc.yaml's order


@dataclass(frozen=True)
class Source:
    label: str
    train_images: int
    classes: int
    size: int
    channels: int = 3
    has_validation: bool = False


SOURCES = {
    "fashion-sample": Source("Fashion-MNIST sample", 5_000, 10, 28, channels=1),
    "fashion-mnist": Source("Fashion-MNIST", 60_000, 10, 28, channels=1),
    "cifar10": Source("CIFAR-10", 50_000, 10, 32),
    "cifar100": Source("CIFAR-100", 50_000, 100, 32),
    "svhn": Source("SVHN", 73_257, 10, 32),
    "dtd": Source("DTD", 1_880, 47, 256, has_validation=True),
    "aircraft": Source("Aircraft", 3_334, 100, 256, has_validation=True),
    "flowers102": Source("Flowers 102", 1_020, 102, 256, has_validation=True),
    "cars": Source("Cars", 8_144, 196, 256),
    "imagenet": Source("ImageNet", 1_281_167, 1_000, 256),
}


@dataclass(frozen=True)
class Architecture:
    """`features` is N, the width that INE's heads divide. It is in proportion to the `width` argument."""

    label: str
    features: int
    hidden_dense: bool = False
    linear_classifier: bool = True
    args: Mapping[str, int] = field(default_factory=dict)
    depth_rule: tuple[int, int] = (1, 0)  # a depth is a·n + b, for n blocks in a stage

    def features_with(self, args: Mapping[str, object]) -> int:
        width = args.get("width")
        return self.features * width // self.args["width"] if isinstance(width, int) else self.features


ARCHITECTURES = {
    "small-cnn": Architecture("Small CNN", 64, args={"width": 16}),
    "small-lenet": Architecture("Small LeNet", 84, hidden_dense=True),
    "vgg16": Architecture("VGG-16", 512, hidden_dense=True, linear_classifier=False),
    "preresnet164": Architecture("PreResNet-164", 256, args={"depth": 164, "width": 1}, depth_rule=(9, 2)),
    "wrn28x10": Architecture("WRN-28-10", 640, args={"depth": 28, "width": 10}, depth_rule=(6, 4)),
    "mlp": Architecture("MLP", 2048, hidden_dense=True, args={"width": 2048}),
    "lenet5": Architecture("LeNet-5", 84, hidden_dense=True),
    "alexnet": Architecture("AlexNet", 4096, hidden_dense=True),
}


@dataclass(frozen=True)
class MethodInfo:
    """An arm. `family` is its section of params.yaml, `stage` the phase that trains it, and `code` its method's class.

    `teacher` is the arm whose run it builds on. An arm that `pools` trains nothing: it averages the probabilities
    of that arm's seeds, or of each of its runs and their own teacher. A `compared` arm has a row in the tables; the
    others only serve as teachers, on a part of the budget. A section's `plain` arm is the baseline of all its others.
    """

    id: str
    label: str
    family: Family
    stage: str | None = None
    code: str | None = None
    teacher: str | None = None
    baselines: tuple[str, ...] = ()
    has_variants: bool = False
    compared: bool = True
    pools: Literal["seeds", "teacher"] | None = None
    plain: bool = False
    budgeted: bool = True


_ALL = (
    MethodInfo("sgd", "SGD", "ine", "teacher", "sgd:Sgd", plain=True),
    MethodInfo("sgd_teacher", "SGD teacher", "ine", "teacher", "sgd:Sgd", compared=False),
    MethodInfo("ine", "INE", "ine", "ine", "ine:Ine", "sgd_teacher", ("sgd",), True),
    MethodInfo("swa", "SWA", "ine", "teacher", "swa:Swa", baselines=("sgd",)),
    MethodInfo("ine_plus", "INE+", "ine", "ine", "ine:Ine", "swa", ("swa",), True),
    MethodInfo("fge", "FGE", "ine", "ine", "fge:Fge", "sgd_teacher", ("sgd",)),
    MethodInfo("ine_plus_plus", "INE++", "ine", None, None, "ine_plus", ("fge",), True, pools="teacher"),
    MethodInfo("deep_ensemble", "Deep ensemble", "ine", teacher="sgd", pools="seeds"),
    MethodInfo("dense", "No regularisation", "ste", "ste", "ste:Dense"),
    MethodInfo("dropout", "Dropout", "ste", "ste", "ste:Dropout", plain=True),
    MethodInfo("ste_dropout", "STE (dropout)", "ste", "ste", "ste:Ste", baselines=("dropout",)),
    MethodInfo("ste_dropconnect", "STE (dropconnect)", "ste", "ste", "ste:SteDropconnect", baselines=("dropout",)),
    MethodInfo("l2", "L²", "transfer", "transfer", "transfer:L2", plain=True),
    MethodInfo("l2_swa", "L² + SWA", "transfer", "transfer", "transfer:L2Swa", baselines=("l2",)),
    MethodInfo("l2sp", "L²-SP", "transfer", "transfer", "transfer:L2Sp", baselines=("l2",)),
    MethodInfo("l2sp_teacher", "L²-SP teacher", "transfer", "transfer", "transfer:L2Sp", compared=False),
    MethodInfo(
        "ine_l2sp", "INE (L²-SP)", "transfer", "transfer", "ine_l2sp:IneL2Sp", "l2sp_teacher", ("l2", "l2sp"), True
    ),
)
METHODS = {method.id: method for method in _ALL}  # in the order of the tables' rows

PLAIN = "plain"


def run_name(dataset: str, model: str, method: str, variant: str, seed: int) -> str:
    """A run's folder under runs/. `variant` is empty for the plain method."""
    arm = f"{method}-{variant or PLAIN}" if method in METHODS and METHODS[method].has_variants else method
    return f"{dataset}/{model}/{arm}/seed{seed}"
