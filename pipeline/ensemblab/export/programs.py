"""A predictor in the forms that run without ensemblab: a torch.export program, ONNX and an MLflow model."""

import io
import logging
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ensemblab.errors import UserError, refusing
from ensemblab.export import classify
from ensemblab.export.predictor import Description, Predictor
from ensemblab.tracking.store import PRIVATE


class Traced(nn.Module):
    """What the programs return: logits or, for a model with a decision, logits and that."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self.predictor.outputs(images) if self.predictor.description.decision else self.predictor(images)


def require_onnx() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"--onnx needs ensemblab's extra `onnx`. Run `pip install {' '.join(missing)}`.")


def save_programs(predictor: Predictor, images: Tensor, folder: Path, onnx: bool) -> None:
    """One trace serves both. Each is tried on `images` and on one alone, and neither is the size that was traced."""
    name, batch = predictor.description.run, ({0: torch.export.Dim("batch")},)
    expected, outputs = predictor(images).numpy(), ["logits", *["decision"] * bool(predictor.description.decision)]

    def check(run: classify.Program) -> None:
        for count in (len(images), 1):
            found, gap = run(images[:count].numpy())[0], 1e-3 * max(1, np.abs(expected[:count]).max())
            if found.shape != expected[:count].shape or not np.allclose(found, expected[:count], atol=gap):
                raise ValueError(f"in a batch of {count}, the logits are not the run's")

    with refusing(f"torch.export cannot trace {name}"):
        example = images.new_zeros(2, *images.shape[1:])
        program = torch.export.export(Traced(predictor).eval(), (example,), dynamic_shapes=batch)
        check(classify.from_torch(program.module()))
    if onnx:
        with refusing(f"{name} exports only without --onnx"):
            converted = torch.onnx.export(program, output_names=outputs, dynamic_shapes=batch, verbose=False)
            assert converted
            converted.save(folder / "model.onnx")
            del converted
            check(classify.load(folder / "model.onnx"))
    program.example_inputs = None  # they would be stored as a pickle
    torch.export.save(program, buffer := io.BytesIO())  # on a full disk, torch's own writer aborts the process
    (folder / "model.pt2").write_bytes(buffer.getbuffer())


def save_mlflow_model(description: Description, folder: Path) -> None:
    os.environ.update(PRIVATE, MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false")
    from mlflow.models import ModelSignature
    from mlflow.pyfunc import save_model
    from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    images = TensorSpec(np.dtype(np.uint8), (-1, *description.preprocessing.shape))
    kinds = {"probabilities": np.float32, "decision": np.bool_} if description.decision else {None: np.float32}
    outputs = [TensorSpec(np.dtype(kind), (-1, len(description.classes)), name) for name, kind in kinds.items()]
    params = ParamSchema([ParamSpec("calibrated", "boolean", False)])
    save_model(
        str(folder / "mlflow"),
        python_model=str(Path(__file__).with_name("mlflow_model.py")),
        artifacts={"program": str(folder / "model.pt2")},
        input_example=np.zeros((1, *description.preprocessing.shape), np.uint8),
        signature=ModelSignature(Schema([images]), Schema(list(outputs)), params),
        model_config={"temperature": description.temperature},
        pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}", f"numpy=={np.__version__}"],
        metadata={"run": description.run, "classes": description.classes},
    )
