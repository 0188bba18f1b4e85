"""Batches of one split: resident on the device where they fit, and streamed from disk where they do not."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from ensemblab.data.store import Split
from ensemblab.data.transforms import Draws, Transform

AHEAD = 3  # batches that a streaming feed reads in advance


def batch_sizes(count: int, batch_size: int) -> list[int]:
    """Every image is used. BatchNorm cannot train on a last batch of one, so that image joins the batch before."""
    full, rest = divmod(count, batch_size)
    if rest == 1 and full:
        return [batch_size] * (full - 1) + [batch_size + 1]
    return [batch_size] * full + [rest] * (rest > 0)


class Feed:
    """`room` is how many bytes of the device the images may take. Both ways give the same batches."""

    def __init__(self, split: Split, transform: Transform, batch_size: int, device: torch.device, room: int) -> None:
        self.transform, self.device = transform.to(device), device
        self.sizes = batch_sizes(len(split), batch_size)
        self.resident = split.images.nbytes <= room
        with warnings.catch_warnings():  # torch warns that the store's map is read-only. Nothing writes to it
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            self.images = torch.from_numpy(split.images).to(device if self.resident else "cpu")
        self.labels = torch.from_numpy(split.labels).to(device)

    def __len__(self) -> int:
        """The number of batches."""
        return len(self.sizes)

    def shuffled(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """One augmented epoch. Its randomness is drawn on the CPU up front, so it is the same on any device."""
        order = torch.randperm(len(self.labels), generator=generator)
        draws = [part.to(self.device).split(self.sizes) for part in self.transform.draw(len(order), generator)]
        labels = self.labels[order.to(self.device)].split(self.sizes)
        for index, images in enumerate(self._read(order)):
            chosen = Draws(*(part[index] for part in draws)) if self.transform.random else None
            yield self.transform(images, chosen), labels[index]

    def in_order(self) -> Iterator[Tensor]:
        return map(self.transform, self._read(torch.arange(len(self.labels))))

    def _read(self, order: Tensor) -> Iterator[Tensor]:
        batches = order.to(self.images.device).split(self.sizes)
        return (self.images.index_select(0, batch) for batch in batches) if self.resident else self._stream(batches)

    def _stream(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        def fetch(batch: Tensor) -> Tensor:
            images = torch.from_numpy(self.images.numpy()[batch.numpy()])  # NumPy starts no threads of its own
            return images.pin_memory() if self.device.type == "cuda" else images

        with ThreadPoolExecutor(AHEAD) as readers:
            ahead: deque[Future[Tensor]] = deque(readers.submit(fetch, batch) for batch in batches[:AHEAD])
            for upcoming in range(AHEAD, len(batches) + AHEAD):
                if upcoming < len(batches):
                    ahead.append(readers.submit(fetch, batches[upcoming]))
                yield ahead.popleft().result().to(self.device, non_blocking=True)
