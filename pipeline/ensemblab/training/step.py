"""One training step for every device: gather, augment, forward, backward, update."""

from collections.abc import Callable

import torch
from torch import Tensor

from ensemblab.errors import UserError
from ensemblab.training.method import Method
from ensemblab.training.optimizer import Optimizer

Loss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Step:
    """Whatever differs from one step to the next is read on the device, through `cursor`.

    So a step needs nothing from Python but its batch size, and a CUDA graph can replay it.
    """

    def __init__(self, method: Method, optimizer: Optimizer) -> None:
        self.method, self.optimizer = method, optimizer
        self.feed, self.runtime = method.bench.feeds["train"], method.bench.runtime
        self.full_batch_loss: Loss = method.loss
        device = self.runtime.device
        self.draws = self.feed.draw(torch.Generator()).to(device)  # not zeros: crops of no size would give NaN
        self.rates, self.losses = (torch.zeros(len(self.feed), device=device) for _ in range(2))
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self.correct = torch.zeros((), dtype=torch.int64, device=device)

    def load(self, draws: Tensor, first: int) -> None:
        """Put an epoch on the device, whose `first` step is that of the job. A graph holds addresses, so in place."""
        self.draws.copy_(draws)
        self.rates.copy_(torch.tensor([self.method.rate(first + step) for step in range(len(self.feed))]))
        self.method.steps_done.fill_(first)
        for counter in (self.cursor, self.losses, self.correct):
            counter.zero_()

    def __call__(self, size: int) -> None:
        full = self.method.recipe.batch_size
        at = self.cursor * full + torch.arange(size, device=self.cursor.device)
        images, labels = self.feed.batch(self.draws.index_select(1, at))
        passes: list[tuple[Tensor, Tensor]] = []

        @torch.enable_grad()
        def take_pass() -> Tensor:
            kept = [(buffer, buffer.clone()) for buffer in self.method.model.buffers()] if passes else []
            with self.runtime.autocast(cached=False):  # a graph would go on using the first step's cast weights
                passes.append((self.full_batch_loss if size == full else self.method.loss)(images, labels))
            self.optimizer.backward(passes[-1][0])
            for buffer, before in kept:  # BatchNorm's statistics stay the first pass's
                buffer.detach().copy_(before)
            return passes[-1][0].detach()

        self.optimizer.step(take_pass, self.rates.index_select(0, self.cursor)[0])
        if not passes:
            raise UserError(f"{type(self.optimizer.own).__name__}.step must call its closure, for the gradients.")
        loss, logits = passes[0]
        with torch.no_grad():
            self.method.steps_done += 1
            self.method.end_step()
            self.losses.index_copy_(0, self.cursor, loss.detach().float()[None])
            self.correct += (logits.argmax(-1) == (labels if labels.ndim == 1 else labels.argmax(-1))).sum()
            self.cursor += 1

    def seek(self, index: int) -> int:
        """Make the epoch's step `index` the next one, for a caller who will undo it. Returns its batch size."""
        self.cursor.fill_(index)
        self.feed.load(self.draws[0].split(self.feed.sizes)[index])
        return self.feed.sizes[index]
