"""Snapshot ensembles (Huang et al., 2017): one run of M cosine cycles, with a member at the end of each."""

from ensemblab.config.settings import Recipe
from ensemblab.methods.restarts import Restarts
from ensemblab.training.optimizer import scheduled


class Snapshot(Restarts):
    """Each cycle opens with the recipe's warm-up. Without `warm_cycles` it is Eq. 2 as published."""

    id = "snapshot"
    label = "Snapshot ensemble"

    class Settings(Restarts.Settings):
        warm_cycles: bool = True

    @classmethod
    def inert(cls, settings: Settings, recipe: Recipe) -> set[str]:
        return {"schedule"} if settings.warm_cycles else {"schedule", "warmup"}

    def schedule(self, step: int, steps: int, final: float | None = None) -> float:
        return scheduled("cosine", step, steps, self.recipe.lr, self.recipe.warmup * self.settings.warm_cycles)
