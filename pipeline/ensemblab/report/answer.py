"""The study's answer in plain sentences. Each one follows from the verdicts on test accuracy, and none goes beyond."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from ensemblab.analysis.arms import grouped
from ensemblab.analysis.comparisons import Comparison
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.statistics import BETTER, UNCLEAR, WORSE, judge_family
from ensemblab.report.names import spoken
from ensemblab.report.notes import counted, machine
from ensemblab.report.tables.model import signed


@dataclass(frozen=True)
class Advice:
    """What to export for one data set. Without validation data there is no `command`."""

    text: str
    command: str = ""


@dataclass(frozen=True)
class Answer:
    """`points` has one for each method and baseline, as (claim, detail). `closing` is paragraphs."""

    headline: str
    points: list[tuple[str, str]]
    closing: list[str]
    advice: Sequence[Advice] = ()


def answer(findings: Findings) -> Answer:
    plain = [comparison for comparison in findings.comparisons if not comparison.arm.variant]
    pairs = grouped(plain, lambda comparison: (comparison.arm.key, comparison.baseline.key))
    decided_first = sorted(pairs.values(), key=lambda found: all(c.difference.verdict == UNCLEAR for c in found))
    seeds = len(findings.plan.seeds)
    closing = " ".join([*_sensitivity(plain, seeds), *_variants(findings.comparisons)])
    points = [_point(found) for found in decided_first]
    return Answer(_headline(plain, seeds), points, [closing] * bool(closing), list(_exports(findings)))


def _headline(comparisons: Sequence[Comparison], seeds: int) -> str:
    if not comparisons:
        return "No method in this study has its baseline beside it, so there is nothing to compare."
    if seeds == 1:
        return "One seed cannot tell a real difference from noise, so there is no verdict. Add seeds to get one."
    winners = dict.fromkeys(c.arm.label for c in comparisons if c.difference.verdict == BETTER)
    lead = f"{_joined(winners)} beat a baseline." if winners else "No method is shown to beat its baseline."
    count = counted(len(comparisons), "comparison")
    return f"{lead} Of {count} of test accuracy over {seeds} seeds, {_tally(comparisons)}."


def _tally(comparisons: Sequence[Comparison]) -> str:
    counts = Counter(comparison.difference.verdict for comparison in comparisons)
    return _joined(
        f"{counts[v]} {'is' if counts[v] == 1 else 'are'} {v}" for v in (BETTER, WORSE, UNCLEAR) if counts[v]
    )


def _point(found: Sequence[Comparison]) -> tuple[str, str]:
    method, baseline = found[0].arm.label, spoken(found[0].baseline)
    verdicts = grouped(found, lambda comparison: comparison.difference.verdict)
    claims = {
        BETTER: f"{method} beats {baseline}",
        WORSE: f"{method} loses to {baseline}",
        UNCLEAR: f"{method} cannot be told from {baseline}",
    }
    claim = claims.get(next(iter(verdicts))) if len(verdicts) == 1 else None
    if len(found) == 1:
        difference = found[0].difference
        detail = f"{signed(difference.mean, '+.2f')} points"
        if difference.low is not None and difference.high is not None:
            detail += f" (95% interval {signed(difference.low, '+.2f')} to {signed(difference.high, '+.2f')})"
        detail += f" for {found[0].arm.setting.label}"
    elif len(verdicts) == 1:
        detail = f"{_span(found)} points in all {len(found)} settings"
    else:
        detail = "; ".join(_share(verdict, verdicts[verdict], len(found)) for verdict in claims if verdict in verdicts)
    return f"{claim or f'{method} against {baseline}'}:", f"{detail}{_cost(found)}."


def _share(verdict: str, found: Sequence[Comparison], total: int) -> str:
    named = verdict != UNCLEAR and len(found) <= 3
    where = f", for {_joined(comparison.arm.setting.label for comparison in found)}" if named else ""
    return f"{verdict} in {len(found)} of {total} settings ({_span(found)} points{where})"


def _span(found: Sequence[Comparison]) -> str:
    means = [comparison.difference.mean for comparison in found]
    return " to ".join(dict.fromkeys(signed(mean, "+.2f") for mean in (min(means), max(means))))


def _cost(found: Sequence[Comparison]) -> str:
    """Averaged over settings. Parameters are mentioned only where they differ."""
    costs = list(_time(found))
    if (size := round(fmean(ratio for c in found for ratio in c.ratios("parameters_inference")), 2)) != 1:
        costs.append(f"{size:g} times the parameters at inference")
    return f", with {_joined(costs)}" if costs else ""


def _time(found: Sequence[Comparison]) -> Iterator[str]:
    """Clocks are noisy too, so a difference in time has to pass a test, and mixed devices get no claim."""
    results = [result for c in found for arm in (c.arm, c.baseline) for result in arm.results]
    extra = [100 * (ratio - 1) for comparison in found for ratio in comparison.ratios("seconds")]
    if len(extra) < 2 or len({machine(run) for result in results for run in result.runs}) > 1:
        return
    [judged] = judge_family([extra])
    if judged.verdict == UNCLEAR or round(judged.mean) == 0:
        yield "no clear difference in training time"
    else:
        yield f"{abs(judged.mean):.0f}% {'more' if judged.mean > 0 else 'less'} training time"


def _variants(comparisons: Sequence[Comparison]) -> Iterator[str]:
    if variants := [c for c in comparisons if c.arm.variant and c.difference.p is not None]:
        yield f"Of {counted(len(variants), 'comparison')} of a variant with its plain method, {_tally(variants)}."


def _sensitivity(comparisons: Sequence[Comparison], seeds: int) -> Iterator[str]:
    unclear = [c.difference.detectable for c in comparisons if c.difference.verdict == UNCLEAR]
    if sizes := [size for size in unclear if size is not None]:
        span = " to ".join(dict.fromkeys(f"{size:.2f}" for size in (min(sizes), max(sizes))))
        yield (
            f"Where methods are not distinguishable, the seeds are too few to tell: the smallest difference that "
            f"{seeds} seeds could reliably detect there is {span} points."
        )
    if comparisons and seeds > 1:
        yield "Verdicts allow for the number of comparisons, and intervals do not."
        yield "Both cover only seed noise, on this one test set."


def _exports(findings: Findings) -> Iterator[Advice]:
    for choice in findings.choices:
        dataset, result = choice.arm.setting.dataset_label, choice.result
        if choice.chosen:
            yield Advice(
                f"For {dataset}, the run to export is {result.run} ({spoken(choice.arm)}), chosen on validation data. "
                f"Its test accuracy is {result.accuracy:.2f}%.",
                shlex.join(["ensemblab", "export", result.run, "model"]),
            )
    if without := [c.arm.setting.dataset_label for c in findings.choices if not c.arm.has("val_accuracy")]:
        yield Advice(f"There is no validation data for {_joined(without)}, so no run is named for export.")


def _joined(parts: Iterable[str]) -> str:
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last
