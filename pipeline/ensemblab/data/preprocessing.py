"""How a stored image becomes a network's input. A run records this, and an export carries it."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel

from ensemblab.config.settings import Fit, Network, Window


class Preprocessing(BaseModel, frozen=True):
    """A uint8 image of `shape` (height, width, channels) is, in this order:

    resized to `resize` × `resize` (antialiased), cut to its central `crop` × `crop`, scaled
    to [0, 1] and standardised. A grey image is repeated where `mean` has three channels.

    `intensity` and `fit` say how an image file became such an image.
    """

    shape: tuple[int, int, int]
    resize: int | None = None
    crop: int | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: list[float]
    std: list[float]
    fit: Fit = "crop"
    intensity: Window = None

    @property
    def resized(self) -> tuple[int, int]:
        return (self.resize, self.resize) if self.resize else self.shape[:2]

    @property
    def size(self) -> tuple[int, int]:
        """The height and width that the network sees."""
        return (self.crop, self.crop) if self.crop else self.resized

    @property
    def channels(self) -> int:
        return len(self.mean)

    def for_backbone(self, network: Network, cfg: Mapping[str, Any]) -> "Preprocessing":
        """Trained weights expect inputs made as in their own training. `cfg` is timm's account of that, or empty."""
        changes: dict[str, Any] = {key: list(cfg[key]) for key in ("mean", "std") if cfg}
        bicubic = (cfg.get("interpolation") if network.interpolation == "auto" else network.interpolation) == "bicubic"
        share = cfg.get("crop_pct") if network.crop_share == "auto" else network.crop_share
        if share and self.crop and self.shape[0] == self.shape[1]:  # any other shape would be squashed
            changes["resize"] = int(self.crop / min(share, 1))
        return self.model_copy(update=changes | {"interpolation": "bicubic" if bicubic else "bilinear"})
