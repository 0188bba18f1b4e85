"""Snapshot ensembles (Huang et al., 2017): one run of M cosine cycles, with a member at the end of each."""

import math

from ensemblab.methods.stretches import Stretches


class Snapshot(Stretches):
    id = "snapshot"
    label = "Snapshot ensemble"

    def schedule(self, step: int, steps: int, final: float | None = None) -> float:
        """Eq. 2."""
        return self.recipe.lr / 2 * (math.cos(math.pi * step / steps) + 1)
