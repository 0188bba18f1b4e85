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
from ensemblab.analysis.metrics import Logits, stored, stored_members, unusable, votes
from ensemblab.config.catalog import MethodInfo
from ensemblab.config.specs import Job, Plan
from ensemblab.runs.folder import Frozen, Run
from ensemblab.runs.planned import Ensemble, ensembles


@dataclass(frozen=True, kw_only=True)
class Result:
    """The fields up to `scores`, which `evaluate` adds, are the columns of runs.csv. docs/report.md defines them.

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
    val_balanced_accuracy: float | None
    arm: str
    lr: float
    status: str = "finished"
    flops_training: float | None
    flops_inference: float | None
    aurc: float
    accuracy_at_80: float
    accuracy_at_95: float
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

    @property
    def folders(self) -> str:
        """Where its predictions are stored. An ensemble, or a result that joins folds, has no folder of its own."""
        return " + ".join(f"runs/{run}" for each in self.folds or [self] for run in each.sources.split() or [each.run])

    def value(self, column: str) -> Any:
        """None where it does not apply."""
        return self.scores.get(column, getattr(self, column, None))

    def per_image(self, score: str) -> Mapping[str, metrics.Floats]:
        """Each image's score, for each data set that the score rests on. NaN marks an image that was not shown."""
        if score in self.by_image:
            return self.by_image[score]
        values = self.predictions.nll if score == "nll" else 100.0 * self.predictions.correct
        return {self.dataset: np.asarray(values, np.float64)}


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
    lost = [job for job in plan.jobs if runs[job.name].record.divergence and plan.info(job).compared]
    return [_identity(plan.info(job), runs[job.name]) for job in lost]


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
        found = [_with_backbones(result) for result in found]
        results += sorted(found, key=lambda result: (order.index(result.info.id), variants.index(result.variant)))
    return results


def arm_key(info: MethodInfo, variant: str) -> str:
    return f"{info.id}-{variant}" if variant else info.id


def scores_of(predictions: metrics.Predictions) -> dict[str, Any]:
    """The fields of a result that follow from its predictions for the test images."""
    return {
        "accuracy": predictions.accuracy,
        "nll": float(predictions.nll.mean()),
        "ece": metrics.ece(predictions),
        "brier": float(predictions.brier.mean()),
        "balanced_accuracy": metrics.balanced_accuracy(predictions),
        **metrics.abstaining(predictions),
        "predictions": predictions,
    }


def _identity(info: MethodInfo, run: Run) -> dict[str, Any]:
    job, record = run.record.job, run.record
    named = {"arm": arm_key(info, job.variant), "lr": job.recipe.lr, "run": job.name, "uid": record.uid}
    return job.model_dump(include={"dataset", "model", "method", "variant", "seed"}) | named | {"status": record.status}


def _trained(info: MethodInfo, run: Run, runs: Mapping[str, Run]) -> Result:
    once = {entry[0].record.uid: entry for entry in _lineage(run, runs)}  # teachers may share a teacher
    lineage, epochs, seconds, flops = zip(*once.values(), strict=True)
    return Result(
        **_identity(info, run),
        **_measure(_outputs(run), stored_members(run, "test_members")),
        **run.outcome.model_dump(include={"parameters_trained", "parameters_inference", "flops_inference"}),
        info=info,
        epochs=sum(epochs),
        seconds=sum(seconds),
        networks=len(run.outcome.networks),
        flops_training=_total(flops),
        precision=_precision(lineage),
        runs=lineage,
    )


def _lineage(run: Run, runs: Mapping[str, Run], until: int = 0) -> Iterator[tuple[Run, int, float, float | None]]:
    """The run and its teachers, each with the epochs, seconds and FLOPs spent when its weights were taken."""
    job, seconds, flops = run.record.job, run.outcome.seconds, run.outcome.flops_training
    done = job.epochs.index(until) + 1 if until else len(job.epochs)
    if done < len(job.epochs):
        seconds = run.history()[done - 1]["seconds"]
    yield run, done, seconds, flops and flops * (done / len(job.epochs))
    for name in job.taught_by:
        yield from _lineage(runs[name], runs, job.teacher.epochs if job.teacher else 0)


def inference_cost(runs: Sequence[Run]) -> tuple[int, float | None]:
    """The parameters, and the FLOPs for an image, of runs that predict together. A frozen backbone counts once."""
    backbones = _backbones(runs)
    flops = _total([*(run.outcome.flops_inference for run in runs), *(each.flops for each in backbones)])
    return sum(run.outcome.parameters_inference for run in runs) + sum(each.parameters for each in backbones), flops


def _backbones(runs: Sequence[Run]) -> list[Frozen]:
    return list({run.record.backbone.key: run.record.backbone for run in runs if run.record.backbone}.values())


def _with_backbones(result: Result) -> Result:
    """Its runs count only their heads. Training is charged one pass of each backbone over the training images."""
    passes, own = [each.flops * each.images for each in _backbones(result.runs)], result.runs[0].record.backbone
    return replace(
        result,
        flops_training=_total([result.flops_training, *passes]),
        flops_inference=_total([result.flops_inference, own.flops if own else 0]),
        parameters_inference=result.parameters_inference + (own.parameters if own else 0),
    )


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
        **_measure(ensemble_of(members), [member.test for member in members]),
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
    costs = ("epochs", "seconds", "parameters_trained")
    totals: dict[str, Any] = {cost: sum(one.value(cost) for one in singles) for cost in costs}
    totals["flops_training"] = _total([single.flops_training for single in singles])
    result = replace(result, seed=None, precision=_precision(sources), runs=tuple(sources), **totals)
    nlls = [fmean(single.nll_scaled for single in singles), *ensemble_nlls(members), result.nll_scaled]
    return [
        replace(each, ensemble_equivalent=ensemble_equivalent(each.nll_scaled, nlls))
        if each.info.family == info.family
        else each
        for each in (*results, result)
    ]


def _measure(outputs: Outputs, members: Sequence[Logits]) -> dict[str, Any]:
    """`members` are the test logits of each head or network, if it has several."""
    each = np.array([votes(member) for member in members])
    labels, val, val_labels = outputs.test_labels, outputs.val, outputs.val_labels
    on_val = None if val is None or val_labels is None else metrics.Predictions.read(val, val_labels)
    return scores_of(metrics.Predictions.read(outputs.test, labels)) | {
        "val_accuracy": on_val and on_val.accuracy,
        "val_nll": on_val and float(on_val.nll.mean()),
        "val_balanced_accuracy": on_val and metrics.balanced_accuracy(on_val),
        "nll_scaled": scaled_nll(outputs),
        "disagreement": metrics.disagreement(each) if members else None,
        "head_accuracy": 100 * int((each == labels).sum()) / each.size if members else None,
    }


def _outputs(run: Run, kind: str = "logits") -> Outputs:
    test, labels = Outputs(stored(run, f"test_{kind}"), required_array(run, "test_labels")), run.array("val_labels")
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
