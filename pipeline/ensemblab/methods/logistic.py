"""Quick multinomial logistic regression on stored features, and its cross-validation."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

FOLDS = 5
STEPS = 30  # of L-BFGS for each strength, which starts from the fit before


def logistic_path(
    features: Tensor, labels: Tensor, classes: int, balanced: bool, strengths: Sequence[float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each λ, the weight and bias that minimise CE + (λ/2) ‖W‖² on centred features of mean variance 1.

    They apply to the features as they are. Of two classes, only the difference of the two rows is penalised.
    """
    counts = labels.bincount(minlength=classes)
    present = int(counts.count_nonzero())
    variance, mean = torch.var_mean(features, 0, correction=0)
    scale = variance.mean().sqrt() if variance.any() else 1.0
    inputs = (features - mean) / scale
    # Along the principal axes, and scaled by the curvature there, L-BFGS needs a tenth of the steps.
    spectrum, axes = (each.to(inputs) for each in torch.linalg.eigh((inputs.T @ inputs / len(inputs)).cpu()))
    inputs, weights = inputs @ axes, 1 / counts.clamp(min=1).to(inputs) if balanced else None
    fitted, unseen = inputs.new_zeros(inputs.shape[1] + 1, classes), -1e4 * (counts == 0)
    for strength in strengths:
        penalty = strength * (2 if present == 2 else 1)
        curvature = torch.cat([spectrum.clamp(min=0) / (4 * present) + penalty, spectrum.new_full([1], 1 / present)])
        units = curvature.rsqrt()[:, None]
        solver = torch.optim.LBFGS([free := fitted / units], 1, STEPS, None, 1e-6, 1e-12, 8, "strong_wolfe")

        def loss(free: Tensor = free, units: Tensor = units, penalty: float = penalty) -> Tensor:
            both = free.requires_grad_() * units  # the solver turns gradients on
            value = F.cross_entropy(inputs @ both[:-1] + both[-1] + unseen, labels, weights)
            value = value + penalty / 2 * both[:-1].square().sum()
            free.grad = torch.autograd.grad(value, free)[0]
            return value.detach()

        solver.step(loss)
        fitted = free.detach() * units
        weight = (axes @ fitted[:-1] / scale).T
        yield weight, fitted[-1] + unseen - weight @ mean


def folds_of(labels: NDArray[np.int64], groups: NDArray[np.int64] | None) -> Tensor:
    """Each image's fold. Each class is dealt round the folds, and related images stay together."""
    _, first, group = np.unique(np.arange(len(labels)) if groups is None else groups, True, True)
    order = np.lexsort((np.random.default_rng(0).random(len(first)), labels[first]))
    return torch.from_numpy(order.argsort()[group] % FOLDS)
