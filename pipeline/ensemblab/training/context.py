"""What a method works with: its job, the data on the device, and the network to start from."""

import copy
import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from ensemblab.config.catalog import TIMM
from ensemblab.config.specs import Job, whole_model
from ensemblab.data.feed import Feed
from ensemblab.data.preprocessing import Preprocessing
from ensemblab.data.store import Data, DataInfo, Split
from ensemblab.data.transforms import Augmentation, Transform
from ensemblab.errors import UserError, explain
from ensemblab.models.build import build_network
from ensemblab.models.frozen import build_head, freeze_blocks
from ensemblab.models.surgery import Body
from ensemblab.runs.folder import SplitName
from ensemblab.training.checkpoint import WeightStore
from ensemblab.training.device import Runtime
from ensemblab.training.randomness import generator, reseed

SAMPLE = 1000  # the training images that the curves follow, where there are no validation images
# The values in one activation of an evaluation batch: 512 MiB in float32, and far below where 32-bit indices overflow.
LARGEST_ACTIVATION = 2**27
# How torch, cuDNN and cuBLAS refuse a batch that is too large.
TOO_LARGE = re.compile(
    "out of memory|can't allocate memory|ALLOC_FAILED|unable to find an engine|32.?bit.?index|INT_MAX"
    "|CUDNN_STATUS_(NOT_SUPPORTED|INTERNAL_ERROR)|invalid configuration argument",
    re.IGNORECASE,
)


class JobContext:
    """`network` has the seed's initial weights, or the teacher's where `teacher` names a weights file.

    `heldout` is the split that the curves follow: validation images, or else a sample of the training images.
    With `test_curves` the test images replace that sample. Only validation images may choose anything.
    For a frozen network, `data` has its features, and `network` is the head. `teachers` predicts as the job's do.
    """

    def __init__(
        self,
        job: Job,
        data: Data,
        runtime: Runtime,
        shelf: WeightStore,
        networks: Path,
        teacher: Path | None = None,
        test_curves: bool = False,
    ) -> None:
        job = job.as_trained
        self.job, self.data, self.runtime, self.shelf = job, data, runtime, shelf
        self.teachers: nn.Module | None = None
        self.heldout: SplitName = "val" if len(data.val) else "test" if test_curves else "train"
        self.scored = [split for split in data.splits if split != "train"]
        self._networks, self._teacher = networks, teacher
        reseed(job.random_seed, "weights")
        self.preprocessing, network = self._build()
        network = _fastest_layout(network, self.preprocessing, len(data.info.classes), job, runtime)
        self.network = network.to(runtime.device)
        recipe = job.recipe
        self.body = Body(self.network) if recipe.body_lr < 1 else None
        transform = Transform(self.preprocessing, recipe.pad, recipe.flip)
        in_training = Augmentation(recipe, transform, len(data.info.classes)), recipe.balanced
        self.feeds = {
            name: Feed(split, transform, recipe.batch_size, runtime.device, runtime.room, *in_training)
            for name, split in data.splits.items()
        }
        self._followed = self.feeds[self.heldout]
        if self.heldout == "train" and len(data.train) > SAMPLE:
            rows = torch.randperm(len(data.train), generator=generator(0, "curves"))[:SAMPLE].sort().values.numpy()
            sample = Split(data.train.images[rows], data.train.labels[rows])
            self._followed = Feed(sample, transform, recipe.batch_size, runtime.device, runtime.room)
        # A CPU gains nothing from larger batches, and equal bits cannot depend on free memory.
        self._sizes_batches = runtime.device.type == "cuda" and not job.deterministic
        self._largest_batch = 4096 if self._sizes_batches else recipe.batch_size
        reseed(job.random_seed, "method")  # for the layers that the method is about to add

    @property
    def steps_per_epoch(self) -> int:
        return len(self.feeds["train"])

    @property
    def heldout_labels(self) -> Tensor:
        return self._followed.labels

    def another_network(self, draw: int) -> nn.Module:
        """`network` as it started, on the CPU, but with other values for whatever of it was random."""
        with torch.random.fork_rng([]):
            torch.set_rng_state(generator(self.job.random_seed, "other weights", draw).get_state())
            return self._build()[1]

    def heldout_logits(self, model: nn.Module) -> Tensor:
        """For the curves: float32 values, from a pass at the training precision."""
        with self.runtime.autocast():
            return self._predict(model, self._followed)

    def final_logits(self, model: nn.Module, suffix: str = "logits") -> dict[str, Tensor]:
        """For the run folder: each scored split's, computed in float32 throughout."""
        return {f"{split}_{suffix}": self._predict(model, self.feeds[split]).cpu() for split in self.scored}

    @torch.no_grad()
    def refresh_batchnorm(self, model: nn.Module, draw: int) -> None:
        """Recompute BatchNorm's statistics on one augmented pass, for weights that training never had."""
        reseed(self.job.random_seed, "batchnorm noise", draw)
        with self.runtime.autocast():
            update_bn(self.feeds["train"].shuffled(generator(self.job.random_seed, "batchnorm", draw)), model)

    @torch.no_grad()
    def _predict(self, model: nn.Module, feed: Feed) -> Tensor:
        model.eval()
        size = min(self._largest_batch, evaluation_batch(model, feed)) if self._sizes_batches else self._largest_batch
        while True:
            try:
                return torch.cat([model(images).float() for images in feed.in_order(size)], dim=-2)
            except RuntimeError as error:
                if size <= 2 or not TOO_LARGE.search(str(error)):
                    raise
            self.runtime.empty_cache()  # only here, since the error's traceback held the failed batch
            size = self._largest_batch = max(2, size // 2)

    def _build(self) -> tuple[Preprocessing, nn.Module]:
        spec, info, networks, teacher = self.job.network, self.data.info, self._networks, self._teacher
        preprocessing = sized(self.job, info)
        channels = 3 if spec.weights and spec.arch.startswith(TIMM) else preprocessing.channels
        start = spec.model_copy(update={"weights": None}) if teacher else spec
        if spec.frozen:
            network = build_head(torch.from_numpy(self.data.train.images), spec.hidden, len(info.classes))
        else:
            network = build_network(start, len(info.classes), channels, preprocessing.size, networks)
        if spec.frozen_share:
            freeze_blocks(network, spec.frozen_share)
        if teacher:
            network.load_state_dict(load_file(teacher))
        own = getattr(network, "pretrained_cfg", {}) if spec.weights else {}
        preprocessing = preprocessing.for_backbone(spec, own)
        return preprocessing, network


def sized(job: Job, info: DataInfo) -> Preprocessing:
    """Before a backbone has its say."""
    preprocessing, crop = info.preprocessing(job.network.resize, job.network.crop), job.network.crop
    if crop and crop > min(preprocessing.resized):
        raise UserError(f"models.{whole_model(job.model)}.crop: {crop} is larger than the images, {info.shape[:2]}.")
    return preprocessing


def evaluation_batch(model: nn.Module, feed: Feed) -> int:
    """A power of two, from the largest output of any layer for a few images. So channels and members count."""
    images = next(feed.in_order(2))
    sizes = [images.numel()]

    def note(_module: nn.Module, _inputs: object, output: object) -> None:
        sizes.append(output.numel() if isinstance(output, Tensor) else 0)

    with nn.modules.module.register_module_forward_hook(note):
        model(images)
    return 1 << max(2, LARGEST_ACTIVATION * len(images) // max(sizes)).bit_length() - 1


def _fastest_layout(
    network: nn.Module, preprocessing: Preprocessing, classes: int, job: Job, runtime: Runtime
) -> nn.Module:
    """Channels-last, unless the network cannot take it, as one that calls `.view` on a feature map cannot.

    Apple's GPU gets the plain layout, which its kernels are best tested on.
    """
    if job.network.frozen:
        return network
    images = torch.zeros(2, *preprocessing.size, preprocessing.channels).permute(0, 3, 1, 2)
    fast = copy.deepcopy(network).to(memory_format=torch.channels_last)
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].clone(memory_format=torch.contiguous_format))
    for candidate in [network] if runtime.device.type == "mps" else [fast, network]:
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
