"""The `evaluate` section of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field

from ensemblab.config.settings import Settings

CORRUPTIONS = ("gaussian", "impulse", "defocus", "motion", "brightness", "fog", "contrast", "pixelate")
SEVERITIES = (1, 2, 3, 4, 5)
ENOUGH = 4_000  # corrupted images at each severity


class Evaluate(Settings):
    shift: bool = False
    corruptions: Annotated[int, Field(ge=1, le=len(CORRUPTIONS))] | Literal["auto"] = "auto"
    shifted: list[str] = Field(default_factory=list)
    ood: list[str] = Field(default_factory=list)

    def copies(self, images: int) -> int:
        """How many of the corruptions each test image gets at each severity.

        For one cost, more images say more than more corruptions of the same ones, so no image is left out.
        """
        return min(max(1, ENOUGH // images), len(CORRUPTIONS)) if self.corruptions == "auto" else self.corruptions
