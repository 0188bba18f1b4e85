"""What a method works with: its job, the data on the device, and the network to start from."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from ensemblab.config.catalog import TIMM
from ensemblab.config.folds import whole_model
from ensemblab.config.specs import Job
from ensemblab.data.augmentation import Augmentation
from ensemblab.data.feed import Feed
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import SPLITS, Data
from ensemblab.data.transforms import Transform
from ensemblab.errors import UserError, explain, warn
from ensemblab.models.body import Body
from ensemblab.models.build import build_network
from ensemblab.training.convolutions import wrong_in_bf16
from ensemblab.training.device import Runtime
from ensemblab.training.randomness import generator, reseed
from ensemblab.training.shelf import Shelf


class Workbench:
    """`network` has the seed's initial weights, or the teacher's where `teacher` names a weights file.

    `heldout` is the split that the curves follow. It is the test split only where there is no validation
    split, and then nothing is chosen by it. `runtime` is the given one, but in float32 if bf16 would go wrong.
    """

    def __init__(
        self, job: Job, data: Data, runtime: Runtime, shelf: Shelf, networks: Path, teacher: Path | None = None
    ) -> None:
        self.job, self.data, self.shelf = job, data, shelf
        self.heldout: Literal["val", "test"] = "val" if len(data.val) else "test"
        self.scored = [split for split in ("val", "test") if data.info.counts[split]]
        self._networks, self._teacher = networks, teacher
        reseed(job.seed, "weights")
        self.preprocessing, network = self._build()
        self.network = _fastest_layout(network, self.preprocessing, len(data.info.classes), job).to(runtime.device)
        self.runtime = _sound_runtime(runtime, self.network, self.preprocessing, job)
        recipe = job.recipe
        self.body = Body(self.network) if recipe.body_lr < 1 else None
        transform = Transform(self.preprocessing, recipe.pad, recipe.flip)
        in_training = Augmentation(recipe, transform, len(data.info.classes)), recipe.balanced
        self.feeds = {
            split: Feed(getattr(data, split), transform, recipe.batch_size, runtime.device, runtime.room, *in_training)
            for split in SPLITS
            if data.info.counts[split]
        }
        self.evaluation_batch = evaluation_batch(job, runtime, self.preprocessing)
        reseed(job.seed, "method")  # for the layers that the method is about to add

    @property
    def steps_per_epoch(self) -> int:
        return len(self.feeds["train"])

    @property
    def heldout_labels(self) -> Tensor:
        return self.feeds[self.heldout].labels

    def another_network(self, draw: int) -> nn.Module:
        """`network` as it started, on the CPU, but with other values for whatever of it was random."""
        with torch.random.fork_rng([]):
            torch.set_rng_state(generator(self.job.seed, "other weights", draw).get_state())
            return self._build()[1]

    def heldout_logits(self, model: nn.Module) -> Tensor:
        """For the curves: float32 values, from a pass at the training precision."""
        with self.runtime.autocast():
            return self._predict(model, self.heldout)

    def final_logits(self, model: nn.Module, suffix: str = "logits") -> dict[str, Tensor]:
        """For the run folder: each scored split's, computed in float32 throughout."""
        return {f"{split}_{suffix}": self._predict(model, split).cpu() for split in self.scored}

    @torch.no_grad()
    def refresh_batchnorm(self, model: nn.Module, draw: int) -> None:
        """Recompute BatchNorm's statistics on one augmented pass, for weights that training never had."""
        reseed(self.job.seed, "batchnorm noise", draw)
        with self.runtime.autocast():
            update_bn(self.feeds["train"].shuffled(generator(self.job.seed, "batchnorm", draw)), model)

    @torch.no_grad()
    def _predict(self, model: nn.Module, split: str) -> Tensor:
        model.eval()
        while True:
            try:
                batches = self.feeds[split].in_order(self.evaluation_batch)
                return torch.cat([model(images).float() for images in batches], dim=-2)
            except torch.OutOfMemoryError:
                if self.evaluation_batch <= 2:
                    raise
                self.evaluation_batch //= 2

    def _build(self) -> tuple[Preprocessing, nn.Module]:
        spec, info, networks, teacher = self.job.network, self.data.info, self._networks, self._teacher
        preprocessing = info.preprocessing(spec.resize, spec.crop)
        if spec.crop and spec.crop > min(preprocessing.resized):
            raise UserError(
                f"models.{whole_model(self.job.model)}.crop: {spec.crop} is larger than the images, {info.shape[:2]}."
            )
        channels = 3 if spec.weights and spec.arch.startswith(TIMM) else preprocessing.channels
        start = spec.model_copy(update={"weights": None}) if teacher else spec
        network = build_network(start, len(info.classes), channels, preprocessing.size, networks)
        if teacher:
            network.load_state_dict(load_file(teacher))
        # A pretrained backbone expects its inputs scaled as they were in its own training.
        if spec.weights and (own := getattr(network, "pretrained_cfg", None)):
            preprocessing = preprocessing.model_copy(update={"mean": list(own["mean"]), "std": list(own["std"])})
        return preprocessing, network


def evaluation_batch(job: Job, runtime: Runtime, preprocessing: Preprocessing) -> int:
    """The size to try first. A CPU gains nothing from a larger one, and equal bits cannot depend on free memory."""
    if runtime.device.type != "cuda" or job.deterministic:
        return job.recipe.batch_size
    height, width = preprocessing.size
    return max(job.recipe.batch_size, min(4096, 2**25 // (height * width)))  # beyond these, kernels' indices overflow


def _blank_images(preprocessing: Preprocessing) -> Tensor:
    return torch.zeros(2, *preprocessing.size, preprocessing.channels).permute(0, 3, 1, 2)


def _sound_runtime(runtime: Runtime, network: nn.Module, preprocessing: Preprocessing, job: Job) -> Runtime:
    if runtime.device.type != "cpu" or runtime.precision != "bf16":
        return runtime
    if wrong := wrong_in_bf16(network, _blank_images(preprocessing), job.recipe.batch_size):
        warn(f"{job.network.arch} trains in float32: on this CPU, torch's bf16 gives wrong numbers for {wrong}.")
        return replace(runtime, precision="float32")
    return runtime


def _fastest_layout(network: nn.Module, preprocessing: Preprocessing, classes: int, job: Job) -> nn.Module:
    """Channels-last, unless the network cannot take it, as one that calls `.view` on a feature map cannot."""
    images = _blank_images(preprocessing)
    fast = copy.deepcopy(network).to(memory_format=torch.channels_last)
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].clone(memory_format=torch.contiguous_format))
    for candidate in (fast, network):
        try:
            with torch.no_grad():
                output = candidate.eval()(images)
        except (RuntimeError, AssertionError, ValueError) as error:
            if explain(error):
                raise
            fault = f"cannot take images of shape {tuple(images.shape[1:])}: {error}"
        else:
            if isinstance(output, Tensor) and output.shape == (2, classes):
                return candidate
            fault = f"must return logits of shape (batch, {classes}), not {getattr(output, 'shape', type(output))}"
    raise UserError(f"models.{whole_model(job.model)}: {job.network.arch} {fault}")
