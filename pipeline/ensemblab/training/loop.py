"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ensemblab.errors import Diverged
from ensemblab.runs.record import Row
from ensemblab.training.method import Method
from ensemblab.training.optimizer import OPTIMIZERS
from ensemblab.training.pace import Graphs, Pace
from ensemblab.training.randomness import generator, reseed
from ensemblab.training.step import Step


class Trainer:
    """`history`, the method's state and the optimiser's are all that a restart needs."""

    def __init__(
        self, method: Method, on_step: Callable[[], None] = lambda: None, graphs: Graphs | None = None
    ) -> None:
        self.method, self.on_step = method, on_step
        self.job, self.runtime = method.bench.job, method.bench.runtime
        body = method.bench.body.within(method.model) if method.bench.body else []
        self.optimizer = OPTIMIZERS[self.job.recipe.optimizer](method.model, self.job.recipe, body)
        self.step = Step(method, self.optimizer)
        self.pace = Pace(self.step, graphs)
        self.history: list[Row] = []

    def epochs(self) -> Iterator[Row]:
        """Train the epochs that are left, pausing after each with its row of the history."""
        for epoch in self.job.epochs[len(self.history) :]:
            self.method.model.train()
            self.pace.prepare()  # capturing and compiling are start-up, and so off the clock
            started = time.perf_counter()
            losses, correct = self.train_epoch(epoch)
            self.method.end_epoch(epoch)
            self.runtime.wait()
            seconds = time.perf_counter() - started + (self.history[-1]["seconds"] if self.history else 0)

            first_step = self.optimizer.steps - len(losses)
            if not losses.isfinite().all():
                raise self._diverged(epoch, first_step + int(losses.isfinite().byte().argmin()) + 1)
            sizes = torch.tensor(self.method.bench.feeds["train"].sizes)
            row = {
                "epoch": epoch,
                "lr": self.method.rate(self.optimizer.steps - 1),
                "train_loss": float((losses.cpu() * sizes).sum() / sizes.sum()),
                "train_accuracy": 100 * int(correct) / int(sizes.sum()),
                **self.method.evaluate(epoch),
                "seconds": seconds,
            }
            if not all(map(math.isfinite, row.values())):
                raise self._diverged(epoch, self.optimizer.steps)
            self.history.append(row)
            yield row
        self.pace.release()

    def train_epoch(self, epoch: int) -> tuple[Tensor, Tensor]:
        """Each step's loss and the count of right answers, both on the device."""
        step, seed = self.step, self.job.seed
        self.method.model.train()
        draws = step.feed.draw(generator(seed, "batches", epoch))
        draws[0] = self.method.arrange_images(draws[0])
        step.load(draws, self.optimizer.steps)
        self.pace.prepare()  # last, since the hooks above may have changed what the step reads
        with self.pace.epoch(reseed(seed, "noise", epoch)) as take_step:
            for size in step.feed.fill(draws):
                take_step(size)
                self.optimizer.steps += 1
                self.method.between_steps(self.optimizer.steps, self.optimizer)
                self.on_step()
        return step.losses.clone(), step.correct.clone()

    def _diverged(self, epoch: int, step: int) -> Diverged:
        return Diverged(
            f"{self.job.name}: the loss is no longer finite at step {step} (epoch {epoch}, "
            f"rate {self.method.rate(step - 1):.3g}).",
            step,
            epoch,
        )
