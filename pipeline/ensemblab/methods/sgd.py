"""Plain SGD: the baseline, and on a shorter budget the teacher of INE and FGE."""

from ensemblab.training.method import Method
from ensemblab.training.schedules import plateau_decay


class Sgd(Method):
    def rate(self, step: int) -> float:
        return plateau_decay(step / self.steps, self.recipe.lr, self.recipe.lr / 100)
