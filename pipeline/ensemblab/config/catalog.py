"""What is known of the built-in data sets and networks without loading any of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

TIMM = "timm/"
HUB = "timm/hf-hub:"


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
