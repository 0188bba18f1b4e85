"""One comparison in words. Tables and sentences take them from here, so none says more or less than its numbers."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from ensemblab.analysis.comparisons import Comparison
from ensemblab.analysis.statistics import UNCLEAR, Difference
from ensemblab.config.specs import Plan
from ensemblab.report.tables.model import signed

SCORES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy"}
_FLOPS = {"epochs": "epochs", "flops_training": "FLOPs in training", "flops_inference": "FLOPs at inference"}
_COUNTS = {
    "epochs": "epochs",
    "parameters_trained": "parameters in training",
    "parameters_inference": "parameters at inference",
    "flops_training": "training FLOPs",
    "flops_inference": "FLOPs at inference",
}


def tuning_note(plan: Plan) -> str:
    """What stands beside every verdict, about how the arms' settings were chosen."""
    if not plan.searches:
        return (
            "Not tuned: each method ran with its settings as written, so a gap may only mean that they suit one better."
        )
    counts = sorted({len(search.trials) for search in plan.searches})
    span = " to ".join(dict.fromkeys(map(str, (counts[0], counts[-1]))))
    note = f"Tuned on validation images: {span} trial{'s' * (counts[-1] > 1)} for each method, on {trial_budget(plan)}."
    left = dict.fromkeys(
        plan.info(job).label for job in plan.jobs if plan.info(job).compared and not plan.search_for(job)
    )
    return note + (f" {joined(left)} had no trials." if left else "")


def trial_budget(plan: Plan) -> str:
    return "the whole budget" if plan.tuning_share == 1 else f"{plan.tuning_share:.0%} of the budget"


def verdict_words(difference: Difference) -> str:
    """On this test set. An interval that excludes zero is never called not distinguishable."""
    if difference.verdict == UNCLEAR and _excludes_zero(difference.low, difference.high):
        return f"{_direction(difference)}, but not confirmed with {difference.n} seeds"
    return difference.verdict


def conclusion_words(comparison: Comparison) -> str:
    """On new images, and over the whole study."""
    difference, on_new = comparison.difference, comparison.on_new
    if comparison.conclusion != UNCLEAR or on_new is None:
        return comparison.conclusion
    if _excludes_zero(on_new.low, on_new.high):
        return f"{_direction(difference)}, but not confirmed with {difference.n} seeds"
    if _excludes_zero(difference.low, difference.high):
        return f"{_direction(difference)} on this test set, but not confirmed on new images"
    return UNCLEAR


def ruled_out(comparisons: Sequence[Comparison], losses: bool = True) -> str:
    """What all these intervals on new images leave room for. Empty if one of them has no zero in it."""
    intervals = [c.on_new for c in comparisons if c.on_new and not _excludes_zero(c.on_new.low, c.on_new.high)]
    if len(intervals) < len(comparisons):
        return ""
    gain, loss = max(interval.high for interval in intervals), -min(interval.low for interval in intervals)
    return f"any gain is below {_above(gain)} points" + f", and any loss below {_above(loss)}" * losses


def gap(comparison: Comparison) -> str:
    text, on_new = f"{signed(comparison.difference.mean, '+.2f')} points", comparison.on_new
    if on_new is None:
        return text
    return f"{text} (95% interval on new images {signed(on_new.low, '+.2f')} to {signed(on_new.high, '+.2f')})"


def cost(comparisons: Sequence[Comparison]) -> str:
    """From counts alone, averaged over settings: wall time drifts with the machine's load."""
    counted = all(arm.has(count) for c in comparisons for arm in (c.arm, c.baseline) for count in _FLOPS)
    counts, digits = (_FLOPS, 1) if counted else (_COUNTS, 2)  # runs of format 1 have no FLOPs
    means = {count: fmean(r for c in comparisons for r in c.ratios(count) or [1]) for count in counts}
    ratios = {count: _rounded(mean, 2 if count == "epochs" else digits) for count, mean in means.items()}
    parts = [f"{ratio:g} times the {counts[count]}" for count, ratio in ratios.items() if ratio != 1]
    return joined(["as many epochs"] * (ratios["epochs"] == 1) + parts)


def joined(parts: Iterable[str], by: str = "and") -> str:
    *others, last = parts
    return f"{', '.join(others)} {by} {last}" if others else last


def _rounded(ratio: float, digits: int) -> float:
    """A small ratio keeps two significant digits, or a probe would cost nothing."""
    return round(ratio, digits) if ratio >= 0.5 else float(f"{ratio:.2g}")


def _excludes_zero(low: float | None, high: float | None) -> bool:
    return low is not None and high is not None and (low > 0 or high < 0)


def _direction(difference: Difference) -> str:
    return "higher" if difference.mean > 0 else "lower"


def _above(bound: float) -> str:
    """Rounded up, so that "below" stays true."""
    return f"{(math.floor(10 * bound) + 1) / 10:.1f}"
