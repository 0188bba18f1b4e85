"""One result for each compared run, and for each ensemble derived from runs: the rows of runs.csv."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ensemblab.analysis import metrics
from ensemblab.analysis.calibration import Outputs, ensemble_equivalent, ensemble_nlls, ensemble_of, scaled_nll
from ensemblab.analysis.logits import stored, stored_members, unusable, votes
from ensemblab.config.methods import METHODS, run_name
from ensemblab.config.specs import Job, Plan
from ensemblab.errors import UserError
from ensemblab.results.folder import Run

INE_PLUS_PLUS, DEEP_ENSEMBLE = "ine_plus_plus", "deep_ensemble"


@dataclass(frozen=True, kw_only=True)
class Result:
    """The fields before `runs` are the columns of runs.csv, which docs/report.md defines.

    `runs` are all the runs whose training it took: its own first, then their teachers.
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
    runs: tuple[Run, ...] = field(repr=False)
    predictions: metrics.Predictions = field(repr=False)

    @property
    def job(self) -> Job:
        """Its own job, or for a derived result that of its first source."""
        return self.runs[0].record.job


COLUMNS = [column.name for column in fields(Result) if column.repr]


def as_frame(results: Sequence[Result]) -> pd.DataFrame:
    frame = pd.DataFrame([[getattr(result, column) for column in COLUMNS] for result in results], columns=COLUMNS)
    optional = {column.name: "float64" for column in fields(Result) if column.type == float | None}
    return frame.astype({**optional, "seed": "Int64"})


def collect_results(plan: Plan, runs: Mapping[str, Run]) -> list[Result]:
    """In the order of the tables: by data set and model, then method, variant and seed."""
    if unknown := [m for m in plan.methods if not METHODS[m].stage and m not in (INE_PLUS_PLUS, DEEP_ENSEMBLE)]:
        raise UserError(f"{unknown[0]} has no stage that trains it, and analysis/results.py no rule to derive it.")
    results: list[Result] = []
    for setting in dict.fromkeys((job.dataset, job.model) for job in plan.jobs):
        own = [runs[job.name] for job in plan.jobs if (job.dataset, job.model) == setting]
        found = [_trained(run, runs) for run in own if METHODS[run.record.job.method].compared]
        if INE_PLUS_PLUS in plan.methods:
            found += [_with_teacher(result) for result in found if result.method == METHODS[INE_PLUS_PLUS].teacher]
        if DEEP_ENSEMBLE in plan.methods:
            found = _with_deep_ensemble(found)
        results += sorted(found, key=lambda result: _rank(result, found))
    return results


def _rank(result: Result, among: list[Result]) -> tuple[int, int]:
    first_of_variant = next(index for index, other in enumerate(among) if other.variant == result.variant)
    return list(METHODS).index(result.method), first_of_variant if result.variant else -1


def _trained(run: Run, runs: Mapping[str, Run]) -> Result:
    job, outcome = run.record.job, run.outcome
    lineage = list(_lineage(run, runs))
    return Result(
        dataset=job.dataset,
        model=job.model,
        method=job.method,
        variant=job.variant,
        seed=job.seed,
        **_measure(_outputs(run), votes(stored_members(run, "test_members"))),
        epochs=job.epochs[-1],
        seconds=sum(seconds for _, seconds in lineage),
        parameters_trained=outcome.parameters_trained,
        parameters_inference=outcome.parameters_inference,
        networks=len(outcome.networks),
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


def _with_teacher(student: Result) -> Result:
    """INE++: the mean of the probabilities of INE+ and of the SWA average that it started from."""
    run, teacher = student.runs[:2]
    return replace(
        student,
        **_derived(INE_PLUS_PLUS, [run, teacher], [_outputs(run), _outputs(run, "teacher")]),
        run=run_name(student.dataset, student.model, INE_PLUS_PLUS, student.variant, student.job.seed),
    )


def _with_deep_ensemble(results: list[Result]) -> list[Result]:
    """Add the ensemble of all seeds' SGD runs, and measure the rest of its family against ensembles of those."""
    info = METHODS[DEEP_ENSEMBLE]
    singles = [result for result in results if result.method == info.teacher]
    if len(singles) < 2:
        return results
    runs = [single.runs[0] for single in singles]
    networks = [_outputs(run) for run in runs]
    ensemble = replace(
        singles[0],
        **_derived(DEEP_ENSEMBLE, runs, networks),
        seed=None,
        epochs=sum(single.epochs for single in singles),
        seconds=sum(single.seconds for single in singles),
        parameters_trained=sum(single.parameters_trained for single in singles),
        precision=_precision(runs),
        run=f"{singles[0].dataset}/{singles[0].model}/{DEEP_ENSEMBLE}",
        runs=tuple(runs),
    )
    ladder = [fmean(single.nll_scaled for single in singles), *ensemble_nlls(networks), ensemble.nll_scaled]
    return [
        replace(result, ensemble_equivalent=ensemble_equivalent(result.nll_scaled, ladder))
        if METHODS[result.method].family == info.family
        else result
        for result in (*results, ensemble)
    ]


def _derived(method: str, sources: list[Run], members: list[Outputs]) -> dict[str, Any]:
    """What averaging the members' probabilities changes in a result."""
    identity = " ".join([method, *(source.record.uid for source in sources)])
    return {
        "method": method,
        **_measure(ensemble_of(members), votes([member.test for member in members])),
        "parameters_inference": sum(source.outcome.parameters_inference for source in sources),
        "networks": len(members),
        "uid": hashlib.sha256(identity.encode()).hexdigest()[:32],
        "sources": " ".join(source.record.job.name for source in sources),
    }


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
