"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ensemblab.errors import UserError
from ensemblab.results.record import Row
from ensemblab.training.method import Method
from ensemblab.training.optimizer import FusedSgd
from ensemblab.training.randomness import generator, reseed


class Trainer:
    """`history`, the method's state and the optimiser's are all that a restart needs."""

    def __init__(self, method: Method, on_step: Callable[[], None] = lambda: None) -> None:
        self.method, self.on_step = method, on_step
        self.job, self.runtime = method.bench.job, method.bench.runtime
        self.optimizer = FusedSgd(method.model, self.job.recipe)
        self.history: list[Row] = []
        self.full_batch_loss = method.loss
        if self.runtime.compiled:
            # Only the loss of a full batch is compiled, so neither a new rate nor a short last batch recompiles.
            graphs = "reduce-overhead" if self.runtime.device.type == "cuda" else None
            self.full_batch_loss = torch.compile(method.loss, mode=graphs, dynamic=False)

    def epochs(self) -> Iterator[Row]:
        """Train the epochs that are left, pausing after each with its row of the history."""
        for epoch in self.job.epochs[len(self.history) :]:
            started = time.perf_counter()
            losses, correct = self.train_epoch(epoch)
            self.method.end_epoch(epoch)
            self.runtime.wait()  # the only place where the host waits for training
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

    def train_epoch(self, epoch: int) -> tuple[Tensor, Tensor]:
        """Each step's loss and the count of right answers. Both stay on the device: nothing here waits for it."""
        method, feed = self.method, self.method.bench.feeds["train"]
        losses = torch.zeros(len(feed), device=self.runtime.device)
        correct = torch.zeros((), dtype=torch.int64, device=self.runtime.device)
        reseed(self.job.seed, "noise", epoch)
        method.model.train()
        for index, (images, labels) in enumerate(feed.shuffled(generator(self.job.seed, "batches", epoch))):
            compute = self.full_batch_loss if len(labels) == self.job.recipe.batch_size else method.loss
            with self.runtime.autocast():
                loss, logits = compute(images, labels)
            loss.backward()
            self.optimizer.step(method.rate(self.optimizer.steps))
            losses[index] = loss.detach()
            correct += (logits.argmax(-1) == labels).sum()
            self.on_step()
        return losses, correct

    def _diverged(self, epoch: int, step: int) -> UserError:
        job = self.job
        section = "transfer" if job.l2sp else "ine"
        suspects = f"models.{job.model}.lr" + " or swa.lr" * (job.method == "swa")
        if job.fge:
            suspects = "fge.lr_max"
        elif job.ine:
            suspects = f"{section}.lr or {section}.strength" + " (or use reduction: mean)" * (
                job.ine.reduction == "sum"
            )
        return UserError(
            f"{job.name}: the loss is no longer finite at step {step} (epoch {epoch}, "
            f"rate {self.method.rate(step - 1):.3g}). Lower {suspects}"
            + (", or set precision: float32." if self.runtime.precision == "bf16" else ".")
        )
