"""A network's body: all but its classifier."""

from torch import Tensor, nn

from ensemblab.models.classifier import classifier_names


class Body:
    """Known by its starting values, so that it is found again however a method copies, wraps or renames its layers."""

    def __init__(self, network: nn.Module) -> None:
        head = {each for name in classifier_names(network) for each in network.get_submodule(name).parameters()}
        self._marks = {_mark(parameter) for parameter in network.parameters() if parameter not in head}

    def within(self, model: nn.Module) -> list[Tensor]:
        """Ask before `model` has trained. One bias of zeros is like another, so a bias goes with its weights."""
        found: dict[Tensor, None] = {}
        for module in model.modules():
            own = list(module.parameters(recurse=False))
            known = [parameter for parameter in own if _mark(parameter) in self._marks]
            if any(each.ndim > 1 for each in known) or all(each.ndim <= 1 for each in own):
                found |= dict.fromkeys(known)
        return list(found)


def _mark(parameter: Tensor) -> int:
    return hash((parameter.shape, parameter.detach().cpu().numpy().tobytes()))
