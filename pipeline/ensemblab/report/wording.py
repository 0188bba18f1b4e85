"""Numbers, names and verdicts in words. Tables and sentences take them from here, so that they agree."""

import math
from collections.abc import Iterable

from ensemblab.analysis.arms import Arm
from ensemblab.analysis.comparisons import Comparison
from ensemblab.analysis.verdicts import UNDECIDED, Scale

SCORES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy"}
_FAMILIES = {"ste": "STE layers", "transfer": "transfer learning", "compare": "the arms of compare"}


def spoken(arm: Arm) -> str:
    """Its label, in words that need no knowledge of the paper."""
    return f"ordinary fine-tuning ({arm.label})" if arm.info.id == "l2" else arm.label


def for_family(family: str, name: str, title: str, families: Iterable[str]) -> tuple[str, str]:
    """A file's name and title. The plain ones are INE's or, among `families` without it, those of `compare`."""
    if family == "ine" or (family == "compare" and "ine" not in families):
        return name, title
    return f"{family}_{name}", f"{title}: {_FAMILIES[family]}"


def cost(arm: Arm, baseline: Arm | None) -> str:
    """Empty where the two cost alike. It is from counts alone, since wall time drifts with the machine's load."""
    epochs = arm.ratio("epochs", baseline) or 1
    inference = arm.ratio("flops_inference", baseline) or arm.ratio("parameters_inference", baseline) or 1
    parts = [f"{epochs:.3g}× the epochs"] * (epochs != 1)
    return ", ".join(parts + [f"{inference:.3g}× the cost to predict"] * (abs(inference - 1) > 0.1))


def ruled_out(comparison: Comparison) -> str:
    """For an undecided difference, what its interval leaves room for."""
    difference, scale = comparison.difference, Scale.of(comparison.score)
    if difference.verdict != UNDECIDED or not difference.interval:
        return ""
    loss, gain = sorted(scale.sign * bound for bound in difference.interval)
    if loss > 0 or gain < 0:
        return f"leans {'better' if loss > 0 else 'worse'}"
    digits = 1 if scale.point == 1 else 3
    above = [(math.floor(bound * 10**digits) + 1) / 10**digits for bound in (gain, -loss)]  # so "at most" stays true
    parts = [f"{x:.{digits}f} {way}" for way, x in zip(("better", "worse"), above, strict=True) if x <= scale.span]
    return f"at most {' or '.join(parts)}" if parts else ""


def over_seeds(counts: Iterable[int]) -> str:
    if (known := sorted(set(counts) - {0, 1})) == []:
        return "One seed, so no deviation is known."
    return f"Mean ± standard deviation over {joined(map(str, known), 'or')} seeds."


def signed(value: float, form: str) -> str:
    """With a true minus sign."""
    return format(value, form).replace("-", "−")


def with_prefix(count: float) -> str:
    """To three digits, such as 1.25 G."""
    count = float(f"{count:.3g}")
    power = min(int(math.log10(max(count, 1))) // 3, 8)
    return f"{count / 1000**power:#.3g}".rstrip(".") + f" {' kMGTPEZY'[power]}".rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def joined(parts: Iterable[str], by: str = "and", most: int | None = None) -> str:
    """Each part once. Beyond `most`, the rest are counted."""
    unique = list(dict.fromkeys(parts))
    *others, last = [*unique[: most - 1], f"{len(unique) - most + 1} more"] if most and len(unique) > most else unique
    return f"{', '.join(others)} {by} {last}" if others else last
