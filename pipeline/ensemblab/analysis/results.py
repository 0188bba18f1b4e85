"""One result for each compared run, and for each ensemble derived from runs: the rows of runs.csv."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ensemblab.analysis import metrics
from ensemblab.analysis.calibration import Outputs, ensemble_equivalent, ensemble_nlls, ensemble_of, scaled_nll
from ensemblab.analysis.confidence import abstaining
from ensemblab.analysis.logits import stored, stored_members, unusable, votes
from ensemblab.config.methods import MethodInfo
from ensemblab.config.specs import Job, Plan
from ensemblab.runs.ensembles import Ensemble, ensembles
from ensemblab.runs.folder import Run


@dataclass(frozen=True, kw_only=True)
class Result:
    """The fields before `info` are the columns of runs.csv, which docs/report.md defines.

    So are the `scores` that `evaluate` adds. For those that are judged, `by_image` has each set of images' share.

    `runs` are all the runs whose training it took: its own first, then their teachers.
    A cross-validated result joins its `folds`, which are the ones in runs.csv.
    """

    dataset: str
    model: str
    method: str
    variant: str
    seed: int | None
    accuracy: float
    nll: float
    ece: float
    val_accuracy: float | None
    val_nll: float | None
    brier: float
    nll_scaled: float
    ensemble_equivalent: float | None = None
    disagreement: float | None
    head_accuracy: float | None
    balanced_accuracy: float
    epochs: int
    seconds: float
    parameters_trained: int
    parameters_inference: int
    networks: int
    precision: str
    run: str
    uid: str
    sources: str = ""
    val_balanced_accuracy: float | None = None
    arm: str
    lr: float
    status: str = "finished"
    flops_training: float | None = None
    flops_inference: float | None = None
    aurc: float | None = None
    accuracy_at_80: float | None = None
    accuracy_at_95: float | None = None
    scores: Mapping[str, float] = field(default_factory=dict, repr=False)
    by_image: Mapping[str, Mapping[str, metrics.Floats]] = field(default_factory=dict, repr=False)
    timed_on: str = field(default="", repr=False)
    info: MethodInfo = field(repr=False)
    runs: tuple[Run, ...] = field(repr=False)
    predictions: metrics.Predictions = field(repr=False)
    folds: tuple["Result", ...] = field(default=(), repr=False)

    @property
    def job(self) -> Job:
        """Its own job, or for a derived result that of its first source."""
        return self.runs[0].record.job

    def value(self, column: str) -> Any:
        """None where it does not apply."""
        return self.scores.get(column, getattr(self, column, None))


COLUMNS = [column.name for column in fields(Result) if column.repr]
EVALUATED = ("shift_accuracy", "shift_nll", "shift_ece", "ood_auroc")  # columns of any study that evaluates


def as_frame(results: Sequence[Result], diverged: Sequence[Mapping[str, Any]] = ()) -> pd.DataFrame:
    """The rows in `diverged` come last, with empty fields where they have nothing to say."""
    rows = [{column: getattr(result, column) for column in COLUMNS} | dict(result.scores) for result in results]
    scores = [name for result in results for name in result.scores]
    columns = list(dict.fromkeys([*COLUMNS, *EVALUATED, *scores])) if scores else COLUMNS
    types = {column.name: "float64" for column in fields(Result) if column.type == float | None}
    types |= {column.name: "Int64" for column in fields(Result) if column.type is int and diverged}
    return pd.DataFrame([*rows, *diverged], columns=columns).astype({**types, "seed": "Int64"})


def diverged_rows(plan: Plan, runs: Mapping[str, Run]) -> list[dict[str, Any]]:
    return [
        job.model_dump(include={"dataset", "model", "method", "variant", "seed"})
        | {"run": job.name, "uid": record.uid, "arm": arm_key(plan.info(job), job.variant), "lr": job.recipe.lr}
        | {"status": record.status}
        for job in plan.jobs
        if (record := runs[job.name].record).divergence and plan.info(job).compared
    ]


def collect_results(plan: Plan, runs: Mapping[str, Run]) -> list[Result]:
    """In the order of the tables: by data set and model, then method, variant and seed.

    A run that diverged gives no result, and nor does an ensemble with it.
    """
    results: list[Result] = []
    order, pooled = list(plan.infos), ensembles(plan)
    finished = {name for name, run in runs.items() if not run.record.divergence}
    for setting in dict.fromkeys((job.dataset, job.model) for job in plan.jobs):
        own = [job for job in plan.jobs if (job.dataset, job.model) == setting and plan.info(job).compared]
        trained = {job.name: _trained(plan.info(job), runs[job.name], runs) for job in own if job.name in finished}
        found = list(trained.values())
        for name, ensemble in pooled.items():
            names = [member.job.name for member in ensemble.members]
            if names[0] in trained and len(names) > 1 and finished.issuperset(names):
                found = _with_ensemble(found, name, ensemble, trained, runs)
        variants = list(dict.fromkeys(["", *(result.variant for result in found)]))
        results += sorted(found, key=lambda result: (order.index(result.info.id), variants.index(result.variant)))
    return results


def _trained(info: MethodInfo, run: Run, runs: Mapping[str, Run]) -> Result:
    job, outcome = run.record.job, run.outcome
    lineage = list(_lineage(run, runs))
    return Result(
        dataset=job.dataset,
        model=job.model,
        method=job.method,
        variant=job.variant,
        seed=job.seed,
        arm=arm_key(info, job.variant),
        lr=job.recipe.lr,
        info=info,
        **_measure(_outputs(run), votes(stored_members(run, "test_members"))),
        epochs=job.epochs[-1],
        seconds=sum(seconds for _, seconds in lineage),
        parameters_trained=outcome.parameters_trained,
        parameters_inference=outcome.parameters_inference,
        networks=len(outcome.networks),
        flops_training=_training_flops([source for source, _ in lineage]),
        flops_inference=outcome.flops_inference,
        precision=_precision([source for source, _ in lineage]),
        run=job.name,
        uid=run.record.uid,
        runs=tuple(source for source, _ in lineage),
    )


def _lineage(run: Run, runs: Mapping[str, Run], until: int | None = None) -> Iterator[tuple[Run, float]]:
    """The run and its teachers, each with the seconds that it had trained for when its weights were taken."""
    job = run.record.job
    if until in (None, job.epochs[-1]):
        yield run, run.outcome.seconds
    else:
        yield run, next(row["seconds"] for row in run.history() if row["epoch"] == until)
    if job.teacher:
        yield from _lineage(runs[job.teacher.run], runs, job.teacher.epochs)


def _training_flops(lineage: Sequence[Run]) -> float | None:
    """Of a run and its teachers, each up to the epoch whose weights were taken."""
    shares = [1.0]
    for student, teacher in pairwise(run.record.job for run in lineage):
        shares.append(
            (teacher.epochs.index(student.teacher.epochs) + 1) / len(teacher.epochs) if student.teacher else 0
        )
    counts = [run.outcome.flops_training for run in lineage]
    return _total([count and count * share for count, share in zip(counts, shares, strict=True)])


def _total(counts: Sequence[float | None]) -> float | None:
    """None if one is unknown, as in runs of format 1."""
    return None if None in counts else float(sum(filter(None, counts)))


def _with_ensemble(
    results: list[Result], name: str, ensemble: Ensemble, trained: Mapping[str, Result], runs: Mapping[str, Run]
) -> list[Result]:
    """Add it. Where it is of all seeds, the rest of its section is measured against ensembles of those."""
    info, first = ensemble.info, trained[ensemble.members[0].job.name]
    sources = [runs[member.job.name] for member in ensemble.members]
    members = [_outputs(runs[run], array) for run, array in (member.scored_in for member in ensemble.members)]
    method = info.id.removeprefix("compare-")
    result = replace(
        first,
        **_measure(ensemble_of(members), votes([member.test for member in members])),
        info=info,
        method=method,
        arm=arm_key(info, first.variant),
        run=name,
        parameters_inference=sum(source.outcome.parameters_inference for source in sources),
        networks=len(members),
        flops_inference=_total([source.outcome.flops_inference for source in sources]),
        uid=hashlib.sha256(" ".join([method, *(source.record.uid for source in sources)]).encode()).hexdigest()[:32],
        sources=" ".join(source.record.job.name for source in sources),
    )
    if info.pools != "seeds":
        return [*results, result]
    singles = [trained[member.job.name] for member in ensemble.members]
    totals: dict[str, Any] = {
        cost: sum(getattr(one, cost) for one in singles) for cost in ("epochs", "seconds", "parameters_trained")
    }
    totals["flops_training"] = _total([single.flops_training for single in singles])
    result = replace(result, seed=None, precision=_precision(sources), runs=tuple(sources), **totals)
    ladder = [fmean(single.nll_scaled for single in singles), *ensemble_nlls(members), result.nll_scaled]
    return [
        replace(each, ensemble_equivalent=ensemble_equivalent(each.nll_scaled, ladder))
        if each.info.family == info.family
        else each
        for each in (*results, result)
    ]


def arm_key(info: MethodInfo, variant: str) -> str:
    return f"{info.id}-{variant}" if variant else info.id


def _measure(outputs: Outputs, votes: metrics.Labels | None) -> dict[str, Any]:
    """`votes` is (members, n): the class that each head or member predicts."""
    labels, val, val_labels = outputs.test_labels, outputs.val, outputs.val_labels
    predictions = metrics.Predictions.read(outputs.test, labels)
    on_val = None if val is None or val_labels is None else metrics.Predictions.read(val, val_labels)
    return {
        "accuracy": predictions.accuracy,
        "nll": float(predictions.nll.mean()),
        "ece": metrics.ece(predictions),
        "val_accuracy": on_val and on_val.accuracy,
        "val_nll": on_val and float(on_val.nll.mean()),
        "val_balanced_accuracy": on_val and metrics.balanced_accuracy(on_val),
        "brier": float(predictions.brier.mean()),
        "nll_scaled": scaled_nll(outputs),
        "disagreement": None if votes is None else metrics.disagreement(votes),
        "head_accuracy": None if votes is None else metrics.member_accuracy(votes, labels),
        "balanced_accuracy": metrics.balanced_accuracy(predictions),
        **abstaining(predictions),
        "predictions": predictions,
    }


def _outputs(run: Run, kind: str = "logits") -> Outputs:
    test = Outputs(stored(run, f"test_{kind}"), required_array(run, "test_labels"))
    labels = run.array("val_labels")
    if labels is None or not len(labels):
        return test
    return replace(test, val=stored(run, f"val_{kind}"), val_labels=labels)


def required_array(run: Run, name: str) -> NDArray[Any]:
    array = run.array(name)
    if array is None or not np.isfinite(array).all():
        raise unusable(run, name, "missing" if array is None else "not finite")
    return array


def _precision(runs: Sequence[Run]) -> str:
    return "+".join(sorted({run.record.environment.precision for run in runs}))
