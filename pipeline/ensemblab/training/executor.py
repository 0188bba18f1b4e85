"""Run a job's steps compiled, or replayed from CUDA graphs, for as long as they agree with eager ones."""

import gc
import time
import warnings
from collections.abc import Callable

import torch
from torch import nn

from ensemblab.training.flops import step_flops
from ensemblab.training.snapshot import Effect, Snapshot, effect
from ensemblab.training.step import Step

# On an H200 compiling took 23 to 44 s and saved about a quarter of a step, so it repays a job of minutes.
# It had not ended after 200 s for the 167 layers of PreResNet-164.
COMPILE_FROM_FLOP = 2.5e16
COMPILE_UP_TO_LAYERS = 60
# The relative errors that rounding in 16 bits may cause. Those of float32 are held to a tenth of these.
ROUNDING = {"loss": 0.1, "gradient": 0.5}
# A graph runs the eager step's kernels, and differs only where they add in no fixed order.
REORDERING = 1e-3
Replays = dict[int, Callable[[], None]]  # by batch size


class Executor:
    """Call it to take a step. `capture` is None once steps run eagerly. `seconds` went into preparing."""

    def __init__(self, step: Step, capture: Callable[[Step], Replays] | None = None) -> None:
        self.step, self.method, self.job, self.runtime = step, step.method, step.method.bench.job, step.runtime
        self.capture = capture or (capture_cuda_graphs if self.runtime.captures else None)
        self.compiles, self.compiled_epochs, self.seconds = self.runtime.compiled, 0, 0.0
        self.release()

    def __call__(self, size: int) -> None:
        self.replays[size]() if self.replays else self.step(size)

    def prepare(self) -> None:
        """Once an epoch is loaded. It checks every epoch, since Python may change what a graph has frozen."""
        started = time.perf_counter()
        if self.capture and self.step.optimizer.own:
            self._stop_capturing("its method brings its own optimiser")
        if self.capture and (reason := self.method.why_not_capturable()):
            self._stop_capturing(reason)
        if self.compiles is None:
            self.compiles = bool(self.capture) and not self.job.deterministic and repays_compiling(self.step)
        if self.compiles and (reason := _fault(self._check_compiled, "compiling failed")):
            print(f"{self.job.name}: runs uncompiled, because {reason}", flush=True)
            self.compiles, self.step.full_batch_loss = False, self.method.loss
            self.release()
        if self.capture and (reason := _fault(self._check_graphs, "capturing its step failed")):
            self._stop_capturing(reason)
        self.compiled_epochs += self.compiles
        self.seconds += time.perf_counter() - started

    def resume(self, epochs: int, compiled_epochs: int) -> None:
        """A job that has run uncompiled stays so, as it would have without the interruption."""
        self.compiled_epochs, self.compiles = compiled_epochs, compiled_epochs == epochs and self.compiles

    def release(self) -> None:
        """The graphs keep a step's worth of the device's memory to themselves."""
        self.replays: Replays = {}
        self._captured_tensors: list[torch.Tensor] = []  # kept alive, since the graphs hold their addresses

    def _stop_capturing(self, reason: str) -> None:
        print(f"{self.job.name}: runs eagerly, without a CUDA graph, because {reason}", flush=True)
        self.capture = None
        self.release()

    def _check_compiled(self) -> str | None:
        step, loss = self.step, self.step.full_batch_loss
        if loss == self.method.loss:
            print(f"{self.job.name}: compiling its loss, which takes up to a minute", flush=True)
            loss = torch.compile(loss, dynamic=False, options={"fallback_random": True})  # the eager step's noise
        step.full_batch_loss = self.method.loss
        expected = effect(step, 0)
        step.full_batch_loss = loss
        return beyond_rounding(effect(step, 0).errors(expected), self.runtime.precision)

    def _check_graphs(self) -> str | None:
        """Graphs that no longer agree with the eager step are captured again, and new ones must agree."""
        assert self.capture
        step, first = self.step, effect(self.step, 0)
        if first.python:
            return f"its step changes {first.python}, which a graph would freeze"
        if self.replays and not self._replay_error(0, first):
            return None
        self.release()
        with Snapshot(step) as before:
            self.replays, self._captured_tensors = self.capture(step), list(before.tensors)
        last = len(step.feed) - 1  # which has a graph of its own if its batch is short
        errors = (self._replay_error(at, effect(step, at) if at else first) for at in sorted({0, min(1, last), last}))
        return next(filter(None, errors), None)

    def _replay_error(self, index: int, expected: Effect) -> str | None:
        errors = effect(self.step, index, self).errors(expected)
        if self.job.deterministic:
            return _beyond(errors, dict.fromkeys(errors, 0))
        if max(errors.values()) <= REORDERING:
            return None
        scatter = effect(self.step, index).errors(expected)  # between two eager steps
        return _beyond(errors, {kind: REORDERING + 4 * scatter[kind] for kind in errors})


def capture_cuda_graphs(step: Step) -> Replays:
    """These are the only calls of training that a CPU cannot make.

    The caller undoes what the warm-up trains. The graphs never run at once, so they share one memory pool.
    """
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


def _fault(check: Callable[[], str | None], failure: str) -> str | None:
    try:
        return check()
    except RuntimeError as error:  # no C compiler, a GPU too old for Triton, no memory for the check, and many more
        return f"{failure}: " + str(error).strip().partition("\n")[0]


def beyond_rounding(errors: dict[str, float], precision: str) -> str | None:
    return _beyond(errors, {kind: limit / 10 if precision == "float32" else limit for kind, limit in ROUNDING.items()})


def _beyond(errors: dict[str, float], limits: dict[str, float]) -> str | None:
    kind = next((kind for kind, limit in limits.items() if errors.get(kind, 0) > limit), None)
    return kind and f"its {kind} differs from the eager step's by {100 * errors[kind]:.2g}%"


def repays_compiling(step: Step) -> bool:
    """From the spec alone, so that a resumed job decides as it did at its start."""
    layers = sum(isinstance(module, (nn.Conv2d, nn.Linear)) for module in step.method.model.modules())
    return layers <= COMPILE_UP_TO_LAYERS and step_flops(step) * step.method.steps >= COMPILE_FROM_FLOP
