"""The ranges in which tuning looks for a setting's value."""

import math
from dataclasses import dataclass

from pydantic import JsonValue


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, whole ones if both ends are. `log` spreads them evenly over the magnitudes."""

    low: int | float
    high: int | float
    log: bool = False

    def at(self, share: float) -> float:
        """The value that far from `low` to `high`, to three digits, and never outside them."""
        low, high = self.low, self.high
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        whole = isinstance(low, int) and isinstance(high, int)
        return min(max(round(value) if whole else float(f"{value:.3g}"), low), high)

    def share_of(self, value: float) -> float:
        """The inverse of `at`. A value outside the range lies a quarter beyond its nearer end."""
        if not self.low <= value <= self.high:
            return -0.25 if value < self.low else 1.25
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


Space = Range | list[JsonValue]  # a list is of values to choose from
Point = dict[str, JsonValue]  # a value for each of some settings
ANY_RATE = Range(1e-12, 1e6, log=True)
