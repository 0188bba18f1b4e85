"""Choose an arm's next trial from its earlier ones: bracket the rate, then move one setting at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from pydantic import JsonValue

from ensemblab.config.plan import TrialScore
from ensemblab.config.settings import Point, Range, Space
from ensemblab.config.specs import Score, Search
from ensemblab.runs.folder import Run

FACTOR = math.sqrt(10)  # a whole step of the rate. That of another setting is a quarter of its range
SPARE = 2  # trials beyond the study's count, only to bracket the rate
SMALLEST_STEP = 1 / 64


def trial_score(run: Run) -> TrialScore:
    balanced, logits, labels = None, run.array("val_logits"), run.array("val_labels")
    if logits is not None and labels is not None:
        counts, right = np.bincount(labels), np.bincount(labels, logits.argmax(-1) == labels)
        balanced = float(100 * np.mean(right[counts > 0] / counts[counts > 0]))
    return TrialScore(
        accuracy=run.outcome.metrics.get("val_accuracy"),
        balanced_accuracy=balanced,
        nll=run.outcome.metrics.get("val_nll"),
        epochs=len(run.history()),
        flops=run.outcome.flops_training or 0,
    )


@dataclass
class Ladder:
    """The caller `record`s each point's score before it asks for the next. More trials only extend the sequence."""

    search: Search
    score: Score
    points: list[Point] = field(default_factory=list)
    scores: list[TrialScore] = field(default_factory=list)

    def record(self, point: Point, score: TrialScore) -> None:
        self.points.append(point)
        self.scores.append(score)

    @property
    def winner(self) -> int:
        """Where every trial diverged, the settings stay as written."""
        return 0 if self.scores[self._best].nll is None else self._best

    @property
    def _best(self) -> int:
        """By the study's score, then NLL, then the earliest. Among diverged trials, the lowest rate."""

        def rank(index: int) -> tuple[float, float]:
            if (trial := self.scores[index]).nll is None:
                return math.inf, _number(self.points[index].get("lr"))
            return -round(getattr(trial, self.score), 9), trial.nll  # equal balanced accuracies must tie

        return min(range(len(self.scores)), key=rank)

    def next_points(self) -> Iterator[Point]:
        """After the search's own points, which are recorded first."""
        count, moves = self.search.count, self._moves()
        while len(self.points) < count + SPARE * self.search.spare:
            point = self._beyond() or (next(moves, None) if len(self.points) < count else None)
            if point is None:
                return
            yield point

    def _beyond(self) -> Point | None:
        """While the best rate is the highest or lowest tried: the next one past it, if the user's range has one."""
        if "lr" not in self.search.space:
            return None
        rates = [_number(point["lr"]) for point in self.points]
        rises = self.scores[self._best].nll is not None
        steps = [1] * (rises and rates[self._best] == max(rates)) + [-1] * (rates[self._best] == min(rates))
        return next(filter(None, (self._moved("lr", step) for step in steps)), None)

    def _moves(self) -> Iterator[Point]:
        """Each setting goes up, and then down, for as long as that helps. When nothing does, the steps are halved."""
        step = 1.0
        while step >= SMALLEST_STEP:
            start = self._best
            for name in sorted(self.search.space, key="lr".__eq__):
                for direction in (1, -1):
                    while point := self._moved(name, direction * step):
                        yield point
                        if self.points[self._best] != point:
                            break
            step /= 2 if self._best == start else 1

    def _moved(self, name: str, step: float) -> Point | None:
        """The best point with one setting moved. None if that has been tried."""
        best = self.points[self._best]
        value = _stepped(name, self.search.space[name], best[name], step, [point[name] for point in self.points])
        point = self.search.following_the_rate(best | {name: value})
        return None if point in self.points else point


def _stepped(name: str, space: Space, value: JsonValue, step: float, tried: Sequence[JsonValue]) -> JsonValue:
    if not isinstance(space, Range):
        return _next_entry(space, value, step, tried)
    if not isinstance(value, int | float):  # such as null, for a default that depends on the network
        return space.at(0.5 + min(step, 0) / 4)
    if name == "lr":
        moved = min(max(float(f"{value * FACTOR**step:.3g}"), space.low), space.high)
    else:
        moved = space.at(space.share_of(value) + step / 4)
    # Values are rounded, so a step back may not land exactly where it came from.
    return next((old for old in tried if abs(_number(old) - moved) < abs(moved - value) / 20), moved)


def _next_entry(entries: list[JsonValue], value: JsonValue, step: float, tried: Sequence[JsonValue]) -> JsonValue:
    """Numbers go by their size. Once the steps are halved a list has no nearer entry, so an untried one follows."""
    order = list(entries) if value in entries else [value, *entries]
    if not any(math.isnan(_number(entry)) for entry in order):
        order.sort(key=_number)
    ahead = order[order.index(value) :: 1 if step > 0 else -1][1:]
    return next((entry for entry in ahead if abs(step) == 1 or entry not in tried), value)


def _number(value: JsonValue) -> float:
    return float(value) if isinstance(value, int | float) else math.nan
