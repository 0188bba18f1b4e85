"""Weights that a job sets aside on its way: FGE's members, SWA's kept averages, the final network."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ensemblab.errors import UserError
from ensemblab.runs.files import atomic, file_digest
from ensemblab.runs.folder import weights_file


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
