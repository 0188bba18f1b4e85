"""The study's answer in plain sentences. They claim only conclusions: verdicts on new images, corrected together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ensemblab.analysis.arms import by_setting, grouped, off_budget
from ensemblab.analysis.comparisons import Comparison, is_plain_training
from ensemblab.analysis.findings import Findings
from ensemblab.analysis.statistics import BETTER, UNCLEAR, UNTESTED, WORSE
from ensemblab.config.specs import Plan
from ensemblab.report.advice import Advice, advise
from ensemblab.report.names import spoken
from ensemblab.report.notes import counted
from ensemblab.report.tables.model import signed
from ensemblab.report.wording import SCORES, conclusion_words, cost, gap, joined, ruled_out, tuning_note

NAMED = 3  # the most winners or settings that a sentence lists
_CLAIMS = {BETTER: "beats", WORSE: "loses to", UNCLEAR: "cannot be told from"}


@dataclass(frozen=True)
class Answer:
    """`points` has one for each method and baseline, as (claim, detail), and `evidence` each one's comparisons.

    `closing` is paragraphs, and `tuning` stands beside the headline.
    """

    headline: str
    points: list[tuple[str, str]]
    closing: list[str]
    advice: Sequence[Advice] = ()
    evidence: Sequence[Sequence[Comparison]] = ()
    tuning: str = ""


def answer(findings: Findings) -> Answer:
    comparisons = findings.scored
    pairs = grouped((c for c in comparisons if not c.arm.variant), lambda c: (c.arm.key, c.baseline.key)).values()
    evidence = sorted(
        pairs, key=lambda found: (not is_plain_training(found[0].baseline), all(c.conclusion == UNCLEAR for c in found))
    )
    paragraphs = [[*_variants(comparisons), *_references(findings)], list(_grounds(findings))]
    lead = [headline(comparisons, findings.plan)]
    if findings.diverged and not comparisons:
        lead = ["Nothing can be compared."]
    return Answer(
        " ".join([*lead, *_unequal(findings), *_diverged(findings)]),
        [_point(found) for found in evidence],
        [" ".join(sentences) for sentences in paragraphs if sentences],
        list(advise(findings)),
        evidence,
        tuning_note(findings.plan) if comparisons else "",
    )


def headline(comparisons: Sequence[Comparison], plan: Plan) -> str:
    if not comparisons:
        return "No method in this study has its baseline beside it, so there is nothing to compare."
    if len(plan.seeds) == 1:
        return "One seed cannot tell a real difference from noise, so there is no verdict. Add seeds to get one."
    if all(comparison.conclusion == UNTESTED for comparison in comparisons):
        return "All test images are of one group, so there is no verdict on new images. Test on more groups to get one."
    plain = [comparison for comparison in comparisons if is_plain_training(comparison.baseline)]
    targets = joined(dict.fromkeys(spoken(c.baseline) for c in plain), "or") if plain else "its baseline"
    if wins := _wins(plain or comparisons):
        lead = wins
    elif wins := _wins(comparisons):
        lead = f"No method is shown to beat {targets}, though {wins}"
    else:
        lead = f"No method is shown to beat {targets}"
    count = counted(len(comparisons), "comparison")
    return f"{lead}. Of {count} of test {SCORES[plan.score]} over {len(plan.seeds)} seeds, {_tally(comparisons)}."


def _unequal(findings: Findings) -> Iterator[str]:
    clauses = dict.fromkeys(
        f"{arm.label} had {counted(arm.results[0].epochs, 'epoch')} to {spoken(base)}'s {base.results[0].epochs:,}"
        for arm, base in off_budget(findings.arms)
    )
    if clauses:
        yield f"The budgets are not equal: {joined(clauses)}."


def _diverged(findings: Findings) -> Iterator[str]:
    lost = [arm for arm in findings.every_arm if arm.diverged and arm.trained]
    for setting, found in by_setting(lost).items():
        names = joined(spoken(arm) for arm in found)
        others = ", nor is any method judged against plain training" * any(map(is_plain_training, found))
        yield f"For {setting.label}, {names} diverged, and {'has' if len(found) == 1 else 'have'} no verdict{others}."


def _wins(comparisons: Sequence[Comparison]) -> str:
    clauses = []
    for baseline, found in grouped(comparisons, lambda comparison: spoken(comparison.baseline)).items():
        won = list(dict.fromkeys(c.arm.label for c in found if c.conclusion == BETTER))
        if won:
            names = won if len(won) <= NAMED else [*won[: NAMED - 1], f"{len(won) - NAMED + 1} more"]
            partly = any(c.conclusion != BETTER for c in found if c.arm.label in won)
            clauses.append(f"{joined(names)} beat{'s' * (len(won) == 1)} {baseline}{' in some settings' * partly}")
    return "; ".join(clauses)


def _tally(comparisons: Sequence[Comparison]) -> str:
    counts = Counter(c.conclusion if c.conclusion in (BETTER, WORSE) else "undecided" for c in comparisons)
    return joined(
        f"{counts[v]} {'is' if counts[v] == 1 else 'are'} {v}" for v in (BETTER, WORSE, "undecided") if counts[v]
    )


def _point(found: Sequence[Comparison]) -> tuple[str, str]:
    method, baseline = found[0].arm.label, spoken(found[0].baseline)
    readings = grouped(found, conclusion_words)
    if len(readings) > 1:
        detail = "; ".join(_share(reading, some, len(found)) for reading, some in readings.items())
        return f"{method} against {baseline}:", f"{detail}. It has {cost(found)}."
    [reading] = readings
    claim = f"{method} {_CLAIMS.get(reading, 'against')} {baseline}:"
    if reading not in (*_CLAIMS, UNTESTED):
        claim += f" {reading}."
    detail = f"{gap(found[0])} for {found[0].arm.setting.label}"
    if len(found) > 1:
        detail = f"{_span(found)} points in all {len(found)} settings"
    bounds = ruled_out(found)
    return claim, f"{detail}, with {cost(found)}." + f" On new images, {bounds}." * bool(bounds)


def _share(reading: str, found: Sequence[Comparison], total: int) -> str:
    remark = f": {bounds}" if (bounds := ruled_out(found)) else ""
    if not bounds and len(found) <= NAMED:
        remark = f", for {joined(comparison.arm.setting.label for comparison in found)}"
    return f"in {len(found)} of {total} settings {reading} ({_span(found)} points{remark})"


def _span(found: Sequence[Comparison]) -> str:
    means = [comparison.difference.mean for comparison in found]
    return " to ".join(dict.fromkeys(signed(mean, "+.2f") for mean in (min(means), max(means))))


def _variants(comparisons: Sequence[Comparison]) -> Iterator[str]:
    if variants := [c for c in comparisons if c.arm.variant and c.on_new]:
        count = counted(len(variants), "comparison")
        yield f"Of the {count} of a variant with its plain method or with plain training, {_tally(variants)}."


def _references(findings: Findings) -> Iterator[str]:
    """The arms that spend all seeds on one result have no spread, and so no verdict."""
    score = findings.plan.score
    plain = {(arm.setting, arm.info.family): arm for arm in findings.arms if is_plain_training(arm)}
    pooled = [arm for arm in findings.arms if not arm.per_seed and (arm.setting, arm.info.family) in plain]
    for found in grouped(pooled, lambda arm: (arm.key, arm.info.family)).values():
        bases = [plain[arm.setting, arm.info.family] for arm in found]
        gains = [arm.spread(score).mean - base.spread(score).mean for arm, base in zip(found, bases, strict=True)]
        span = " to ".join(dict.fromkeys(signed(gain, "+.2f") for gain in (min(gains), max(gains))))
        yield (
            f"{found[0].label}, with {len(findings.plan.seeds)} times the epochs and networks, is at {span} points "
            f"against {spoken(bases[0])}; as one result from all seeds, it gets no verdict."
        )


def _grounds(findings: Findings) -> Iterator[str]:
    if any(comparison.on_new for comparison in findings.scored):
        yield (
            '"Beats" and "loses to" are about new seeds on new images like these, and allow for all of the study\'s '
            "comparisons. An interval, and what it rules out, is for its own difference alone."
        )
