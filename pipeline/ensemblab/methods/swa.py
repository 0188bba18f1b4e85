"""Stochastic weight averaging (Izmailov et al., 2018): w = the mean of the weights at the ends of epochs start..B."""

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

from ensemblab.results.record import Row
from ensemblab.training.method import Method, Result, required
from ensemblab.training.metrics import scores
from ensemblab.training.randomness import generator, reseed
from ensemblab.training.schedules import plateau_decay
from ensemblab.training.workbench import Workbench


class Swa(Method):
    def __init__(self, bench: Workbench) -> None:
        super().__init__(bench)
        self.swa = required(bench.job.swa)
        self.state["average"] = self.average = AveragedModel(self.model)
        self.steps_before = (self.swa.start - 1) * bench.steps_per_epoch
        self.has_batchnorm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in self.model.modules())

    def rate(self, step: int) -> float:
        if step >= self.steps_before:
            return self.swa.lr
        return plateau_decay(step / self.steps_before, self.recipe.lr, self.swa.lr)

    def end_epoch(self, epoch: int) -> None:
        if epoch >= self.swa.start:
            self.average.update_parameters(self.model)

    def evaluate(self, epoch: int) -> Row:
        row = super().evaluate(epoch)
        # With BatchNorm, each look at the average costs a pass over the training set.
        looked_at = not self.has_batchnorm or (epoch - self.swa.start) % self.swa.evaluate_every == 0
        if epoch >= self.swa.start and (looked_at or epoch in self.swa.keep or epoch == self.recipe.epochs):
            self._refresh_batchnorm(epoch)
            row |= scores("average", self.bench.heldout_logits(self.average.module), self.bench.heldout_labels)
        if epoch in self.swa.keep:
            self.bench.shelf.put(f"epoch{epoch}", self.average.module)
        return row

    def finish(self) -> Result:
        return self.deliver(self.average.module)

    @torch.no_grad()
    def _refresh_batchnorm(self, epoch: int) -> None:
        seed = self.bench.job.seed
        reseed(seed, "batchnorm noise", epoch)
        with self.bench.runtime.autocast():
            update_bn(self.bench.feeds["train"].shuffled(generator(seed, "batchnorm", epoch)), self.average.module)
