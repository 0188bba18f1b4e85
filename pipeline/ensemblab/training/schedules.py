"""Learning rates. Each is set anew for every step."""


def plateau_decay(done: float, lr: float, final: float) -> float:
    """`lr` for the first half of the schedule, falling linearly to `final` at nine tenths, then flat."""
    return lr + (final - lr) * min(max((done - 0.5) / 0.4, 0.0), 1.0)


def triangle(cycles: float, high: float, low: float) -> float:
    """`high` at each whole number of cycles, `low` halfway between."""
    return low + (high - low) * abs(2 * (cycles % 1) - 1)


def inverse_time(step: int, lr: float, decay: float) -> float:
    return lr / (1 + decay * step)


def step_decay(step: int, steps: int, lr: float) -> float:
    """`lr`, and a tenth of it from two thirds on."""
    return lr if 3 * step < 2 * steps else lr / 10
