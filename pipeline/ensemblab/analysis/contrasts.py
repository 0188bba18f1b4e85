"""The study's comparisons again, in a score on shifted or unfamiliar images."""

from collections.abc import Mapping, Sequence

import numpy as np

from ensemblab.analysis.arms import grouped
from ensemblab.analysis.comparisons import Comparison, concluded
from ensemblab.analysis.metrics import Floats, Labels
from ensemblab.analysis.sampling import Sample
from ensemblab.analysis.statistics import judge_family


def contrast(comparisons: Sequence[Comparison], score: str, groups: Mapping[str, Labels]) -> list[Comparison]:
    """Those of `comparisons` whose arms have the score, judged and corrected as they were."""
    kind, found = score.partition(".")[0].rpartition("_")[2], []
    scored = [comparison for comparison in comparisons if comparison.arm.has(score)]
    for family in grouped(scored, lambda comparison: (comparison.arm.setting, bool(comparison.arm.variant))).values():
        drawn = [_drawn(comparison, score, kind, groups) for comparison in family]
        by_seed = [[own.value(score) - base.value(score) for own, base in each.pairs] for each in family]
        differences = judge_family(by_seed, drawn[0][0][0].step, kind != "nll")
        for comparison, ((sample, by_image), *others), difference in zip(family, drawn, differences, strict=True):
            on_new = sample.interval(by_image, [other.error(values) for other, values in others])
            found.append(Comparison(comparison.arm, comparison.baseline, difference, on_new))
    return concluded(found, kind != "nll")


def _drawn(comparison: Comparison, score: str, kind: str, groups: Mapping[str, Labels]) -> list[tuple[Sample, Floats]]:
    """Each set of images that the score rests on, with its (seeds, images) differences. The first's give its mean."""
    drawn = []
    for name in comparison.arm.results[0].by_image[score]:
        differences = np.array(
            [own.by_image[score][name] - base.by_image[score][name] for own, base in comparison.pairs]
        )
        shown = np.flatnonzero(~np.isnan(differences[0]))
        sample = Sample.of(kind, shown, groups[name][shown] if name in groups else None)
        drawn.append((sample, differences[:, shown]))
    return drawn
