"""The ranges in which tuning looks for a setting's value."""

from dataclasses import dataclass

from pydantic import JsonValue


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, whole ones if both ends are. `log` spreads them evenly over the magnitudes."""

    low: int | float
    high: int | float
    log: bool = False

    def at(self, share: float) -> float:
        """The value that far from `low` to `high`, to three digits."""
        whole = isinstance(self.low, int) and isinstance(self.high, int)
        low, high = self.low, self.high + whole  # so that each whole number gets an equal stretch
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return int(value) if whole else min(max(float(f"{value:.3g}"), low), high)


Space = Range | list[JsonValue]  # a list is of values to choose from


def value_at(space: Space, share: float) -> JsonValue:
    return space.at(share) if isinstance(space, Range) else space[int(share * len(space))]
