"""See each operation that torch runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    """A dispatch mode that does not import the compiler, which takes longer than a small job trains."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
