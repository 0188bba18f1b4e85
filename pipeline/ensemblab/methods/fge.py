"""Fast geometric ensembling (Garipov et al., 2018): p = the mean of the probabilities of one network a cycle."""

import torch
from torch import Tensor

from ensemblab.results.record import Row
from ensemblab.results.scores import mean_of_probabilities
from ensemblab.training.method import Method, Result, count_parameters, required
from ensemblab.training.metrics import accuracy, scores
from ensemblab.training.schedules import triangle
from ensemblab.training.workbench import Workbench


class Fge(Method):
    def __init__(self, bench: Workbench) -> None:
        super().__init__(bench)
        self.fge = required(bench.job.fge)
        # A member is taken at the lowest rate, which an even cycle reaches at the end of an epoch.
        self.members = {epoch: f"epoch{epoch}" for epoch in bench.job.epochs[self.fge.cycle // 2 - 1 :: self.fge.cycle]}
        shape = (len(bench.heldout_labels), len(bench.data.info.classes))
        self.votes: Tensor = torch.zeros(shape, device=bench.runtime.device)
        self.state.register_buffer("votes", self.votes)

    def rate(self, step: int) -> float:
        return triangle(step / (self.fge.cycle * self.bench.steps_per_epoch), self.fge.lr_max, self.fge.lr_min)

    def evaluate(self, epoch: int) -> Row:
        logits, labels = self.bench.heldout_logits(self.model), self.bench.heldout_labels
        row = scores("heldout", logits, labels)
        if epoch in self.members:
            self.bench.shelf.put(self.members[epoch], self.model)
            self.votes += logits.softmax(-1)
            row["ensemble_accuracy"] = accuracy(self.votes, labels)
        return row

    def finish(self) -> Result:
        names = list(self.members.values())
        each = [self.bench.final_logits(self.bench.shelf.load(name, self.model)) for name in names]
        result = Result(names, len(names) * count_parameters(self.model))
        for split in self.bench.scored:
            members = result.arrays[f"{split}_members"] = torch.stack([logits[f"{split}_logits"] for logits in each])
            result.arrays[f"{split}_logits"] = torch.from_numpy(mean_of_probabilities(members.numpy()))
        return result
