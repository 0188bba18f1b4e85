"""The budget in M parts of B/M, to the step, with a member at the end of each."""

from bisect import bisect_right
from typing import ClassVar

from ensemblab.config.settings import Space
from ensemblab.errors import warn
from ensemblab.models.members import pool
from ensemblab.runs.folder import Row
from ensemblab.training.method import Count, Delivery, Method
from ensemblab.training.metrics import accuracy
from ensemblab.training.optimizer import Optimizer


class Restarts(Method):
    """Each part has the whole schedule. A method says in `restart` what the next one starts from."""

    can_teach = False
    search: ClassVar[dict[str, Space]] = {"members": [2, 3, 4, 6]}

    class Settings(Method.Settings):
        members: Count = 4

    def __post_init__(self) -> None:
        count = min(self.settings.members, self.steps)
        self.edges = [self.steps * k // count for k in range(count + 1)]
        self.members = [f"member{k}" for k in range(1, len(self.edges))]

    def restart(self, member: int, optimizer: Optimizer) -> None:
        """Before each member but the first, which is number 0."""

    def rate(self, step: int) -> float:
        member = bisect_right(self.edges, step) - 1
        return self.schedule(step - self.edges[member], self.edges[member + 1] - self.edges[member])

    def between_steps(self, done: int, optimizer: Optimizer) -> None:
        if done == 1 and self.steps < self.settings.members:  # as in a short trial, which must not stop the study
            warn(f"{self.bench.job.name}: has {self.steps} steps, and so as many members, not {self.settings.members}.")
        if done in self.edges:
            finished = self.edges.index(done)
            self.bench.shelf.put(self.members[finished - 1], self.model)
            if done < self.steps:
                self.restart(finished, optimizer)

    def evaluate(self, epoch: int) -> Row:
        """The members so far are scored together in each epoch that adds one."""
        done = (epoch - self.bench.job.epochs.start + 1) * self.bench.steps_per_epoch
        before, now = (bisect_right(self.edges, step) - 1 for step in (done - self.bench.steps_per_epoch, done))
        # Where a member ends with the epoch, the model has already been restarted.
        latest = self.predictor([self.members[now - 1]]) if done in self.edges else self.model
        row = self.heldout_scores(latest)
        return row | ({"members_finished": now, **self.together(self.members[:now])} if now > before else {})

    def together(self, names: list[str]) -> Row:
        logits = self.bench.heldout_logits(self.predictor(names))
        return {"ensemble_accuracy": accuracy(pool(logits), self.bench.heldout_labels)}

    def finish(self) -> Delivery:
        return self.score(self.members)
