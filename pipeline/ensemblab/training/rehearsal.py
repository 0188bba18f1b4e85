"""Steps that leave no trace, and what they tell: whether a graph could replay the step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ensemblab.training.python_state import PythonState
from ensemblab.training.step import Step

# Tensor methods that need the value on the host. On a CPU they reach no kernel, so they are caught by name.
READS = {"tolist", "numpy", "cpu", "__array__"}


def python_state(step: Step) -> PythonState:
    bench = step.method.bench
    data = [bench.data, *bench.feeds.values(), *(feed.images for feed in bench.feeds.values())]
    return PythonState({"self": step.method, "network": bench.network}, without=[bench, bench.shelf, *data])


@contextmanager
def no_trace(step: Step) -> Iterator[PythonState]:
    """Undo the block's steps. Tensors are restored in place, because a graph holds their addresses."""
    state, device = python_state(step), step.runtime.device
    written = (*state.tensors, *step.optimizer.buffers, step.cursor, step.correct)
    tensors = [tensor for tensor in written if 0 not in tensor.stride()]
    saved = [tensor.detach().to("cpu", copy=True) for tensor in tensors]  # off the device, to spare its memory
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield state
    finally:
        step.runtime.wait()
        state.restore()
        for tensor, before in zip(tensors, saved, strict=True):
            tensor.detach().copy_(before)
        for parameter in step.optimizer.parameters:
            parameter.grad = None
        step.runtime.wait()


def why_eager(step: Step) -> str | None:
    """Why replaying the step's kernels would not do what the step does; None if it would."""
    with no_trace(step) as state:
        if state.opaque:
            return f"`{state.opaque[0]}` is an iterator or a random generator, which a graph would not advance"
        for size in set(step.feed.sizes):
            traces = []
            for _ in range(2):
                kernels = Kernels(step.runtime.device)
                with kernels, _Reads(kernels.faults):
                    step.rehearse(size)
                if kernels.faults:
                    return kernels.faults[0]
                if changed := state.change():
                    return f"its step changes {changed}, which a graph would freeze"
                traces.append(kernels.trace)
            if traces[0] != traces[1]:
                return "its step gives the device other work or other numbers each time, which a graph would freeze"
    return None


class Kernels(TorchDispatchMode):
    """Notes each operation with its Python arguments, and those that a graph cannot hold."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.trace: list[str] = []
        self.faults: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        leaves, name = tree_leaves((args, kwargs)), func.overloadpacket.__name__
        self.trace.append(repr([name, *(leaf for leaf in leaves if isinstance(leaf, (int, float)))]))
        tensors = [leaf for leaf in (*leaves, *tree_leaves(result)) if isinstance(leaf, Tensor)]
        on_host = [tensor for tensor in tensors if tensor.device.type != self.device.type and name != "detach"]
        if name.startswith(("index_put", "_index_put")) or name == "index":
            sized_by_data = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        else:
            sized_by_data = torch.Tag.dynamic_output_shape in func.tags and name != "one_hot"
        if torch.Tag.data_dependent_output in func.tags:
            self.faults.append("its step reads a value back from the device, as `.item()` or `if tensor` does")
        elif sized_by_data:
            self.faults.append(f"the size of `{name}`'s result in its step depends on the data")
        elif name == "lift_fresh" or (on_host and (len(on_host) == len(tensors) or name in ("_to_copy", "copy_"))):
            self.faults.append("its step makes or uses a tensor on the host, as `torch.tensor(...)` does")
        return result


class _Reads(TorchFunctionMode):
    def __init__(self, faults: list[str]) -> None:
        super().__init__()
        self.faults = faults

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in READS:
            self.faults.append(f"its step reads a value back from the device, with `{name}`")
        return func(*args, **(kwargs or {}))
