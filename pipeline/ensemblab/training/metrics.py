"""The few metrics that the loop follows. The report computes the rest from saved logits."""

from torch import Tensor
from torch.nn import functional as F


def accuracy(logits: Tensor, labels: Tensor) -> float:
    """In percent."""
    return 100 * int((logits.argmax(-1) == labels).sum()) / len(labels)


def scores(name: str, logits: Tensor, labels: Tensor) -> dict[str, float]:
    return {f"{name}_accuracy": accuracy(logits, labels), f"{name}_nll": float(F.cross_entropy(logits, labels))}


def kl_teacher_student(teacher: Tensor, heads: Tensor) -> float:
    """The mean over heads and images of KL(teacher ‖ head), in nats. Logits: (n, classes), (heads, n, classes)."""
    log_teacher = teacher.float().log_softmax(-1)
    return float((log_teacher.exp() * (log_teacher - heads.float().log_softmax(-1))).sum(-1).mean())


def kl_between_students(heads: Tensor) -> float:
    """The mean over images and ordered pairs of different heads of KL(one ‖ other), in nats."""
    log_p, count = heads.float().log_softmax(-1), len(heads)
    # The sum over j of KL(i ‖ j) is M · Σ p_i (log p_i - mean_j log p_j), and the pair (i, i) adds nothing.
    return float((log_p.exp() * (log_p - log_p.mean(0))).sum(-1).mean()) * count / (count - 1)
