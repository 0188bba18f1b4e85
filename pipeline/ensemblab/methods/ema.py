"""Polyak averaging: after step t, w̄ ← d·w̄ + (1 − d)·w, with d = min(decay, (1 + t) / (10 + t)). It predicts with w̄."""

import copy

import torch
from torch import Tensor, nn

from ensemblab.config.settings import Share
from ensemblab.runs.record import Row
from ensemblab.training.context import JobContext
from ensemblab.training.method import Delivery, Method
from ensemblab.training.metrics import scores


class Ema(Method):
    id = "ema"
    label = "EMA"
    search = {"decay": [0.9, 0.97, 0.99, 0.997, 0.999, 0.9997]}

    class Settings(Method.Settings):
        decay: Share = 0.999

    def __init__(self, bench: JobContext) -> None:
        super().__init__(bench)
        self.state["average"] = self.average = copy.deepcopy(self.model)

    def end_step(self) -> None:
        d = ((1 + self.steps_done) / (10 + self.steps_done)).clamp(max=self.settings.decay)
        average = _floats(self.average)
        gaps = torch._foreach_sub(_floats(self.model), average)  # a few kernels for all the layers
        torch._foreach_mul_(gaps, 1 - d)
        torch._foreach_add_(average, gaps)

    def evaluate(self, epoch: int) -> Row:
        logits = self.bench.heldout_logits(self.average)
        return super().evaluate(epoch) | scores("average", logits, self.bench.heldout_labels)

    def finish(self) -> Delivery:
        return self.deliver(self.average)


def _floats(model: nn.Module) -> list[Tensor]:
    """The weights, and buffers such as BatchNorm's statistics."""
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
