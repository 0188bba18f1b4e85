"""What a job saves on its way: the weights that it sets aside, and a checkpoint between epochs."""

import json
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from safetensors.torch import load, load_file, save, save_file
from torch import Tensor, nn

from ensemblab.errors import UserError, warn
from ensemblab.files import atomic, file_digest
from ensemblab.runs.folder import weights_file

if TYPE_CHECKING:
    from ensemblab.training.loop import Trainer

AT_RISK = 60.0  # seconds of work that a kill may cost, unless one epoch is longer
WORK_PER_SAVE = 100  # within that, saving takes at most a hundredth of the time


def on_cpu(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors takes them: contiguous, and sharing no memory."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in state.items()}


class WeightStore:
    """Each is written once, beside the checkpoint, which only has to remember its digest."""

    def __init__(self, folder: Path, files: Mapping[str, str] | None = None) -> None:
        """`files` is for weights that have been copied out of their run, under other names."""
        self.folder, self.files = folder, files
        self.digests: dict[str, str] = {}

    def path(self, name: str) -> Path:
        return self.folder / self.files[name] if self.files else weights_file(self.folder, name)

    def put(self, name: str, model: nn.Module) -> None:
        with atomic(self.path(name)) as scratch:
            save_file(on_cpu(model.state_dict()), scratch)
        self.digests[name] = file_digest(self.path(name))

    def load(self, name: str, model: nn.Module) -> nn.Module:
        try:
            stored = load_file(self.path(name))
        except SafetensorError as error:
            raise UserError(f"{self.path(name).name} is damaged: {error}") from error
        try:
            model.load_state_dict(stored)
        except RuntimeError as error:
            raise UserError(
                f"{self.path(name).name} does not fit the network that its method's `predictor` builds: {error}"
            ) from error
        return model

    def forget(self, name: str) -> None:
        """Leave these weights out of the run folder. The file stays, since a checkpoint may count on it."""
        del self.digests[name]

    def holds(self, digests: Mapping[str, str]) -> bool:
        return all(self.path(name).is_file() and file_digest(self.path(name)) == sha for name, sha in digests.items())


class Checkpoints:
    """A checkpoint is a safetensors payload and its CRC. The one before it is kept, in case it is damaged."""

    def __init__(self, folder: Path, trainer: "Trainer") -> None:
        self.trainer, self.weights = trainer, trainer.method.bench.shelf
        self.latest, self.previous = folder / "checkpoint", folder / "checkpoint.previous"
        self.saved_at = self.asked_at = time.monotonic()
        self.cost = 0.0

    def save_if_due(self) -> bool:
        """Call after each epoch."""
        now = time.monotonic()
        unsaved, epoch, self.asked_at = now - self.saved_at, now - self.asked_at, now
        due = unsaved + epoch >= AT_RISK or unsaved >= WORK_PER_SAVE * self.cost
        if due:
            self.save()
            self.saved_at = self.asked_at = time.monotonic()
            self.cost = self.saved_at - now
        return due

    def save(self) -> None:
        tensors: dict[str, Tensor] = {}
        compiled, start = self.trainer.executor.compiled_epochs, self.trainer.start
        notes = {"history": self.trainer.history, "shelf": self.weights.digests, "compiled": compiled}
        text = json.dumps(notes | {"changes": start and start.changes(tensors)})
        tensors["notes"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        tensors |= {f"method/{key}": value for key, value in self.trainer.method.state.state_dict().items()}
        tensors |= {f"optimizer/{key}": value for key, value in self.trainer.optimizer.state_dict().items()}
        payload = save(on_cpu(tensors))
        with atomic(self.latest) as scratch:
            with scratch.open("wb") as file:
                file.writelines([payload, zlib.crc32(payload).to_bytes(4)])
            if self.latest.exists():
                self.latest.replace(self.previous)

    def restore(self) -> bool:
        """Load the newest sound checkpoint, if there is one."""
        for path in (self.latest, self.previous):
            if path.exists():
                if not (fault := self._load(path.read_bytes())):
                    return True
                warn(f"{self.trainer.job.name}: a checkpoint {fault}, so its epochs are trained again.")
                path.unlink()
        return False

    def _load(self, content: bytes) -> str | None:
        payload, crc = content[:-4], content[-4:]
        if not payload or zlib.crc32(payload).to_bytes(4) != crc:
            return "is damaged"
        tensors = load(payload)
        notes = json.loads(tensors["notes"].numpy().tobytes())
        if not self.weights.holds(notes["shelf"]):
            return "is damaged"
        try:
            if self.trainer.start and notes.get("changes"):
                self.trainer.start.apply(notes["changes"], tensors)
        except KeyError as error:
            return f"lacks {error.args[0]}, which the method did not make in `__post_init__`"
        self.trainer.method.state.load_state_dict(_under("method/", tensors))
        self.trainer.optimizer.load_state_dict(_under("optimizer/", tensors))
        self.trainer.history, self.weights.digests = notes["history"], notes["shelf"]
        self.trainer.executor.resume(len(notes["history"]), notes.get("compiled", 0))
        return None


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
