"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ensemblab.errors import Diverged
from ensemblab.runs.folder import Row
from ensemblab.training.executor import Executor, Replays
from ensemblab.training.method import Method
from ensemblab.training.optimizer import LossScale, Optimizer
from ensemblab.training.randomness import generator, reseed
from ensemblab.training.snapshot import Start
from ensemblab.training.step import Step


class Trainer:
    """A restart needs `history`, the method's state, the optimiser's, and a user's method's changes since `start`."""

    def __init__(self, method: Method, capture: Callable[[Step], Replays] | None = None) -> None:
        self.method = method
        self.job, self.runtime = method.bench.job, method.bench.runtime
        body = method.bench.body.within(method.model) if method.bench.body else []
        scaling = LossScale(self.runtime.device) if self.runtime.precision == "fp16" else None
        self.optimizer = Optimizer(method.model, self.job.recipe, body, scaling)
        self.optimizer.adopt(method.bring_optimizer)
        self.step = Step(method, self.optimizer)
        self.executor = Executor(self.step, capture)
        self.history: list[Row] = []
        self.start = None if type(method).__module__.startswith("ensemblab.") else Start(self.step)

    def epochs(self) -> Iterator[Row]:
        """Train the epochs that are left, pausing after each with its row of the history."""
        for epoch in self.job.epochs[len(self.history) :]:
            started = self.clock()
            losses, correct = self.train_epoch(epoch)
            self.method.end_epoch(epoch)
            seconds = self.clock() - started + (self.history[-1]["seconds"] if self.history else 0)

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
        self.executor.release()

    @property
    def device_name(self) -> str:
        """For the run's record, with whether its epochs were compiled."""
        compiled = self.executor.compiled_epochs
        how = "compiled" if compiled == len(self.history) else "partly compiled"
        return f"{self.runtime.name}, {how}" if compiled else self.runtime.name

    def clock(self) -> float:
        """Seconds, without those of compiling, capturing and their checks. It waits for the device."""
        self.runtime.wait()
        return time.perf_counter() - self.executor.seconds

    def load_epoch(self, epoch: int) -> Tensor:
        """Returns its draws."""
        self.method.model.train()
        draws = self.step.feed.draw(generator(self.job.random_seed, "batches", epoch))
        draws[0] = self.method.arrange_images(draws[0])
        self.step.load(draws, self.optimizer.steps)
        self.executor.prepare()  # last, since the hooks above may have changed what the step reads
        reseed(self.job.random_seed, "noise", epoch)
        return draws

    def train_epoch(self, epoch: int) -> tuple[Tensor, Tensor]:
        """Each step's loss and the count of right answers, both on the device."""
        for size in self.step.feed.fill(self.load_epoch(epoch)):
            self.executor(size)
            self.optimizer.steps += 1
            self.method.between_steps(self.optimizer.steps, self.optimizer)
        return self.step.losses.clone(), self.step.correct.clone()

    def _diverged(self, epoch: int, step: int) -> Diverged:
        return Diverged(
            f"{self.job.name}: the loss is no longer finite at step {step} (epoch {epoch}, "
            f"rate {self.method.rate(step - 1):.3g}).",
            step,
            epoch,
        )
