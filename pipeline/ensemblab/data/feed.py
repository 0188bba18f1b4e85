"""Batches of one split: resident on the device where they fit, and streamed from disk where they do not."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from ensemblab.data.store import Split
from ensemblab.data.transforms import Augmentation, Draws, Transform

AHEAD = 3  # batches that a streaming feed reads in advance


def batch_sizes(count: int, batch_size: int) -> list[int]:
    """Every image is used. BatchNorm cannot train on a last batch of one, so that image joins the batch before."""
    full, rest = divmod(count, batch_size)
    if rest == 1 and full:
        return [batch_size] * (full - 1) + [batch_size + 1]
    return [batch_size] * full + [rest] * (rest > 0)


class Feed:
    """`room` is how many bytes of the device the images may take. Both ways give the same batches."""

    def __init__(
        self,
        split: Split,
        transform: Transform,
        batch_size: int,
        device: torch.device,
        room: int,
        augmentation: Augmentation | None = None,
        balanced: bool = False,
    ) -> None:
        self.augmentation, self.balanced = augmentation, balanced
        self.transform, self.device = transform.to(device), device
        self.sizes = batch_sizes(len(split), batch_size)
        self.resident = split.images.nbytes <= room
        with warnings.catch_warnings():  # torch warns that the store's map is read-only. Nothing writes to it
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            self.images = torch.from_numpy(split.images).to(device if self.resident else "cpu")
        self.labels = torch.from_numpy(split.labels).to(device)
        # Where streamed images arrive. A graph reads its input from one address.
        rows = 0 if self.resident else max(self.sizes)
        self.buffer = torch.zeros(rows, *self.images.shape[1:], dtype=self.images.dtype, device=device)

    def __len__(self) -> int:
        """The number of batches."""
        return len(self.sizes)

    def draw(self, generator: torch.Generator) -> Tensor:
        """An epoch's rows of image indices, tops, lefts and flips, and then the augmentation's.

        Drawn on the CPU, they are the same on any device.
        """
        if self.balanced:
            labels = self.labels.cpu()
            chances = 1 / labels.bincount().double()[labels]
            order = torch.multinomial(chances, len(labels), replacement=True, generator=generator)
        else:
            order = torch.randperm(len(self.labels), generator=generator)
        draws = torch.stack([order, *(part.long() for part in self.transform.draw(len(order), generator))])
        return torch.cat([draws, self.augmentation.draw(len(order), generator)]) if self.augmentation else draws

    def fill(self, draws: Tensor) -> Iterator[int]:
        """Each batch's size, once `batch` can be called for it."""
        if self.resident:
            yield from self.sizes
            return
        for images in self._stream(draws[0].split(self.sizes)):
            self.buffer[: len(images)].copy_(images)  # this waits for the step before, so the host cannot run away
            yield len(images)

    def load(self, chosen: Tensor) -> None:
        """As `fill` does, for one batch out of turn."""
        if not self.resident:
            self.buffer[: len(chosen)].copy_(self.images[chosen.cpu()])

    def batch(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        """The augmented images and labels of these columns of an epoch's draws, which are on the device."""
        chosen, top, left, flip = draws[:4]
        images = self.images.index_select(0, chosen) if self.resident else self.buffer[: len(chosen)]
        crops = Draws(top, left, flip.bool()) if self.transform.random else None
        labels = self.labels.index_select(0, chosen)
        if self.augmentation:
            return self.augmentation(images, labels, crops, draws[4:])
        return self.transform(images, crops), labels

    def shuffled(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """One augmented epoch."""
        draws = self.draw(generator)
        for _, columns in zip(self.fill(draws), draws.to(self.device).split(self.sizes, dim=1), strict=True):
            yield self.batch(columns)

    def in_order(self, batch_size: int | None = None) -> Iterator[Tensor]:
        sizes = batch_sizes(len(self.labels), batch_size) if batch_size else self.sizes
        batches = self.images.split(sizes) if self.resident else self._stream(torch.arange(sum(sizes)).split(sizes))
        return (self.transform(images.to(self.device)) for images in batches)

    def _stream(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        def fetch(batch: Tensor) -> Tensor:
            images = torch.from_numpy(self.images.numpy()[batch.numpy()])  # NumPy starts no threads of its own
            return images.pin_memory() if self.device.type == "cuda" else images

        with ThreadPoolExecutor(AHEAD) as readers:
            ahead: deque[Future[Tensor]] = deque(readers.submit(fetch, batch) for batch in batches[:AHEAD])
            for upcoming in range(AHEAD, len(batches) + AHEAD):
                if upcoming < len(batches):
                    ahead.append(readers.submit(fetch, batches[upcoming]))
                yield ahead.popleft().result()
