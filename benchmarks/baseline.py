"""Training as the papers' code does it: per-image torchvision transforms, a DataLoader, eager float32,
and the loss read back at every step. It shares only the architectures with ensemblab.
"""

import copy
from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from ensemblab import build_model, ine_loss, split_classifier
from ensemblab.config.specs import Job
from ensemblab.data.store import Data, Split
from ensemblab.models.surgery import hidden_layers, replace_dropout


class Pictures(Dataset[tuple[Tensor, int]]):
    def __init__(self, split: Split, transform: Callable[[Image.Image], Tensor]) -> None:
        self.split, self.transform = split, transform

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.split.images[index].squeeze())), int(self.split.labels[index])


class LiteralSte(nn.Module):
    """Eq. 5 and 6 as they are written: a product and a mask for each member."""

    def __init__(self, dense: nn.Linear, members: int, p: float, dropconnect: bool) -> None:
        super().__init__()
        self.members = nn.ModuleList(nn.Linear(dense.in_features, dense.out_features) for _ in range(members))
        self.p, self.dropconnect = p, dropconnect

    def forward(self, x: Tensor) -> Tensor:
        if self.dropconnect:
            outputs = [F.linear(x, F.dropout(member.weight, self.p), member.bias) for member in self.members]
        else:
            outputs = [F.dropout(member(x), self.p) for member in self.members]
        return torch.stack(outputs).mean(0)


def baseline_epoch(job: Job, data: Data, device: torch.device, workers: int) -> Callable[[], None]:
    """A function that trains one more epoch."""
    height, _, channels = data.info.shape
    model = build_model(job.network.arch, len(data.info.classes), channels, height, **job.network.args)
    teacher = copy.deepcopy(model).to(device).eval()
    if job.is_ine:
        model = split_classifier(model, job.settings["heads"])
    if job.code.startswith("ste:"):
        replace_dropout(model, 0)
        for name, dense in hidden_layers(model).items():
            layer = LiteralSte(
                dense, job.settings.get("members", 1), job.settings.get("p", 0.0), job.method == "ste_dropconnect"
            )
            model.set_submodule(name, nn.Sequential(layer, nn.Dropout(job.settings.get("dropout", 0.0))))
    model.to(device)

    recipe = job.recipe
    steps = [transforms.RandomCrop(height, padding=recipe.pad)] * (recipe.pad > 0)
    steps += [transforms.RandomHorizontalFlip()] * recipe.flip
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(data.info.mean, data.info.std)])
    loader = DataLoader(
        Pictures(data.train, transform),
        recipe.batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
    )
    optimizer = torch.optim.SGD(model.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay)

    def epoch() -> None:
        total = 0.0
        for images, labels in loader:
            images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            if job.is_ine:
                with torch.no_grad():
                    targets = teacher(images)
                loss = ine_loss(model(images), targets, labels)
            else:
                loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()

    return epoch
