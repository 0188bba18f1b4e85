"""Capture a step as CUDA graphs. These are the only calls of training that a CPU cannot make."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ensemblab.training.step import Step

WARM_UP = 2  # eager steps before a capture, so that cuDNN, cuBLAS and the compiler have made their choices


class CudaGraphs:
    """A job's own stream and random state: graphs that shared a generator's state would race for its offset."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream()
        self.default = torch.cuda.default_generators[device.index or 0]
        self.noise = self.default.clone_state()

    def capture(self, step: Step) -> dict[int, Callable[[], None]]:
        """A replay for each batch size. The caller undoes what the warm-up trained."""
        gc.collect()  # freeing one graph while another is being captured is an error
        replays: dict[int, Callable[[], None]] = {}
        shared, stream = self.default.graphsafe_get_state(), torch.cuda.current_stream()
        self.default.graphsafe_set_state(self.noise)
        torch.cuda.synchronize()
        try:
            for size in sorted(set(step.feed.sizes)):
                with torch.cuda.stream(self.stream):
                    for _ in range(WARM_UP):
                        step.rehearse(size)
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=self.stream):
                    step(size)
                replays[size] = graph.replay
        finally:
            self.default.graphsafe_set_state(shared)
            torch.cuda.set_stream(stream)  # a capture that fails leaves its own stream current
        return replays

    @contextmanager
    def epoch(self, seed: int) -> Iterator[None]:
        """Replays go in this block, after all that was queued before it and before all that follows."""
        self.noise.manual_seed(seed)
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.synchronize()
