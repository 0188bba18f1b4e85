"""The four arms of the STE paper (Labach et al., 2019): dense, dropout, and STE layers with Eq. 5 or Eq. 6."""

import copy

import torch
from torch import Tensor, nn

from ensemblab.errors import UserError
from ensemblab.models.ste import Noise, STELinear
from ensemblab.models.surgery import dense_layers, hidden_layers, replace_dropout, use_ste
from ensemblab.results.record import Row
from ensemblab.training.method import Method, Result, required
from ensemblab.training.schedules import inverse_time
from ensemblab.training.workbench import Workbench

NOISE: dict[str, Noise] = {"ste_dropout": "dropout", "ste_dropconnect": "dropconnect"}


class Ste(Method):
    """The arms of a seed start from the same weights, which are also each STE layer's first member."""

    def __init__(self, bench: Workbench) -> None:
        self.ste, model = required(bench.job.ste), bench.network
        if self.ste.restore_best and bench.heldout != "val":
            raise UserError(f"ste.restore_best needs validation images, and {bench.job.dataset} has none.")
        hidden_layers(model)  # refuses the baselines too, where their STE arms could not run
        for layer in dense_layers(model).values():
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        if noise := NOISE.get(bench.job.method):
            model = use_ste(model, self.ste.members, self.ste.p, noise)
        replace_dropout(model, self.ste.dropout)
        super().__init__(bench, model)
        self.state["best"] = self.best = copy.deepcopy(model) if self.ste.restore_best else model
        self.best_nll_and_epoch = torch.tensor([torch.inf, 0], dtype=torch.float64)
        self.state.register_buffer("best_nll_and_epoch", self.best_nll_and_epoch)

    def rate(self, step: int) -> float:
        return inverse_time(step, self.recipe.lr, self.ste.decay)

    def evaluate(self, epoch: int) -> Row:
        row = super().evaluate(epoch)
        if self.ste.restore_best and row["heldout_nll"] < self.best_nll_and_epoch[0]:
            self.best.load_state_dict(self.model.state_dict())
            self.best_nll_and_epoch.copy_(torch.tensor([row["heldout_nll"], epoch], dtype=torch.float64))
        return row

    def finish(self) -> Result:
        result = self.deliver(self.best)
        result.selected_epoch = int(self.best_nll_and_epoch[1]) or None
        if self.bench.job.method in NOISE:
            result.arrays["activations"] = self._member_activations()
        return result

    @torch.no_grad()
    def _member_activations(self, images: int = 16, units: int = 128) -> Tensor:
        """For the paper's Fig. 2: (members, images, units) of the first STE layer, before they are averaged."""
        layer = next(module for module in self.best.modules() if isinstance(module, STELinear))
        seen: list[Tensor] = []
        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.best.eval()(next(self.bench.feeds[self.bench.heldout].in_order())[:images])
        return layer.member_outputs(seen[0].flatten(0, -2)[:images]).transpose(0, 1)[..., :units]
