"""A stand-in for CUDA graphs that has their dangers: it replays the recorded kernels, and runs no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Kernels(TorchDispatchMode):
    """Records each operation, and notes those that a CUDA graph cannot hold."""

    def __init__(self, device):
        super().__init__()
        self.device, self.calls, self.faults = device, [], []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        self.calls.append((func, args, kwargs or {}, result))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        on_host = [tensor for tensor in tensors if tensor.device.type != self.device.type and name != "detach"]
        if name.startswith(("index_put", "_index_put")) or name == "index":
            sized_by_data = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        else:
            sized_by_data = torch.Tag.dynamic_output_shape in func.tags and name != "one_hot"
        if sized_by_data or torch.Tag.data_dependent_output in func.tags:
            self.faults.append(f"{name} waits for the device")
        elif name == "lift_fresh" or (on_host and (len(on_host) == len(tensors) or name in ("_to_copy", "copy_"))):
            self.faults.append(f"{name} uses a tensor on the host")
        return result

    @torch.no_grad()
    def replay(self):
        """Python's numbers are frozen, and tensors from outside are held by address."""
        made = {}
        for func, args, kwargs, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: made.get(id(tensor), tensor), (args, kwargs))
            results = tree_leaves(func(*args, **kwargs))
            made.update(zip(map(id, tree_leaves(recorded)), results, strict=True))


class Tapes:
    def __init__(self):
        self.captures = 0

    def __call__(self, step):
        self.captures += 1
        replays = {}
        for size in set(step.feed.sizes):
            step.cursor.zero_()
            with Kernels(step.runtime.device) as tape:
                step(size)
            if tape.faults:
                raise RuntimeError(tape.faults[0])
            replays[size] = tape.replay
        return replays
