"""Polyak averaging: after each step, w̄ ← w̄ + g · (w − w̄), buffers included. It predicts with w̄."""

import copy
import math

import torch
from torch import Tensor, nn

from ensemblab.config.settings import Range, Recipe, Share
from ensemblab.runs.folder import Row
from ensemblab.training.method import Delivery, Method


class Ema(Method):
    """Weights fade by 1/e over `window`, a share of the run, and the untrained start gets no weight.

    With a `decay` instead, g = 1 − min(decay, (1 + t) / (10 + t)) after step t.
    """

    id = "ema"
    label = "EMA"
    search = {"schedule": ["constant"], "window": Range(0.01, 0.4, log=True)}

    class Settings(Method.Settings):
        window: Share = 0.1
        decay: Share | None = None

    @classmethod
    def inert(cls, settings: Settings, recipe: Recipe) -> set[str]:
        return {"window"} if settings.decay else set()

    def __post_init__(self) -> None:
        self.state["average"] = self.average = copy.deepcopy(self.model)

    def end_step(self) -> None:
        t, window = self.steps_done, self.settings.window * self.steps
        if self.settings.decay:
            gain = 1 - ((1 + t) / (10 + t)).clamp(max=self.settings.decay)
        else:
            gain = math.expm1(-1 / window) / torch.expm1(-t / window)
        average = _floats(self.average)
        gaps = torch._foreach_sub(_floats(self.model), average)  # a few kernels for all the layers
        torch._foreach_mul_(gaps, gain)
        torch._foreach_add_(average, gaps)

    def evaluate(self, epoch: int) -> Row:
        return super().evaluate(epoch) | self.heldout_scores(self.average, "average")

    def finish(self) -> Delivery:
        return self.deliver(self.average)


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
