"""Weights that a job sets aside on its way: FGE's members, SWA's kept averages, the final network."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ensemblab.results.files import atomic, file_digest
from ensemblab.results.folder import weights_file


def on_cpu(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors takes them: contiguous, and sharing no memory."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in state.items()}


class Shelf:
    """Each is written once, beside the checkpoint, which only has to remember its digest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digests: dict[str, str] = {}

    def path(self, name: str) -> Path:
        return weights_file(self.folder, name)

    def put(self, name: str, model: nn.Module) -> None:
        with atomic(self.path(name)) as scratch:
            save_file(on_cpu(model.state_dict()), scratch)
        self.digests[name] = file_digest(self.path(name))

    def load(self, name: str, model: nn.Module) -> nn.Module:
        model.load_state_dict(load_file(self.path(name)))
        return model

    def holds(self, digests: Mapping[str, str]) -> bool:
        return all(self.path(name).is_file() and file_digest(self.path(name)) == sha for name, sha in digests.items())
