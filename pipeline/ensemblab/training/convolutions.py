"""Find the convolutions that this CPU computes wrongly in bf16.

torch's kernels give wrong outputs or gradients for some shapes, such as a stride of 2 on a map one pixel wide, and
raise nothing. Which shapes depends on the processor and the batch size, so each network's own are tried.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ensemblab.training.device import tune_malloc
from ensemblab.training.watcher import Watcher

TOLERANCE = 0.05  # of a result's largest value; rounding one to bf16 accounts for 0.004


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    layout: tuple[int, ...]
    trained: bool

    @staticmethod
    def like(tensor: Tensor, rows: int, trained: bool) -> "Operand":
        strides = tensor.stride()
        layout = sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], axis == 1))  # grey: channels last
        return Operand((rows, *tensor.shape[1:]), tuple(layout), trained)

    def draw(self, source: torch.Generator) -> Tensor:
        return torch.empty_permuted(self.shape, self.layout, dtype=torch.bfloat16).uniform_(-1, 1, generator=source)


@dataclass(frozen=True)
class Convolution:
    """`options` are the arguments of `torch.convolution` from the stride on."""

    maps: Operand
    weight: Operand
    options: tuple[Any, ...]

    def __str__(self) -> str:
        geometry = self.weight.shape[2:], self.options[0], self.maps.shape[2:]
        kernel, stride, size = ("x".join(map(str, each)) for each in geometry)
        return f"a {kernel} convolution with stride {stride} on maps of {size}"

    @torch.enable_grad()
    def results(self, dtype: torch.dtype) -> list[Tensor]:
        """The output and the gradients, for random values that are the same in every precision."""
        source = torch.Generator().manual_seed(0)
        maps, weight = (each.draw(source).to(dtype).requires_grad_(each.trained) for each in (self.maps, self.weight))
        output = torch.convolution(maps, weight, None, *self.options)
        upstream = Operand(tuple(output.shape), self.maps.layout, trained=False)
        (output * upstream.draw(source)).sum().backward()
        return [result for result in (output.detach(), maps.grad, weight.grad) if result is not None]


def wrong_in_bf16(network: nn.Module, images: Tensor, batch_size: int) -> Convolution | None:
    """The first such convolution of those that `network` applies to `images`, had there been `batch_size` of them."""
    with torch.no_grad(), _Recorder(len(images), batch_size) as recorder:
        network(images)
    return next((each for each in recorder.seen if not _agrees(each)), None)


class _Recorder(Watcher):
    def __init__(self, images: int, batch_size: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.images, self.batch_size = images, batch_size
        self.seen: list[Convolution] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution.default:
            maps, weight, _, *options = args
            rows = max(1, len(maps) * self.batch_size // self.images)
            # A method may thaw a frozen layer, so only the images go without a gradient.
            operands = Operand.like(maps, rows, bool(self.seen)), Operand.like(weight, len(weight), True)
            hashable = tuple(tuple(option) if isinstance(option, list) else option for option in options)
            self.seen.append(Convolution(*operands, hashable))
        return func(*args, **kwargs or {})


@cache
def _agrees(convolution: Convolution) -> bool:
    expected = convolution.results(torch.float32)
    with _dirty_memory():
        found = convolution.results(torch.bfloat16)
    pairs = zip(found, expected, strict=True)
    return all((ours - exact).abs().max() <= TOLERANCE * exact.abs().max() for ours, exact in pairs)


@contextmanager
def _dirty_memory() -> Iterator[None]:
    """Some of the kernels read memory that they never wrote, and would pass whenever it happened to hold zeros."""
    perturb = -6  # from malloc.h
    tune_malloc(perturb, 0x80)  # new memory then reads as 3e38
    try:
        yield
    finally:
        tune_malloc(perturb, 0)
