"""Save and restore a trainer between epochs."""

import json
import time
import zlib
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from ensemblab.errors import warn
from ensemblab.runs.files import atomic
from ensemblab.training.loop import Trainer
from ensemblab.training.weights import on_cpu

AT_RISK = 60.0  # seconds of work that a kill may cost, unless one epoch is longer
WORK_PER_SAVE = 100  # within that, saving takes at most a hundredth of the time


class Checkpoints:
    """A checkpoint is a safetensors payload and its CRC. The one before it is kept, in case it is damaged."""

    def __init__(self, folder: Path, trainer: Trainer) -> None:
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
