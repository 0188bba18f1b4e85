"""A deep ensemble (Lakshminarayanan et al., 2017) at one network's cost: M independent networks of B/M each."""

from ensemblab.methods.restarts import Restarts
from ensemblab.training.optimizer import Optimizer


class SplitEnsemble(Restarts):
    """The first starts from the seed's weights. Pretrained members share their body's start, and not their head's."""

    id = "split_ensemble"
    label = "Split ensemble"

    def restart(self, member: int, optimizer: Optimizer) -> None:
        self.model.load_state_dict(self.bench.another_network(member).state_dict())
        optimizer.reset()
