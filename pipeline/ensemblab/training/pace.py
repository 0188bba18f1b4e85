"""How a job's steps run: eagerly or replayed from graphs, which gives the same numbers, and compiled or not."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import torch
from torch import nn

from ensemblab.training.flops import Counter
from ensemblab.training.graphs import CudaGraphs
from ensemblab.training.python_state import PythonState
from ensemblab.training.rehearsal import no_trace, python_state, why_eager
from ensemblab.training.step import Step

# On an H200 compiling took 23 to 44 s and saved about a quarter of a step, so it repays a job of minutes.
# It had not ended after 200 s for the 167 layers of PreResNet-164.
COMPILE_FROM_FLOP = 2.5e16
COMPILE_UP_TO_LAYERS = 60


class Graphs(Protocol):
    def capture(self, step: Step) -> dict[int, Callable[[], None]]: ...

    def epoch(self, seed: int) -> AbstractContextManager[None]: ...


class Pace:
    """`graphs` is None for as long as steps run eagerly."""

    def __init__(self, step: Step, graphs: Graphs | None = None) -> None:
        self.step, self.job, self.runtime = step, step.method.bench.job, step.runtime
        self.graphs = graphs or (CudaGraphs(self.runtime.device) if self.runtime.captures else None)
        self._replays: dict[int, Callable[[], None]] = {}
        self._captured_in: PythonState | None = None
        self._compiled = self.runtime.compiled
        self._loss = torch.compile(step.method.loss, dynamic=False) if self._compiled else step.method.loss
        step.full_batch_loss = self._loss  # a short last batch would compile a second time

    def prepare(self) -> None:
        """Before each epoch. Graphs are made anew if Python has changed anything that the last ones froze."""
        if self.graphs is None or (self._captured_in and not self._captured_in.change()):
            return
        self.release()
        if reason := self._capture(self.graphs):
            print(f"{self.job.name}: runs eagerly, without a CUDA graph, because {reason}", flush=True)
            self.graphs, self.step.full_batch_loss = None, self._loss
        else:
            self._captured_in = python_state(self.step)

    def release(self) -> None:
        """Each graph keeps a step's worth of the device's memory to itself."""
        self._replays, self._captured_in = {}, None

    @contextmanager
    def epoch(self, seed: int) -> Iterator[Callable[[int], None]]:
        """Yields what takes one step, given its batch size."""
        with self.graphs.epoch(seed) if self.graphs else nullcontext():
            yield (lambda size: self._replays[size]()) if self.graphs else self.step

    def _capture(self, graphs: Graphs) -> str | None:
        """Returns the reason if it cannot."""
        step, kind = self.step, type(self.step.method)
        if not step.method.can_be_captured():
            return f"{kind.__name__} does not declare `capturable = True`"
        # By name, or the loop's revision would take in all of Method, even what a subclass replaces.
        if kind.between_steps.__qualname__ != "Method.between_steps" and not kind.__module__.startswith("ensemblab."):
            return "its `between_steps` could change what a graph would freeze. `end_step` is replayed with the step"
        step.full_batch_loss = step.method.loss
        if reason := why_eager(step):
            return reason
        if self._compiled is None:
            self._compiled = not self.job.deterministic and repays_compiling(step) and self._try_compiling()
        step.full_batch_loss = self._loss
        try:
            with no_trace(step):
                self._replays = graphs.capture(step)
        except RuntimeError as error:
            return f"capturing it failed: {_first_line(error)}"
        return None

    def _try_compiling(self) -> bool:
        print(f"{self.job.name}: compiling its loss, which takes up to a minute", flush=True)
        try:
            self.step.full_batch_loss = torch.compile(self.step.method.loss, dynamic=False)
            with no_trace(self.step):
                self.step.rehearse(self.step.feed.sizes[0])
        except Exception as error:  # no C compiler, a GPU too old for Triton, and many more
            print(f"{self.job.name}: runs uncompiled, because compiling failed: {_first_line(error)}", flush=True)
            return False
        self._loss = self.step.full_batch_loss
        return True


def repays_compiling(step: Step) -> bool:
    """From the spec alone, so that a resumed job decides as it did at its start."""
    layers = sum(isinstance(module, (nn.Conv2d, nn.Linear)) for module in step.method.model.modules())
    with no_trace(step), Counter() as counter:  # type: ignore[no-untyped-call]
        step.rehearse(step.feed.sizes[0])
    return layers <= COMPILE_UP_TO_LAYERS and int(counter.total) * step.method.steps >= COMPILE_FROM_FLOP


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
