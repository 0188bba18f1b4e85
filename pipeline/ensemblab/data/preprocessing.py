"""How a stored image becomes a network's input. A run records this, and an export carries it."""

from pydantic import BaseModel

from ensemblab.config.pixels import Fit, Window


class Preprocessing(BaseModel, frozen=True):
    """A uint8 image of `shape` (height, width, channels) is, in this order:

    resized to `resize` × `resize` (bilinear, antialiased), cut to its central `crop` × `crop`, scaled
    to [0, 1] and standardised. A grey image is repeated where `mean` has three channels.

    `intensity` and `fit` say how an image file became such an image.
    """

    shape: tuple[int, int, int]
    resize: int | None = None
    crop: int | None = None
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
