"""A result's predictor, rebuilt from its run folders, and what it predicts."""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.special import entr

from ensemblab.config.specs import fold_of
from ensemblab.evaluation.inputs import Inputs, inputs_of
from ensemblab.methods.predictors import Part, Predictors
from ensemblab.models.members import pool
from ensemblab.runs.folder import Run, read_run
from ensemblab.runs.planned import Member
from ensemblab.runs.predictions import Evaluation, StoredPredictions, TestSet, write_predictions
from ensemblab.study import Study
from ensemblab.training.device import Runtime, set_up
from ensemblab.training.flops import inference_flops

CHECKED = 8  # test images
TIMED, TIMED_SECONDS = 30, 0.5  # calls, at most


class Evaluator:
    def __init__(self, study: Study, members: Sequence[Member], runs: Mapping[str, Run], runtime: Runtime) -> None:
        self.runtime, record = runtime, runs[members[0].job.name].record
        parts = [Part.of(runs[member.job.name], member.weights) for member in members]
        self.predictor = Predictors(parts, record.preprocessing, record.classes, study.root, study.networks, study.root)
        self.predictor.to(runtime.device)
        self.batch_size = record.job.recipe.batch_size

    def logits(self, images: Tensor) -> Tensor:
        """(members, batch, classes). The members of a pooled result are its runs."""
        found = [each.float() for each in self.predictor(images.to(self.runtime.device))]
        return found[0] if len(found) == 1 and found[0].ndim == 3 else torch.stack([pool(each) for each in found])

    @torch.no_grad()
    def predict(self, inputs: Inputs) -> dict[str, Any]:
        labels, done, blocks = inputs.columns.get("labels"), 0, []
        for chunk in inputs.chunks():
            logits = torch.cat([self.logits(images) for images in chunk.split(self.batch_size)], dim=1)
            blocks.append(_read(logits, None if labels is None else torch.from_numpy(labels[done : done + len(chunk)])))
            done += len(chunk)
        arrays = {name: torch.cat([block[name] for block in blocks]).cpu().numpy() for name in blocks[0]}
        return inputs.columns | arrays

    @torch.no_grad()
    def cost(self, test_images: Tensor) -> dict[str, Any]:
        """Of one image. Its latency is the median of some calls, from the host and back."""
        image, seconds = test_images[:1], list[float]()
        while len(seconds) < 4 or (len(seconds) <= TIMED and sum(seconds) < TIMED_SECONDS):
            started = time.perf_counter()
            self.predictor.together(self.predictor(image.to(self.runtime.device))).cpu()
            seconds.append(time.perf_counter() - started)
        return {
            "flops_inference": inference_flops(self.predictor, image.to(self.runtime.device)),
            "latency_ms": 1000 * median(seconds[1:]),
            "device": self.runtime.name,
            "threads": torch.get_num_threads(),
        }


def write_evaluations(study: Study, evaluations: Sequence[Evaluation]) -> None:
    """Of one data set and fold, whose inputs they share."""
    job = evaluations[0].members[0].job
    runtime = set_up("float32", job.deterministic)
    inputs = cache(lambda test_set: inputs_of(study, test_set, job.dataset, fold_of(job.model), runtime.device))
    test_images = next(inputs(TestSet("clean", job.dataset, "")).chunks())
    for each in evaluations:
        names = {name for member in each.members for name in (member.job.name, member.scored_in[0])}
        runs = {name: read_run(study.run(name)) for name in names}
        evaluator = Evaluator(study, each.members, runs, runtime)
        evaluator.predictor.require_as_scored(test_images[:CHECKED].to(runtime.device), each.members, runs, 1e-2)
        for test_set in each.test_sets:
            notes = {"code": each.code, **(evaluator.cost(test_images) if test_set.kind == "clean" else {})}
            predictions = StoredPredictions(evaluator.predict(inputs(test_set)), notes)
            write_predictions(test_set.file(study, each.run), test_set.key(each.uid), predictions)
        print(f"{each.run}: evaluated")


def _read(logits: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
    """In float64, since in float32 many top probabilities are exactly 1, and could not be ranked."""
    members = logits.double().log_softmax(-1)
    pooled = pool(members)
    top, entropy = pooled.max(-1), entr(pooled.exp()).sum(-1)
    read = {"predicted": top.indices, "confidence": top.values.exp(), "entropy": entropy}
    if len(members) > 1:
        read["information"] = entropy - entr(members.exp()).sum(-1).mean(0)
    if labels is not None:
        read["nll"] = -pooled.gather(1, labels.to(pooled.device)[:, None])[:, 0]
    return read
