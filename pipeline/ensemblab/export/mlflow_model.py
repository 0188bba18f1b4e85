"""The code of an exported MLflow model. It is copied there, so it imports nothing from ensemblab."""

from typing import Any

import torch
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext


class Classifier(PythonModel):
    """uint8 images (batch, height, width, channels) to probabilities (batch, classes), and the decision if any."""

    _skip_type_hint_validation = True  # MLflow has no hint for an array; the signature checks requests

    def load_context(self, context: PythonModelContext) -> None:
        self.program = torch.export.load(context.artifacts["program"]).module()

    def predict(self, context: PythonModelContext, model_input, params: Any = None):  # type: ignore[no-untyped-def]
        temperature = context.model_config["temperature"] if params and params["calibrated"] else 1
        if temperature is None:
            raise ValueError("This model has no temperature: its data set had no validation images.")
        with torch.no_grad():
            found = self.program(torch.tensor(model_input))
        if isinstance(found, torch.Tensor):
            return (found / temperature).softmax(-1).numpy()
        return {"probabilities": (found[0] / temperature).softmax(-1).numpy(), "decision": found[1].numpy()}


set_model(Classifier())
