"""Capture a step as CUDA graphs. These are the only calls of training that a CPU cannot make."""

import gc
import warnings
from collections.abc import Callable

import torch

from ensemblab.training.step import Step

Replays = dict[int, Callable[[], None]]  # by batch size


def capture_cuda_graphs(step: Step) -> Replays:
    """The caller undoes what the warm-up trains. The graphs never run at once, so they share one memory pool."""
    gc.collect()  # freeing one graph while another is being captured is an error
    graphs = {size: torch.cuda.CUDAGraph() for size in sorted(set(step.feed.sizes), reverse=True)}
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    noise = torch.cuda.default_generators[step.runtime.device.index or 0]
    spare = noise.clone_state()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):  # the debug mode is "a prototype"
            # In the first round cuDNN, cuBLAS and the compiler make their choices. The second finds a step that waits
            # for the device, which would fail halfway through its capture.
            for mode in ("default", "error"):
                torch.cuda.set_sync_debug_mode(mode)
                for size in graphs:
                    step.cursor.zero_()
                    step(size)
            torch.cuda.set_sync_debug_mode("default")
            for size, graph in graphs.items():
                step.cursor.zero_()
                with torch.cuda.graph(graph, pool, stream):
                    step(size)
    except RuntimeError:
        noise.graphsafe_set_state(spare)  # a failed capture can leave the generator unfit for eager steps
        raise
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    return {size: graph.replay for size, graph in graphs.items()}
