"""The ranges in which tuning looks for a setting's value."""

from dataclasses import dataclass

from pydantic import JsonValue


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, whole ones if both ends are. `log` spreads them evenly over the magnitudes."""

    low: float
    high: float
    log: bool = False


Space = Range | list[JsonValue]  # a list is of values to choose from
