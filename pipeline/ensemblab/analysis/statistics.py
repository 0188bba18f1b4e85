"""Paired tests over seeds. The distributions come from scipy.special, which loads far faster than scipy.stats."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy import special

LEVEL = 0.05
POWER = 0.8

BETTER, WORSE, UNCLEAR, UNTESTED = "better", "worse", "not distinguishable", "no verdict"


@dataclass(frozen=True)
class Spread:
    """A mean and its sample standard deviation, which one value does not have."""

    mean: float
    sd: float | None
    n: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None, len(values))


@dataclass(frozen=True)
class Difference:
    """A mean paired difference. With one seed, only `mean` and `n` are known.

    `low` and `high` bound its 95% t interval, and `p` is two-sided: these three are for the difference alone.
    `p_holm`, `verdict` and `detectable` allow for the rest of its family.
    """

    mean: float
    n: int
    verdict: str = UNTESTED
    low: float | None = None
    high: float | None = None
    p: float | None = None
    p_holm: float | None = None
    detectable: float | None = None


def judge_family(family: Sequence[Sequence[float]], step: float = 0.0, higher: bool = True) -> list[Difference]:
    """Test each list of paired differences against zero, with at most a 5% chance of any false verdict.

    `step` is the metric's resolution, and `higher` says whether more of it is better.
    """
    spreads = [Spread.of(differences) for differences in family]
    errors = {index: standard_error(s.sd, s.n, step) for index, s in enumerate(spreads) if s.sd is not None}
    p_values = {index: _p_value(spreads[index], error) for index, error in errors.items()}
    judged = [Difference(spread.mean, spread.n) for spread in spreads]
    for (index, p), p_holm in zip(p_values.items(), holm(list(p_values.values())), strict=True):
        mean, n, error = spreads[index].mean, spreads[index].n, errors[index]
        margin = critical_t(n - 1, LEVEL) * error
        verdict = verdict_of(mean, p_holm, higher)
        # Holm's first step is its strictest, and the one that a lone real effect has to pass.
        detectable = _noncentrality(n, LEVEL / len(errors)) * error
        judged[index] = Difference(mean, n, verdict, mean - margin, mean + margin, p, p_holm, detectable)
    return judged


def verdict_of(mean: float, p: float, higher: bool) -> str:
    return UNCLEAR if p >= LEVEL else BETTER if (mean > 0) == higher else WORSE


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjusted p-values, in the order given."""
    adjusted, largest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        largest = max(largest, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, largest)
    return adjusted


def standard_error(sd: float, n: int, step: float) -> float:
    """On a small test set all seeds can differ by the same count of images, which would make any gap certain.

    Such a tie gets the least deviation that the seeds could have shown: one of them off by one `step`.
    """
    return float(max(sd, step / n**0.5) / n**0.5)


def _p_value(spread: Spread, error: float) -> float:
    if error == 0:
        return float(spread.mean == 0)
    return float(2 * special.stdtr(spread.n - 1, -abs(spread.mean) / error))


def critical_t(freedom: float, level: float) -> float:
    """Two-sided."""
    return -float(special.stdtrit(freedom, level / 2))


def _noncentrality(n: int, level: float) -> float:
    """The true difference, in standard errors, that a t test at `level` finds four times in five."""
    return float(special.nctdtrinc(n - 1, 1 - POWER, critical_t(n - 1, level)))
