"""INE (L²-SP), Section 4.3.1: INE's loss, plus the L²-SP penalty toward its fine-tuned teacher."""

import torch
from torch import Tensor, nn

from ensemblab.config.settings import Recipe
from ensemblab.methods.ine import Ine
from ensemblab.methods.transfer import L2Sp, StartingPoint
from ensemblab.models.heads import SplitHeads
from ensemblab.models.surgery import classifier_names
from ensemblab.training.method import Delivery

MAPPED_IMAGES = 6


class IneL2Sp(Ine):
    id = "ine_l2sp"
    label = "INE (L²-SP)"
    starts_from = "l2sp"
    baselines = ("l2", "l2sp")
    recipe_defaults = L2Sp.recipe_defaults
    search = {**Ine.search, "sp_body": L2Sp.search["sp_body"]}

    class Settings(Ine.Settings, L2Sp.Settings):
        pass

    @classmethod
    def inert(cls, settings: Ine.Settings, recipe: Recipe) -> set[str]:
        return super().inert(settings, recipe) | L2Sp.inert(settings, recipe)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.heads, *self.others = splits = [part for part in self.model.modules() if isinstance(part, SplitHeads)]
        self.penalty = StartingPoint(self.model, nn.ModuleList(splits), self.settings)

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        loss, logits = super().loss(images, labels)
        return loss + self.penalty(), logits

    def finish(self) -> Delivery:
        delivery = super().finish()
        if "test" in self.bench.scored:
            delivery.arrays |= self._activation_maps()
        return delivery

    @torch.no_grad()
    def _activation_maps(self) -> dict[str, Tensor]:
        """Fig. 5, for test images evenly spaced through the split. Empty for a network that pools no feature map."""
        feed, classifier = self.bench.feeds["test"], self.teacher.get_submodule(classifier_names(self.teacher)[-1])
        chosen = torch.linspace(0, len(feed.labels) - 1, MAPPED_IMAGES).long().unique()
        images, labels = feed.transform(feed.images[chosen].to(feed.device)), feed.labels[chosen]
        teacher, student = (_last_feature_map(m, images, self.heads.in_features) for m in (self.teacher, self.model))
        if teacher is None or student is None or self.others or not isinstance(classifier, nn.Linear):
            return {}
        heads = [torch.einsum("nc,nchw->nhw", h.weight[labels], student[:, part]) for part, h in self.heads.parts()]
        return {
            "map_images": (images.permute(0, 2, 3, 1) * feed.transform.std + feed.transform.mean).round().byte(),
            "map_labels": labels,
            "map_teacher": torch.einsum("nc,nchw->nhw", classifier.weight[labels], teacher),
            "map_heads": torch.stack(heads),
        }


def _last_feature_map(model: nn.Module, images: Tensor, channels: int) -> Tensor | None:
    """The last (n, channels, h, w) output that is larger than one pixel."""
    last: Tensor | None = None

    def note(_module: nn.Module, _inputs: object, output: object) -> None:
        nonlocal last
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[1] == channels and output.shape[2] > 1:
            last = output

    with nn.modules.module.register_module_forward_hook(note):
        model.eval()(images)
    return last
