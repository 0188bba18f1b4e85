"""Learning rates. Each is set anew for every step."""

import math


def scheduled(shape: str, step: int, steps: int, lr: float, warmup: float = 0.0, final: float | None = None) -> float:
    """A linear rise to `lr` over the share `warmup` of the steps, and then `shape` down to `final`, or its own end."""
    warm = int(warmup * steps)
    if step < warm:
        return lr * (step + 1) / (warm + 1)
    done = (step - warm) / (steps - warm)
    if shape == "plateau":
        return plateau_decay(done, lr, final or lr / 100)
    if shape == "cosine":
        return lr + ((final or 0.0) - lr) * (1 - math.cos(math.pi * done)) / 2
    return step_decay(step, steps, lr, final) if shape == "step" else lr


def plateau_decay(done: float, lr: float, final: float) -> float:
    """`lr` for the first half of the schedule, falling linearly to `final` at nine tenths, then flat."""
    return lr + (final - lr) * min(max((done - 0.5) / 0.4, 0.0), 1.0)


def triangle(cycles: float, high: float, low: float) -> float:
    """`high` at each whole number of cycles, `low` halfway between."""
    return low + (high - low) * abs(2 * (cycles % 1) - 1)


def inverse_time(step: int, lr: float, decay: float) -> float:
    return lr / (1 + decay * step)


def step_decay(step: int, steps: int, lr: float, final: float | None = None) -> float:
    """`lr`, and from two thirds on `final`, by default a tenth of it."""
    return lr if 3 * step < 2 * steps else final or lr / 10
