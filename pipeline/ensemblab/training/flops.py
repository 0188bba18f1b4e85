"""What a job costs in FLOPs: two for each multiply-add of its convolutions, matrix products and attention."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from ensemblab.errors import warn
from ensemblab.training.snapshot import Snapshot
from ensemblab.training.step import Step

aten = torch.ops.aten
_ON_CPU = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}


class Counter(TorchDispatchMode):
    """FlopCounterMode imports the compiler. It also misses attention on a CPU, and counts a grouped convolution's
    weight gradient once for each group.
    """

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the mode itself would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operation = func(*args, **(kwargs or {})), func.overloadpacket
        if operation in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
            self.total += 2 * result.numel() * args[-2].shape[-1]
        elif operation is aten.convolution:
            self.total += _convolution(args[0], args[1], result, transposed=args[6])
        elif operation is aten.convolution_backward:  # each gradient costs what the forward pass did
            self.total += sum(args[10][:2]) * _convolution(args[1], args[2], args[0], transposed=args[7])
        elif "attention" in operation.__name__:
            from torch.utils.flop_counter import flop_registry

            if formula := flop_registry.get(_ON_CPU.get(operation, operation)):
                self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def _convolution(inputs: Tensor, weight: Tensor, outputs: Tensor, transposed: bool) -> int:
    return 2 * (inputs if transposed else outputs).numel() * math.prod(weight.shape[1:])


def count_flops(step: Step, networks: list[str]) -> dict[str, Any]:
    """For the outcome of a job whose results are all made, so that counting cannot touch them or lose them."""
    bench = step.method.bench
    try:
        predictor = step.method.predictor(networks).to(bench.runtime.device)
        inference = inference_flops(predictor, next(step.feed.in_order(2)))
        return {"flops_inference": inference, "flops_training": training_flops(step)}
    except Exception as error:  # a user's method need not be able to take a step after its `finish`
        warn(f"{bench.job.name}: its FLOPs could not be counted: {error!r}")
        return {}


def step_flops(step: Step) -> int:
    """Of a step that is undone. A teacher's forward passes are part of it."""
    with Snapshot(step), Counter() as counter:  # type: ignore[no-untyped-call]
        step.method.model.train()
        step.method.steps_done.zero_()
        step(step.seek(0))
    return int(counter.total)


def training_flops(step: Step) -> int:
    method, sizes = step.method, step.feed.sizes
    step.full_batch_loss = method.loss  # never the compiled one
    total = step_flops(step) * sum(sizes) * method.recipe.epochs // sizes[0]
    if method.batchnorm_passes() and any(isinstance(m, _BatchNorm) for m in method.model.modules()):
        total += method.batchnorm_passes() * sum(sizes) * inference_flops(method.model, next(step.feed.in_order(2)))
    return total


@torch.no_grad()
def inference_flops(predictor: nn.Module, inputs: Tensor) -> int:
    """For each of `inputs`."""
    with Counter() as counter:  # type: ignore[no-untyped-call]
        predictor.eval()(inputs)
    return int(counter.total) // len(inputs)
