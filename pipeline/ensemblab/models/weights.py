"""A network's starting weights, from a file."""

import sys
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ensemblab.errors import UserError
from ensemblab.models.classifier import classifier_names


def load_body(model: nn.Module, path: Path) -> None:
    """Everything but the classifier, which belongs to another task and starts afresh."""
    try:
        stored = load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is not a readable safetensors file: {error}") from error
    heads = tuple(f"{name}." for name in classifier_names(model))
    body = {
        key: value
        for key, value in model.state_dict().items()
        if not key.startswith(heads) and not key.endswith("num_batches_tracked")
    }
    # A timm family's filter resizes position embeddings, and translates the names of its authors' checkpoints.
    adapt = getattr(sys.modules.get(type(model).__module__), "checkpoint_filter_fn", None)
    if (wrong := _misfits(body, stored)) and adapt:
        with suppress(Exception):  # it fails in any way on another network's file, which is refused below
            stored = adapt(stored, model)
            wrong = min(wrong, _misfits(body, stored), key=len)
    if wrong:
        cfg = getattr(model, "pretrained_cfg", {})
        fixed = cfg.get("fixed_input_size")
        hint = f" Its published weights fit with the model's `resize` at {cfg['input_size'][-1]}." if fixed else ""
        raise UserError(
            f"{path.name} does not fit the network: {len(wrong)} of its {len(body)} tensors are missing or have "
            f"another shape, such as {', '.join(wrong[:3])}.{hint}"
        )
    model.load_state_dict({key: stored[key] for key in body}, strict=False)


def _misfits(body: dict[str, Tensor], stored: dict[str, Tensor]) -> list[str]:
    return [key for key, value in body.items() if key not in stored or stored[key].shape != value.shape]
