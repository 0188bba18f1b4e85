"""A linear probe: the body as it came, and multinomial logistic regression on its features.

Its one epoch takes no step. It only reads the features of the training images, in order and without augmentation.
"""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensemblab.config.specs import Job
from ensemblab.data.feed import Feed
from ensemblab.data.transforms import Transform
from ensemblab.errors import UserError
from ensemblab.methods.logistic import folds_of, logistic_path
from ensemblab.models.surgery import output_layers
from ensemblab.runs.folder import Row
from ensemblab.training.method import Delivery, Faults, Method
from ensemblab.training.metrics import scores
from ensemblab.training.randomness import generator

STRENGTHS = (10.0, 1.0, 1e-1, 1e-2, 1e-3, 1e-4)  # λ in CE + (λ/2) ‖W‖², for centred features of mean variance 1
SCALES = [2 ** (step / 4) for step in range(-4, 9)]  # of the logits: the inverse temperatures to try
ABSENT = -20.0  # the bias of a class that a fold or a sample lacks, so that its images do not swamp the NLL
Pair = tuple[Tensor, Tensor]  # features and labels, or a weight and a bias


class Centred(Transform):
    random = False


class Probe(Method):
    id = "probe"
    label = "Linear probe (one pass)"
    recipe_defaults = {"epochs": 1, "body_lr": 1.0}
    can_teach = False
    budgeted = False
    tuned = False

    @classmethod
    def check(cls, job: Job, *_: object) -> Faults:
        if job.epochs != range(1, 2):
            yield "", "a probe is one pass over the model's own weights, so it takes no `epochs` and no teacher"

    def __post_init__(self) -> None:
        bench, device, name = self.bench, self.bench.runtime.device, output_layers(self.model)[0]
        centred = Centred(bench.preprocessing)
        bench.feeds["train"] = Feed(bench.data.train, centred, self.recipe.batch_size, device, bench.runtime.room)
        self.head: nn.Linear = self.model.get_submodule(name)  # type: ignore[assignment]
        self.body = copy.deepcopy(self.model).eval().requires_grad_(False)
        self.body.set_submodule(name, nn.Identity())
        self.features = torch.zeros(len(self.bench.data.train), self.head.in_features, device=device)
        self.frozen = bench.job.network.frozen
        if self.frozen:  # the training images' cross-validated logits
            self.unseen = torch.zeros(len(self.features), self.classes, device=device)
            self.state.register_buffer("unseen", self.unseen)

    def build(self, network: nn.Module) -> nn.Module:
        name, *others = output_layers(network)
        if others or not isinstance(old := network.get_submodule(name), nn.Linear):
            raise UserError("a probe needs a network whose logits come from one dense layer")
        network.requires_grad_(False).set_submodule(name, nn.Linear(old.in_features, old.out_features))
        return network

    def rate(self, step: int) -> float:
        return 0.0

    def arrange_images(self, shuffled: Tensor) -> Tensor:
        return torch.arange(len(shuffled))

    def loss(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(images).float()
        if features.ndim != 2:
            raise UserError(f"{self.bench.job.name}: a probe needs one feature vector for an image, not a map of them.")
        rows = self.steps_done * self.recipe.batch_size + torch.arange(len(images), device=images.device)
        self.features.index_copy_(0, rows % len(self.features), features)
        logits = self.head(features).float()
        return F.cross_entropy(logits, labels), logits

    @torch.no_grad()
    def end_epoch(self, epoch: int) -> None:
        train = self.features, self.bench.feeds["train"].labels
        if not self.features.isfinite().all() or len(train[1].unique()) < 2:
            raise UserError(f"{self.bench.job.name}: a probe needs finite features, of images in at least two classes.")
        val = (self.bench.heldout_logits(self.body), self.bench.heldout_labels) if self.bench.heldout == "val" else None
        weight, bias = (self._cross_validated if self.frozen else self._validated)(train, val)
        self.head.load_state_dict({"weight": weight, "bias": bias})

    def _validated(self, train: Pair, val: Pair | None) -> Pair:
        """The strength goes by validation accuracy, then NLL. Without that split, a tenth of the images stands in."""
        order = torch.randperm(len(train[1]), generator=generator(0, "probe"))
        held, fitted = ((train[0][rows], train[1][rows]) for rows in order.tensor_split([len(order) // 10 + 1]))
        held, fitted = (val, train) if val else (held, fitted)
        heads = dict(zip(STRENGTHS, self._path(*fitted, STRENGTHS), strict=True))
        self.strength = max(heads, key=lambda strength: self._merit(F.linear(held[0], *heads[strength]), held[1]))
        return heads[self.strength] if val else next(self._path(*train, (self.strength,)))

    def _cross_validated(self, train: Pair, val: Pair | None) -> Pair:
        """A tenth of small data is a noisy judge. So the training images judge too, each in a fit that lacks it.

        The strength falls for as long as that lowers the NLL on both sets together, at its best temperature.
        """
        (features, labels), stored, best = train, self.bench.data.train, math.inf
        folds = folds_of(stored.labels, stored.groups).to(labels.device)
        held = [folds == fold for fold in folds.unique()] if len(folds.unique()) > 1 else []
        seen = (folds >= 0, *(~rows for rows in held))
        paths = [logistic_path(features[r], labels[r], self.classes, self.recipe.balanced, STRENGTHS[1:]) for r in seen]
        for strength, *fits in zip(STRENGTHS[1:], *paths, strict=True):
            whole, *parts = ((weight, bias.clamp(min=ABSENT)) for weight, bias in fits)
            unseen = torch.zeros(len(labels), self.classes, device=labels.device)
            for rows, part in zip(held, parts, strict=True):
                unseen[rows] = F.linear(features[rows], *part)
            judges = [(unseen, labels), *([(F.linear(val[0], *whole), val[1])] if val else [])]
            nll, scale = min((fmean(self._nll(scale * z, y) for z, y in judges), scale) for scale in SCALES)
            if nll >= best:
                break
            best, self.strength, chosen = nll, strength, (scale * whole[0], scale * whole[1])
            self.unseen.copy_(scale * unseen)
        return chosen

    @torch.no_grad()
    def evaluate(self, epoch: int) -> Row:
        fit = scores("train", self.head(self.features), labels := self.bench.feeds["train"].labels)
        row = {"train_loss": fit["train_nll"], "train_accuracy": fit["train_accuracy"], "strength": self.strength}
        return row | (scores("cross_validated", self.unseen, labels) if self.frozen else {}) | super().evaluate(epoch)

    def finish(self) -> Delivery:
        delivery = super().finish()
        if self.frozen:
            delivery.arrays |= {"train_logits": self.unseen, "train_labels": self.bench.feeds["train"].labels}
        return delivery

    def _path(self, features: Tensor, labels: Tensor, strengths: Sequence[float]) -> Iterator[Pair]:
        """For each strength, a dense layer on the features as they are. It is too slow to cross-validate."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        # One scale for all: a scale for each would blow up a feature that is almost never active.
        inputs = features.cpu().double().numpy()
        mean, scale = inputs.mean(0), inputs.var(0).mean() ** 0.5 or 1.0
        inputs = (inputs - mean) / scale
        fit = LogisticRegression(
            tol=1e-5, max_iter=300, warm_start=True, class_weight="balanced" if self.recipe.balanced else None
        )
        for strength in strengths:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # judged as far as it got
                fit.set_params(C=1 / (strength * len(labels))).fit(inputs, labels.cpu().numpy())
            # Of two classes only the second gets a row. A class with no image here is never answered.
            weight, bias = np.zeros((self.classes, inputs.shape[1])), np.full(self.classes, -1e4)
            rows, bias[fit.classes_] = fit.classes_[-len(fit.coef_) :], 0
            weight[rows] = fit.coef_ / scale
            bias[rows] = fit.intercept_ - weight[rows] @ mean
            yield torch.from_numpy(weight).to(features), torch.from_numpy(bias).to(features)

    def _weights(self, labels: Tensor) -> Tensor:
        weights = 1 / labels.bincount()[labels] if self.recipe.balanced else torch.ones_like(labels)
        return weights.cpu().double() / weights.sum().cpu()

    def _nll(self, logits: Tensor, labels: Tensor) -> float:
        return float(self._weights(labels) @ F.cross_entropy(logits, labels, reduction="none").cpu().double())

    def _merit(self, logits: Tensor, labels: Tensor) -> tuple[float, float]:
        right = (logits.argmax(1) == labels).cpu()
        return round(float(self._weights(labels)[right].sum()), 6), -self._nll(logits, labels)
