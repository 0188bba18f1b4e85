"""A stand-in for CUDA graphs that has their dangers: it replays the recorded kernels, and runs no Python."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    """Python's numbers are frozen in it, and tensors from outside are held by address."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        made = {}
        for func, args, kwargs, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: made.get(id(tensor), tensor), (args, kwargs))
            results = tree_leaves(func(*args, **kwargs))
            made.update(zip(map(id, tree_leaves(recorded)), results, strict=True))


class Tapes:
    def __init__(self):
        self.captures = 0

    def capture(self, step):
        self.captures += 1
        replays = {}
        for size in set(step.feed.sizes):
            with Tape() as tape:
                step.rehearse(size)
            tape.calls = tape.calls[1:]  # a capture does not reset the cursor
            replays[size] = tape.replay
        return replays

    def epoch(self, seed):
        return nullcontext()
